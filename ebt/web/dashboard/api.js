// Asks the node, at a pace that it can afford, and keeps track of whether it answers.

import { authorization } from "./session.js";

const TIMEOUT_MS = 15000;
const RETRY_MS = 2000;
// After a slow refresh a view rests longer, so a busy node is asked less often.
const REST_FACTOR = 3;

class NoAnswer extends Error {}

// `state` is connecting, live, unreachable or signed-out. `problems` has each view's refusal.
export const connection = {
  state: "connecting",
  paused: false,
  problems: new Map(),
  onChange() {},
};

function setState(state) {
  if (connection.state === state) return;
  connection.state = state;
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
    response = await fetch(`/api/${route}?${new URLSearchParams(pairs)}`, { signal, headers });
    body = await response.json();
  } catch {
    setState("unreachable");
    throw new NoAnswer();
  }
  setState(response.status === 401 ? "signed-out" : "live");
  if (response.status === 401) throw new NoAnswer();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

// Runs `refresh` again and again, one at a time. Returns a function that asks for a run at once.
export function keepFresh(refresh, intervalMs) {
  let timer, running, askedAgain;

  async function run(asked) {
    clearTimeout(timer);
    if (running) return void (askedAgain = true);
    const started = performance.now();
    if (asked || !(document.hidden || connection.paused)) {
      running = true;
      try {
        await refresh();
        connection.problems.delete(refresh);
      } catch (error) {
        if (!(error instanceof NoAnswer)) connection.problems.set(refresh, error.message);
      }
      running = false;
      connection.onChange();
    }
    const rest = REST_FACTOR * Math.min(intervalMs, performance.now() - started);
    const wait = connection.state === "live" ? Math.max(intervalMs, rest) : RETRY_MS;
    timer = setTimeout(run, askedAgain ? 0 : wait, askedAgain);
    askedAgain = false;
  }

  timer = setTimeout(run, 0, true);
  return () => run(true);
}
