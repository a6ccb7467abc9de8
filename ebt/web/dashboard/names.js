// What feeds call themselves. Only the names on screen are fetched.

import { get } from "./api.js";
import { html, svg } from "./dom.js";

const FEED = /@[A-Za-z0-9+/]{43}=\.ed25519/;
const FEED_KEY = new RegExp(`^(${FEED.source})(?:/(.+))?$`);
const IDS_A_REQUEST = 80;
const NAMED_MS = 20000;
const UNNAMED_MS = 1500;
const MAX_KEPT = 5000;
const HUES = 8;

const known = new Map();

// The author and log of a feed's key. A libp2p peer's id has neither.
export function split(key) {
  const [, feed, log] = FEED_KEY.exec(key) ?? [];
  return { feed, log };
}

export function remember(key, name) {
  const { feed } = split(key);
  known.delete(feed);
  known.set(feed, { name: name?.trim(), until: Date.now() + (name ? NAMED_MS : UNNAMED_MS) });
  if (known.size > MAX_KEPT) known.delete(known.keys().next().value);
}

export async function learn(keys) {
  const feeds = new Set(keys.map((key) => split(key).feed));
  const stale = [...feeds].filter((feed) => feed && !(known.get(feed)?.until > Date.now()));
  while (stale.length) {
    const feed = stale.splice(0, IDS_A_REQUEST);
    const names = await get("names", { feed });
    for (const one of feed) remember(one, names[one]);
  }
}

export function nameOf(key) {
  const { feed } = split(key);
  return feed ? known.get(feed)?.name || `${feed.slice(0, 9)}…` : `…${key.slice(-8)}`;
}

// The colour comes from the key, so two feeds that claim one name mostly look different.
export const hueOf = (key) =>
  `hue-${[...key.slice(1, 44)].reduce((sum, letter) => sum + letter.charCodeAt(0), 0) % HUES}`;

// A feed's name, which opens its explanation.
export function label(key, { dot = true } = {}) {
  const { feed, log } = split(key);
  return html(
    feed ? "button" : "span",
    { class: `feed ${dot ? `dotted ${hueOf(key)}` : ""}`, title: key, "data-feed": feed && key },
    html("bdi", {}, nameOf(key)),
    log && html("bdi", { class: "log" }, `/${log}`),
  );
}

// The same in a picture.
export function marker(key, attributes, ...shapes) {
  const opens = split(key).feed && { role: "button", "data-feed": key, "aria-label": nameOf(key) };
  return svg(
    "g",
    { class: `marker ${hueOf(key)}`, "data-key": key, ...opens, ...attributes },
    svg("title", {}, `${nameOf(key)}\n${key}`),
    shapes,
  );
}

// A sentence from the node, with each id in it shown as a name.
export const withNames = (text) =>
  text
    .split(new RegExp(`(${FEED.source})|\`([^\`]+)\``))
    .map((part, place) => {
      if (!part || place % 3 === 0) return part;
      return place % 3 === 1 ? label(part, { dot: false }) : html("code", {}, part);
    });
