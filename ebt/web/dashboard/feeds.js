// One page of the feeds. The node searches, sorts and counts.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render } from "./dom.js";
import { age, count, size } from "./format.js";
import { label, remember, split } from "./names.js";

const PAGE_ROWS = 50;
const TYPING_MS = 150;
const COLUMNS = [
  { title: "Feed", sort: "name", kind: "wide", rises: true },
  { title: "Hops", sort: "hops", kind: "number slim", rises: true },
  { title: "Messages", sort: "sequence", kind: "number rate" },
  { title: "Lag", sort: "lag", kind: "number slim" },
  { title: "Disk", sort: "bytes", kind: "number" },
  { title: "Last", kind: "number spare slim" },
];

const query = { search: "", sort: "hops", reverse: false, offset: 0, limit: PAGE_ROWS };

function heading({ title, sort, kind, rises = false }) {
  const direction = sort === query.sort && (rises === query.reverse ? "descending" : "ascending");
  const content = sort ? html("button", { "data-sort": sort }, title) : title;
  return html("th", { scope: "col", class: kind, "aria-sort": direction }, content);
}

function row(feed) {
  const number = (text, kind = "") => html("td", { class: `number ${kind}` }, text);
  const tag = (text, tone) => html("span", { class: `tag ${tone}` }, text);
  return html(
    "tr",
    { "data-key": feed.feed },
    html(
      "td",
      {},
      html(
        "div",
        { class: "line" },
        label(feed.feed),
        feed.forked && tag("forked", "bad"),
        !feed.wanted && tag("not fetched", "faint"),
      ),
    ),
    number(feed.hops ?? "–", "faint"),
    number(count(feed.sequence)),
    number(count(feed.lag), feed.lag ? "busy" : "faint"),
    number(size(feed.bytes)),
    number(feed.received ? age(feed.received) : "–", "faint spare"),
  );
}

function show({ feeds, matching }) {
  for (const { feed, name } of feeds) remember(feed, name);
  const last = query.offset + feeds.length;
  const range = `${count(query.offset + 1)}–${count(last)} of ${count(matching)}`;
  render(byId("feeds-range"), matching > 0 && range);
  // Not `disabled`, which would take the focus away.
  byId("previous").ariaDisabled = query.offset === 0;
  byId("next").ariaDisabled = last >= matching;
  const head = html("thead", {}, html("tr", {}, COLUMNS.map(heading)));
  const unknown = split(query.search).feed
    ? ["This node does not hold it. Explain ", label(query.search, { dot: false })]
    : "No feed matches.";
  render(
    byId("feeds"),
    html("table", {}, head, html("tbody", {}, feeds.map(row))),
    !matching && empty(unknown),
  );
}

export function watchFeeds(onTotals) {
  const refresh = keepFresh(async () => {
    const asked = JSON.stringify(query);
    const list = await get("feeds", query);
    onTotals(list);
    if (asked !== JSON.stringify(query)) return;
    if (query.offset && !list.feeds.length) return change({ offset: 0 });
    show(list);
  }, 3000);

  function change(changes) {
    Object.assign(query, { offset: 0 }, changes);
    byId("feeds").scrollTop = 0;
    refresh();
  }

  let typing;
  byId("search").oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(change, TYPING_MS, { search: target.value.trim() });
  };
  byId("feeds").onclick = ({ target }) => {
    const { sort } = target.dataset;
    if (sort) change({ sort, reverse: sort === query.sort && !query.reverse });
  };
  for (const [id, step] of [["previous", -PAGE_ROWS], ["next", PAGE_ROWS]]) {
    byId(id).onclick = ({ target }) => {
      if (target.ariaDisabled !== "true") change({ offset: Math.max(0, query.offset + step) });
    };
  }
}
