// Why one feed is, or is not, arriving.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render } from "./dom.js";
import { count } from "./format.js";
import { linksPicture } from "./links.js";
import { label, learn, split, withNames } from "./names.js";

const TONES = {
  level: "good",
  sending: "busy",
  ahead: "busy",
  stalled: "bad",
  blocked: "bad",
  refused: "bad",
  other_branch: "bad",
  not_replicating: "bad",
};

const bears = (peer) => peer.state in TONES || peer.holds > 0;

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
      peer.source && html("span", { class: "tag good" }, "source"),
      stateOf(peer),
    ),
    html("p", { class: "faint" }, withNames(peer.reason)),
    peer.error && html("p", { class: "faint" }, "Last error: ", peer.error),
  );

function show(own, { feed, summary: [conclusion, ...context], peers }, links) {
  const held = new Map(peers.map((peer) => [peer.id, peer.holds]));
  const captionOf = ({ peer }) => held.get(peer) != null && `holds ${count(held.get(peer))}`;
  render(byId("explain-title"), label(feed));
  render(
    byId("explanation"),
    html("code", { class: "id" }, feed),
    html("p", { class: "conclusion" }, withNames(conclusion)),
    html("p", {}, withNames(context.join(" "))),
    links.length > 0 && html("div", { class: "picture" }, linksPicture(own, links, captionOf)),
    html("ul", {}, peers.toSorted((one, other) => bears(other) - bears(one)).map(peerItem)),
  );
}

// Returns a function that opens the explanation of a feed.
export function watchExplanation(own, centreOn) {
  const dialog = byId("explain");
  let key;
  const refresh = keepFresh(async () => {
    if (!dialog.open) return;
    const asked = key;
    const query = split(key);
    const [found, links] = await Promise.all([get("explain", query), get("links", query)]);
    const blockers = found.blocked_by.slice(0, 5);
    await learn([asked, ...found.path, ...blockers, ...found.peers.map((peer) => peer.id)]);
    const shared = links.filter((link) => link.eager_in || link.eager_out || link.lazy);
    if (asked === key) show(own, found, shared);
  }, 2000);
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
