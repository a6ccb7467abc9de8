// The members of a fleet, with the silent ones first.

import { byId, html, numberCell, render } from "./dom.js";
import { age, count, span } from "./format.js";
import { label, remember } from "./names.js";
import { watchTable } from "./table.js";

const TONES = {
  silent: "bad",
  never_heard: "busy",
  forked: "bad",
  heard: "good",
  connected: "good",
  revoked: "faint",
};
const COLUMNS = [
  { title: "Member", sort: "name", kind: "wide", rises: true },
  { title: "State", sort: "state", rises: true },
  {
    title: "Contact",
    sort: "last_contact",
    kind: "number",
    hint: "Since it was last connected here, or anything that it wrote arrived",
  },
  {
    title: "Last data",
    sort: "last_arrival",
    kind: "number spare",
    hint: "Since anything that it wrote arrived",
  },
  { title: "Lag", sort: "lag", kind: "number slim", hint: "Offered by peers, and still to come" },
  {
    title: "No receipt",
    sort: "unreceipted",
    kind: "number spare",
    hint: "Its entries that wait for a receipt",
  },
];

const words = (state) => state.replace("_", " ");
const since = (seconds) => (seconds ? age(seconds * 1000) : "–");

const row = (member) =>
  html(
    "tr",
    { "data-key": member.id },
    html("td", {}, label(member.id, { dot: false })),
    html("td", {}, html("span", { class: `state ${TONES[member.state]}` }, words(member.state))),
    numberCell(member.state === "connected" ? "now" : since(member.last_contact)),
    numberCell(since(member.last_arrival), "faint spare"),
    numberCell(count(member.lag), member.lag ? "busy" : "faint"),
    numberCell(count(member.unreceipted), member.unreceipted ? "spare" : "faint spare"),
  );

function showStates({ states, silent_seconds }, chosen) {
  const total = Object.values(states).reduce((sum, number) => sum + number);
  const filter = (state, number, text) =>
    html(
      "button",
      { "data-key": text, "data-state": state, "aria-pressed": `${state === chosen}` },
      html("strong", { class: number ? TONES[state] : "faint" }, count(number)),
      text,
    );
  const shown = Object.keys(states).filter((state) => states[state] || state === chosen);
  const silent = `silent over ${span(silent_seconds)}`;
  const title = (state) => (state === "silent" ? silent : words(state));
  render(
    byId("members-states"),
    filter("", total, "in all"),
    [...new Set(["silent", ...shown])].map((state) => filter(state, states[state], title(state))),
  );
}

// Returns a function that shows or hides the panel.
export function watchMembers() {
  const change = watchTable("members", {
    panels: ["members-panel"],
    columns: COLUMNS,
    sort: "state",
    intervalMs: 5000,
    row,
    ifNone: (_, { search, state }) => (search || state ? "No member matches." : "No members yet."),
    onAnswer(list, { state }) {
      for (const { id } of list.members) remember(id, list.names[id]);
      showStates(list, state ?? "");
    },
  });
  byId("members-states").onclick = ({ target }) => {
    const chosen = target.closest("[data-state]");
    if (chosen) change({ state: chosen.dataset.state || null });
  };
  return (isFleet) => {
    if (byId("members-panel").hidden !== isFleet) return;
    byId("members-panel").hidden = !isFleet;
    change({});
  };
}
