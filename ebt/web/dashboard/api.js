// Asks the node, at a pace that it can afford, and keeps track of whether it answers.

import { setNodeTime } from "./format.js";
import { authorization } from "./session.js";

const TIMEOUT_MS = 15000;
const RETRY_MS = 2000;
// After a slow refresh a view rests longer, so a busy node is asked less often.
const REST_FACTOR = 3;
// A view is stale once its longest rest and this much more have passed without an answer.
const GRACE_MS = 4000;

class NoAnswer extends Error {}

// `state` is connecting, live, unreachable or signed-out. `refusal` says why a sign-in failed.
export const connection = { state: "connecting", paused: false, refusal: null, onChange() {} };

// Each part of the page that is kept fresh.
export const views = [];

function setState(state) {
  if (connection.state === state) return;
  connection.state = state;
  if (state === "live") connection.refusal = null;
  connection.onChange();
}

export async function get(route, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  let response, body;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const headers = authorization();
    response = await fetch(`api/${route}?${new URLSearchParams(pairs)}`, { signal, headers });
    body = await response.json();
    setNodeTime(Date.parse(response.headers.get("Date")));
  } catch {
    setState("unreachable");
    throw new NoAnswer();
  }
  setState(response.status === 401 ? "signed-out" : "live");
  if (response.status === 401) throw new NoAnswer();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

// Runs `refresh` again and again, one at a time, for the elements whose ids are `panels`.
// Returns a function that asks for a run at once.
export function keepFresh(panels, intervalMs, refresh) {
  let timer, running, askedAgain;
  const began = Date.now();
  const view = {
    panels,
    answeredAt: null,
    // The node's refusal of the last run.
    problem: null,
    isOverdue: () => Date.now() - (view.answeredAt ?? began) > REST_FACTOR * intervalMs + GRACE_MS,
    refresh: () => run(true),
  };

  async function run(asked) {
    clearTimeout(timer);
    if (running) return void (askedAgain = true);
    const started = performance.now();
    if (asked || !(document.hidden || connection.paused)) {
      running = true;
      try {
        await refresh();
        Object.assign(view, { answeredAt: Date.now(), problem: null });
      } catch (error) {
        if (!(error instanceof NoAnswer)) view.problem = error.message;
      }
      running = false;
      connection.onChange();
    }
    const rest = REST_FACTOR * Math.min(intervalMs, performance.now() - started);
    const wait = connection.state === "live" ? Math.max(intervalMs, rest) : RETRY_MS;
    timer = setTimeout(run, askedAgain ? 0 : wait, askedAgain);
    askedAgain = false;
  }

  views.push(view);
  timer = setTimeout(run, 0, true);
  return view.refresh;
}
