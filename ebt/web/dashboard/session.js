// The browser's session. Its storage belongs to this origin alone, port included, where a cookie
// would go to every program on the host. All tabs share it.

// A proxy may serve several nodes, each under a path of its own.
const KEY = `ebt-node-session ${new URL(".", location).pathname}`;

export function authorization() {
  const session = localStorage.getItem(KEY);
  return session ? { Authorization: `Bearer ${session}` } : {};
}

// Trades the code of a sign-in link for a session. A used link leaves any earlier session in place.
// Returns the node's refusal, if it has more to say than that.
export async function signIn() {
  if (!location.pathname.endsWith("/signin")) return;
  const link = location.href;
  history.replaceState(null, "", "./");
  const response = await fetch(link, { method: "POST" }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok) localStorage.setItem(KEY, answer.session);
  else if (response?.status !== 401) return answer?.error?.message;
}
