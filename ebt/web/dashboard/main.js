// Starts each view, and says how the connection to the node stands.

import { connection, get, keepFresh } from "./api.js";
import { byId, html, moveFocus, render } from "./dom.js";
import { watchExplanation } from "./explain.js";
import { watchFeeds } from "./feeds.js";
import { showFigures } from "./figures.js";
import { sentence } from "./format.js";
import { watchGraph } from "./graph.js";
import { watchLinks } from "./links.js";
import { showForks, watchMessages } from "./messages.js";
import { label, learn, nameOf, withNames } from "./names.js";
import { MAX_PEER_ROWS, showPeers } from "./peers.js";
import { signIn } from "./session.js";

const STATES = {
  connecting: ["Connecting", "faint"],
  live: ["Live", "good"],
  paused: ["Paused", "faint"],
  unreachable: ["Reconnecting", "bad", "The node does not answer. This page keeps trying."],
  "signed-out": [
    "Signed out",
    "bad",
    "You are signed out. Run `ebt-node dashboard` to sign in. Its link works once, within ten" +
      " minutes, and a session ends when the node stops.",
  ],
};

let own, store;

const notice = (text) => html("p", { class: "notice" }, withNames(sentence(text)));

connection.onChange = () => {
  const { state, paused, problems } = connection;
  const [title, tone, trouble] = STATES[paused ? "paused" : state];
  render(byId("connection"), html("span", { class: `state ${tone}` }, title));
  render(byId("trouble"), (trouble ? [trouble] : [...new Set(problems.values())]).map(notice));
  document.body.classList.toggle("stale", Boolean(trouble));
  document.body.classList.toggle("empty", Boolean(trouble) && !own);
  document.body.classList.toggle("paused", paused);
};

byId("pause").onclick = ({ target }) => {
  connection.paused = !connection.paused;
  render(target, connection.paused ? "Resume" : "Pause");
  connection.onChange();
};

function startViews() {
  watchLinks(own);
  watchMessages();
  watchFeeds((totals) => (store = totals));
  const explain = watchExplanation(own, watchGraph(own));
  const open = ({ target }) => {
    const chosen = target.closest("[data-feed]");
    if (chosen) explain(chosen.dataset.feed);
  };
  document.addEventListener("click", open);
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (key === "/" && !target.matches("input, select") && !byId("explain").open) {
      event.preventDefault();
      byId("search").select();
      byId("search").focus();
    } else if (target.matches("g[data-feed]") && (key === "Enter" || key === " ")) {
      event.preventDefault();
      open(event);
    } else {
      moveFocus(event);
    }
  });
}

await signIn();

keepFresh(async () => {
  const [status, peers, traffic] = await Promise.all([get("status"), get("peers"), get("traffic")]);
  if (!own) {
    own = status.id;
    startViews();
  } else if (own !== status.id) {
    return location.reload(); // Another node has taken the port.
  }
  showFigures({ status, peers, traffic, store });
  render(byId("warnings"), status.warnings.map(notice));
  await learn([own, ...peers.slice(0, MAX_PEER_ROWS).map((peer) => peer.id)]);
  document.title = `${nameOf(own)} · ebt-node`;
  render(byId("identity"), label(own, { dot: false }), html("code", { class: "id" }, own));
  showPeers(peers);
  await showForks(status.forks);
}, 1000);
