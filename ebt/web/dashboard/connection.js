// Says how the connection to the node stands, and greys whatever is out of date.

import { connection, views } from "./api.js";
import { byId, html, render } from "./dom.js";
import { sentence } from "./format.js";
import { withNames } from "./names.js";

const STATES = {
  connecting: ["Connecting", "faint"],
  live: ["Live", "good"],
  paused: ["Paused", "faint", "The page is paused."],
  slow: ["Waiting", "busy", "The node is slow to answer."],
  unreachable: ["Reconnecting", "bad", "The node does not answer. This page keeps trying."],
  "signed-out": [
    "Signed out",
    "bad",
    "You are signed out. Run `ebt-node dashboard` to sign in. Its link works once, within ten" +
      " minutes, and a session ends when the node stops.",
  ],
};

export const notice = (text) => html("p", { class: "notice" }, withNames(sentence(text)));

function show() {
  // The first view is the status, which stands for the whole page.
  const [{ answeredAt, isOverdue }] = views;
  const answering = connection.state === "live" && isOverdue() ? "slow" : connection.state;
  const [title, tone, trouble] = STATES[connection.paused ? "paused" : answering];
  const asOf = answeredAt && ` What you see is from ${new Date(answeredAt).toLocaleString()}.`;
  const problems = new Set(views.map((view) => view.problem).filter(Boolean));
  const notices = trouble ? [trouble + (asOf ?? ""), connection.refusal] : [...problems];
  render(byId("connection"), html("span", { class: `state ${tone}` }, title));
  // An open explanation covers the page's own notices.
  for (const id of ["trouble", "explain-trouble"]) {
    render(byId(id), notices.filter(Boolean).map(notice));
  }
  for (const view of views) {
    const isStale = Boolean(trouble || view.problem) || view.isOverdue();
    for (const id of view.panels) byId(id).classList.toggle("stale", isStale);
  }
  document.body.classList.toggle("blank", Boolean(trouble) && !answeredAt);
  document.body.classList.toggle("paused", connection.paused);
}

export function watchConnection() {
  connection.onChange = show;
  setInterval(show, 1000);
  byId("pause").onclick = ({ target }) => {
    connection.paused = !connection.paused;
    render(target, connection.paused ? "Resume" : "Pause");
    for (const view of connection.paused ? [] : views) view.refresh();
    show();
  };
  document.onvisibilitychange = () => {
    for (const view of document.hidden || connection.paused ? [] : views) view.refresh();
  };
}
