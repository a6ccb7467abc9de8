// One feed or log: why it is, or is not, arriving, and who holds it.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render, tag } from "./dom.js";
import { feedTags } from "./feeds.js";
import { age, count, counted } from "./format.js";
import { linksPicture } from "./links.js";
import { aside, feedsIn, logParts, part } from "./log.js";
import { label, learn, split, withNames } from "./names.js";

const [FEW_PEERS, MAX_PEERS] = [3, 50];
const MAX_LOGS = 50;
const TONES = {
  level: "good",
  sending: "busy",
  ahead: "busy",
  stalled: "bad",
  blocked: "bad",
  refused: "bad",
  other_branch: "bad",
  not_replicating: "bad",
  unresponsive: "bad",
};

const stateOf = ({ state }) =>
  html("span", { class: `state end ${TONES[state] ?? "faint"}` }, state.replaceAll("_", " "));

const peerItem = (peer) =>
  html(
    "li",
    { "data-key": peer.id },
    html(
      "div",
      { class: "line" },
      label(peer.id),
      peer.source && tag("source", "good"),
      peer.holds > 0 && html("span", { class: "note" }, `to #${count(peer.holds)}`),
      stateOf(peer),
    ),
    html("p", { class: "faint" }, withNames(peer.reason)),
    peer.error && html("p", { class: "faint" }, "Last error: ", peer.error),
  );

const logItem = (log) =>
  html(
    "li",
    { class: "line", "data-key": log.feed },
    label(log.feed),
    feedTags(log),
    html("span", { class: "note end" }, `#${count(log.sequence)}`),
    log.received && html("span", { class: "note" }, age(log.received)),
  );

// A relay may have thousands of peers, so those that do not bear on the feed show only if none does.
function mostTelling({ feed, peers }) {
  const weight = (peer) => 2 * feed.startsWith(peer.id) + (peer.state in TONES || peer.holds > 0);
  const most = Math.min(MAX_PEERS, peers.filter(weight).length || FEW_PEERS);
  return peers.toSorted((one, other) => weight(other) - weight(one)).slice(0, most);
}

function holders(own, found, links) {
  const held = new Map(found.peers.map((peer) => [peer.id, peer.holds]));
  const captionOf = ({ peer }) => held.get(peer) != null && `holds ${count(held.get(peer))}`;
  const shared = links.filter((link) => link.eager_in || link.eager_out || link.lazy);
  const shown = mostTelling(found);
  const hidden = found.peers.length - shown.length;
  return [
    found.peers.length === 0 && aside("No peer is connected, or remembered."),
    html("ul", { id: "holders" }, shown.map(peerItem)),
    hidden > 0 && aside(withNames(`\`ebt-node explain\` lists ${counted(hidden, "more peer")}.`)),
    shared.length > 0 && html("div", { class: "picture" }, linksPicture(own, shared, captionOf)),
  ];
}

// The parts that are particular to a log, or to an author.
async function particulars(key) {
  if (split(key).log) {
    const log = await get("log", split(key));
    await learn(feedsIn(log));
    return logParts(log);
  }
  const { feeds } = await get("feeds", { search: key, limit: MAX_LOGS });
  const logs = feeds.filter(({ feed }) => feed !== key);
  return logs.length > 0 && part("Logs", html("ul", { id: "logs" }, logs.map(logItem)));
}

async function explanation(own, key) {
  const query = split(key);
  const [found, links, parts] = await Promise.all([
    get("explain", query),
    get("links", query),
    particulars(key),
  ]);
  const [conclusion, ...context] = found.summary;
  const peers = mostTelling(found).map((peer) => peer.id);
  await learn([key, ...found.path, ...found.blocked_by.slice(0, 5), ...peers]);
  return [
    html("code", { class: "id" }, key),
    html("p", { class: "conclusion" }, withNames(conclusion)),
    html("p", {}, withNames(context.join(" "))),
    parts,
    part("Who holds it", holders(own, found, links)),
  ];
}

// Returns a function that opens the explanation of a feed.
export function watchExplanation(own, centreOn) {
  const dialog = byId("explain");
  let key;
  const refresh = keepFresh(["explanation"], 2000, async () => {
    if (!dialog.open) return;
    const asked = key;
    const content = await explanation(own, key);
    if (asked !== key) return;
    render(byId("explain-title"), label(key));
    render(byId("explanation"), content);
  });
  byId("explain-close").onclick = () => dialog.close();
  byId("explain-centre").onclick = () => {
    dialog.close();
    centreOn(key);
    byId("graph-panel").scrollIntoView({ block: "nearest" });
  };
  // The backdrop counts as the dialog itself.
  dialog.onclick = ({ target }) => target === dialog && dialog.close();
  return (feed) => {
    key = feed;
    render(byId("explain-title"), label(feed));
    render(byId("explanation"), empty("Asking the node…"));
    if (dialog.open) byId("explain-close").focus();
    else dialog.showModal();
    refresh();
  };
}
