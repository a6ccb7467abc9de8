// What an explanation adds for a named log: its values, its readers and its receipts.

import { html, tag } from "./dom.js";
import { count, counted, moment } from "./format.js";
import { label } from "./names.js";

export const part = (title, ...content) => [html("h3", {}, title), content];
export const aside = (...words) => html("p", { class: "faint" }, words);

const valueItem = ({ sequence, timestamp, text, attachments }) =>
  html(
    "li",
    { "data-key": sequence },
    html(
      "div",
      { class: "line" },
      html("span", { class: "note" }, `#${count(sequence)}`),
      attachments.map((name) => tag(name, "faint")),
      html("span", { class: "note end" }, moment(timestamp)),
    ),
    html("code", { class: "value", dir: "ltr" }, text),
  );

function values(log) {
  if (log.values.length) return html("ol", { id: "values" }, log.values.map(valueItem));
  if (log.first > log.last) return aside("This node holds no entry.");
  return aside("This node holds them, and has no key to read them.");
}

function readers({ private: isPrivate, readable, readers, reader_count }) {
  if (!isPrivate) return aside("It is public, so anyone who holds it can read it.");
  if (!readers) {
    const ours = readable ? "This node can read it." : "This node cannot read it.";
    return aside(`It is private. ${ours} Only its author knows who else can.`);
  }
  if (!readers.length) return aside("It is private, and shared with nobody.");
  const more = reader_count - readers.length;
  const names = readers.map((reader) => label(reader));
  return html("p", { id: "readers" }, names, more > 0 && `and ${count(more)} more`);
}

function receiptItem({ reader, signed_to, waiting }) {
  const signed = signed_to ? `signed to #${count(signed_to)}` : "has signed nothing";
  return html(
    "li",
    { class: "line", "data-key": reader },
    label(reader),
    html("span", { class: "note" }, signed),
    html(
      "span",
      { class: `state end ${waiting ? "busy" : "good"}` },
      waiting ? counted(waiting, "entry waits", "entries wait") : "nothing waits",
    ),
  );
}

function ruleSentence({ until_held_by, entries, days }) {
  const signers = counted(until_held_by.length, "chosen reader has", "chosen readers have");
  const conditions = [
    until_held_by.length > 0 && `${signers} signed for it`,
    entries !== null && `it is not among the last ${count(entries)}`,
    days !== null && `it is over ${days} days old`,
  ];
  return `An entry is deleted here once ${conditions.filter(Boolean).join(", and ")}.`;
}

function receipts({ receipts, receipt_count, rule }) {
  const more = receipt_count - receipts.length;
  return [
    receipts.length
      ? html("ul", { id: "receipts" }, receipts.map(receiptItem))
      : aside("No receipt is awaited here."),
    more > 0 && aside(`${counted(more, "more reader is", "more readers are")} no further behind.`),
    rule && aside(ruleSentence(rule)),
  ];
}

export const logParts = (log) => [
  part("Latest values", values(log)),
  part("Who may read it", readers(log)),
  part("Receipts", receipts(log)),
];

export const feedsIn = (log) => [...(log.readers ?? []), ...log.receipts.map((one) => one.reader)];
