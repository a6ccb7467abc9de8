// A table that the node searches, sorts and pages, since it may have a row for every feed.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render } from "./dom.js";
import { count } from "./format.js";

const PAGE_ROWS = 50;
const TYPING_MS = 150;

// `name` is the route, the field of its answer that has the rows, and the start of the table's ids.
// Returns a function that changes the query.
export function watchTable(name, { panels, columns, sort, intervalMs, row, onAnswer, ifNone }) {
  const query = { search: "", sort, reverse: false, offset: 0, limit: PAGE_ROWS };
  const [table, previous, next] = ["", "-previous", "-next"].map((part) => byId(name + part));

  function heading({ title, sort, kind, rises = false, hint }) {
    const direction = sort === query.sort && (rises === query.reverse ? "descending" : "ascending");
    const content = sort ? html("button", { "data-sort": sort }, title) : title;
    return html("th", { scope: "col", class: kind, title: hint, "aria-sort": direction }, content);
  }

  function show(answer) {
    const last = query.offset + answer[name].length;
    const range = `${count(query.offset + 1)}–${count(last)} of ${count(answer.matching)}`;
    render(byId(`${name}-range`), answer.matching > 0 && range);
    // Not `disabled`, which would take the focus away.
    previous.ariaDisabled = query.offset === 0;
    next.ariaDisabled = last >= answer.matching;
    const head = html("thead", {}, html("tr", {}, columns.map(heading)));
    render(
      table,
      html("table", {}, head, html("tbody", {}, answer[name].map(row))),
      !answer.matching && empty(ifNone(answer, query)),
    );
  }

  const refresh = keepFresh(panels, intervalMs, async () => {
    if (byId(`${name}-panel`).hidden) return;
    const asked = JSON.stringify(query);
    const answer = await get(name, query);
    if (asked !== JSON.stringify(query)) return;
    if (query.offset && !answer[name].length) return change({ offset: 0 });
    await onAnswer(answer, query);
    show(answer);
  });

  function change(changes) {
    Object.assign(query, { offset: 0 }, changes);
    table.scrollTop = 0;
    refresh();
  }

  let typing;
  byId(`${name}-search`).oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(change, TYPING_MS, { search: target.value });
  };
  table.onclick = ({ target }) => {
    const { sort } = target.dataset;
    if (sort) change({ sort, reverse: sort === query.sort && !query.reverse });
  };
  for (const [button, step] of [[previous, -PAGE_ROWS], [next, PAGE_ROWS]]) {
    button.onclick = () => {
      if (button.ariaDisabled !== "true") change({ offset: Math.max(0, query.offset + step) });
    };
  }
  return change;
}
