// The latest messages, and the feeds that have forked.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render } from "./dom.js";
import { age, count, counted } from "./format.js";
import { label, learn, split } from "./names.js";

const MAX_FORKS = 100;

function gist({ feed, entries, type, text, contact }) {
  const aside = (...words) => html("span", { class: "faint" }, words);
  if (split(feed).log) return aside(counted(entries, "entry", "entries"));
  if (contact) return aside(`${text} `, label(contact, { dot: false }));
  if (type === null) return aside("private message");
  return [type !== "post" && html("bdi", { class: "tag faint" }, type), html("bdi", {}, text)];
}

const item = (message) =>
  html(
    "li",
    { "data-key": `${message.feed} ${message.sequence}` },
    html(
      "div",
      { class: "line" },
      label(message.feed),
      html("span", { class: "note" }, `#${count(message.sequence)}`),
      html("span", { class: "note end" }, age(message.received)),
    ),
    html("p", {}, gist(message)),
  );

export function watchMessages() {
  keepFresh(async () => {
    const recent = await get("recent");
    await learn(recent.flatMap(({ feed, contact }) => [feed, contact ?? feed]));
    render(byId("recent"), recent.length ? recent.map(item) : empty("No messages yet.", "li"));
  }, 1000);
}

let forks = [];
let forksCounted = 0;

// Proofs are large, so they are fetched only when their number changes.
export async function showForks(total) {
  if (total !== forksCounted) forks = (await get("forks")).slice(0, MAX_FORKS);
  forksCounted = total;
  await learn(forks.map((fork) => fork.feed));
  const line = ({ feed, sequence, exact }) => {
    const where = `two histories ${exact ? "from" : "by"} #${count(sequence)}`;
    const note = html("span", { class: "note end bad" }, where);
    return html("li", { class: "line", "data-key": feed }, label(feed), note);
  };
  render(
    byId("forks"),
    forks.length ? forks.map(line) : empty("No author has signed two histories.", "li"),
    total > MAX_FORKS && empty(`ebt-node forks lists all ${count(total)}.`, "li"),
  );
}
