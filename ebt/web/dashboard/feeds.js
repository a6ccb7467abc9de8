// The feeds that are held or wanted, and those that have forked.

import { byId, empty, html, numberCell, render, tag } from "./dom.js";
import { age, count, size } from "./format.js";
import { label, learn, remember } from "./names.js";
import { watchTable } from "./table.js";

const COLUMNS = [
  { title: "Feed", sort: "name", kind: "wide", rises: true },
  { title: "Hops", sort: "hops", kind: "number spare slim", rises: true },
  { title: "Messages", sort: "messages", kind: "number rate" },
  { title: "Lag", sort: "lag", kind: "number slim" },
  { title: "Disk", sort: "bytes", kind: "number" },
  { title: "Last", kind: "number spare time" },
];

export const feedTags = (feed) => [
  feed.forked && tag("forked", "bad"),
  !feed.wanted && tag("not fetched", "faint"),
];

const row = (feed) =>
  html(
    "tr",
    { "data-key": feed.feed },
    html("td", {}, html("div", { class: "line" }, label(feed.feed), feedTags(feed))),
    numberCell(feed.hops ?? "–", "faint spare"),
    numberCell(count(feed.messages)),
    numberCell(count(feed.lag), feed.lag ? "busy" : "faint"),
    numberCell(size(feed.bytes)),
    numberCell(feed.received ? age(feed.received) : "–", "faint spare"),
  );

function forkItem({ feed, sequence, exact }) {
  const where = `two histories ${exact ? "from" : "by"} #${count(sequence)}`;
  const note = html("span", { class: "note end bad" }, where);
  return html("li", { class: "line", "data-key": feed }, label(feed), note);
}

export function watchFeeds(onTotals) {
  watchTable("feeds", {
    panels: ["feeds-panel", "forks-panel"],
    columns: COLUMNS,
    sort: "hops",
    intervalMs: 3000,
    row,
    ifNone: ({ named }) =>
      named
        ? ["This node does not hold it. Explain ", label(named, { dot: false })]
        : "No feed matches.",
    async onAnswer(list) {
      onTotals(list);
      for (const { feed, name } of list.feeds) remember(feed, name);
      await learn(list.forks.map((fork) => fork.feed));
      const none = empty("No author has signed two histories.", "li");
      render(byId("forks"), list.forks.length ? list.forks.map(forkItem) : none);
    },
  });
}
