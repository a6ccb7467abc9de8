// Starts each view, and gives the page its keys.

import { connection, get, keepFresh } from "./api.js";
import { notice, watchConnection } from "./connection.js";
import { byId, html, moveFocus, render } from "./dom.js";
import { watchExplanation } from "./explain.js";
import { watchFeeds } from "./feeds.js";
import { showFigures } from "./figures.js";
import { watchGraph } from "./graph.js";
import { watchLinks } from "./links.js";
import { watchMembers } from "./members.js";
import { watchMessages } from "./messages.js";
import { label, learn, nameOf } from "./names.js";
import { showPeers } from "./peers.js";
import { signIn } from "./session.js";

let own, store, showMembers;

function startViews({ members_of }) {
  watchLinks(own);
  watchMessages();
  watchFeeds((totals) => (store = totals));
  showMembers = watchMembers();
  // A relay follows nobody, so a fleet is drawn around the feed that names its members.
  const explain = watchExplanation(own, watchGraph(own, members_of ?? own));
  const open = ({ target }) => {
    const chosen = target.closest("[data-feed]");
    if (chosen) explain(chosen.dataset.feed);
  };
  document.addEventListener("click", open);
  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (key === "/" && !target.matches("input, select") && !byId("explain").open) {
      event.preventDefault();
      const search = document.querySelector("section:not([hidden]) input");
      search.select();
      search.focus();
    } else if (target.matches("g[data-feed]") && (key === "Enter" || key === " ")) {
      event.preventDefault();
      open(event);
    } else {
      moveFocus(event);
    }
  });
}

function showIdentity({ address }) {
  document.title = `${nameOf(own)} · ebt-node`;
  const fact = (title, ...content) => [html("dt", {}, title), html("dd", {}, content)];
  const nowhere = "It listens nowhere, so peers cannot dial it.";
  render(byId("identity"), label(own, { dot: false }));
  render(
    byId("reach"),
    fact("Id", html("code", { class: "id" }, own)),
    fact("Address", address ? html("code", { class: "id", id: "address" }, address) : nowhere),
  );
}

connection.refusal = await signIn();

keepFresh(["identity", "reach", "warnings", "figures", "peers-panel"], 1000, async () => {
  const routes = ["status", "peers", "rooms", "traffic"];
  const [status, peers, rooms, traffic] = await Promise.all(routes.map((route) => get(route)));
  if (!own) {
    own = status.id;
    startViews(status);
  } else if (own !== status.id) {
    return location.reload(); // Another node has taken the port.
  }
  showMembers(status.members_of !== null);
  showFigures({ status, peers, traffic, store });
  render(byId("warnings"), status.warnings.map(notice));
  await learn([own]);
  showIdentity(status);
  await showPeers(peers, rooms);
});

watchConnection();
