// The browser's session. Its storage belongs to this origin alone, port included, where a cookie
// would go to every program on the host. All tabs share it.

const KEY = "ebt-node-session";

export function authorization() {
  const session = localStorage.getItem(KEY);
  return session ? { Authorization: `Bearer ${session}` } : {};
}

// Trades the code of a sign-in link for a session. A used link leaves any earlier session in place.
export async function signIn() {
  if (location.pathname !== "/signin") return;
  const link = location.href;
  history.replaceState(null, "", "/");
  const response = await fetch(link, { method: "POST" }).catch(() => null);
  if (response?.ok) localStorage.setItem(KEY, (await response.json()).session);
}
