// The latest messages.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render, tag } from "./dom.js";
import { age, count, counted } from "./format.js";
import { label, learn, split } from "./names.js";

function gist({ feed, entries, type, text, contact, private: closed }) {
  const aside = (...words) => html("span", { class: "faint" }, words);
  if (split(feed).log) {
    const kind = closed ? "private " : "";
    if (text === null) return aside(counted(entries, `${kind}entry`, `${kind}entries`));
    const earlier = entries > 1 && aside(` and ${count(entries - 1)} before it`);
    return [html("code", { dir: "ltr" }, text), earlier];
  }
  if (contact) return aside(`${text} `, label(contact, { dot: false }));
  if (type === null) return aside("private message");
  return [type !== "post" && tag(type, "faint"), html("bdi", {}, text)];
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
  keepFresh(["recent-panel"], 1000, async () => {
    const recent = await get("recent");
    await learn(recent.flatMap(({ feed, contact }) => [feed, contact ?? feed]));
    render(byId("recent"), recent.length ? recent.map(item) : empty("No messages yet.", "li"));
  });
}
