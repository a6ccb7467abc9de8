// This node among its peers. An eager link carries messages, and a lazy one only announces them.

import { get, keepFresh } from "./api.js";
import { byId, empty, html, render, svg } from "./dom.js";
import { count, shorten } from "./format.js";
import { learn, marker, nameOf } from "./names.js";
import { ratesOf } from "./peers.js";

const [WIDTH, HEIGHT] = [480, 310];
const RADIUS = { x: 140, y: 112 };
const MAX_DRAWN = 16;
// With more peers than this, there is room only for their names.
const MAX_CAPTIONED = 12;
const TOPIC = "topic ";

function strand(link, side, [x, y], most) {
  const eager = link[`eager_${side}`];
  const length = Math.hypot(x, y);
  const [alongX, alongY] = [x / length, y / length];
  const bend = side === "in" ? 1 : -1;
  const point = (along, across) =>
    `${alongX * along - alongY * across * bend},${alongY * along + alongX * across * bend}`;
  const ends = [point(25, 3), point(length - 13, 3)];
  if (side === "in") ends.reverse();
  const d = `M${ends[0]} Q${point(length / 2 + 6, 13)} ${ends[1]}`;
  if (!eager) return svg("g", { class: "strand lazy" }, svg("path", { d }));
  const width = 1.2 + 2.3 * (eager / most);
  const isBusy = link.rates?.[side === "in" ? "received" : "sent"] > 0;
  return svg(
    "g",
    { class: `strand ${side}` },
    svg("path", { d, "stroke-width": width }),
    isBusy && svg("path", { d, class: "pulse", pathLength: 100, "stroke-width": width + 3.5 }),
  );
}

function peerMarker(link, [x, y], caption) {
  const isBeside = Math.abs(x) > RADIUS.x * 0.45;
  const lift = caption ? 13 : 0;
  const text = isBeside
    ? { x: Math.sign(x) * 14, y: 4 - lift / 2, "text-anchor": x > 0 ? "start" : "end" }
    : { x: 0, y: y < 0 ? -15 - lift : 23, "text-anchor": "middle" };
  const mode = (eager) => (eager ? "eager" : "lazy");
  const about = `${nameOf(link.peer)}: ${mode(link.eager_in)} in, ${mode(link.eager_out)} out`;
  return marker(
    link.peer,
    { transform: `translate(${x} ${y})`, "aria-label": about },
    svg("circle", { r: 8 }),
    svg("text", text, shorten(nameOf(link.peer), 12)),
    caption && svg("text", { ...text, y: text.y + lift, class: "caption" }, caption),
  );
}

export function linksPicture(own, links, captionOf) {
  const weight = (link) => link.eager_in + link.eager_out;
  const drawn = links
    .toSorted((one, other) => weight(other) - weight(one))
    .slice(0, MAX_DRAWN)
    .sort((one, other) => (one.peer < other.peer ? -1 : 1));
  const places = drawn.map((_, place) => {
    const angle = (2 * Math.PI * place) / drawn.length - (drawn.length > 2 ? Math.PI / 2 : 0);
    return [RADIUS.x * Math.cos(angle), RADIUS.y * Math.sin(angle)];
  });
  const most = Math.max(...drawn.flatMap((link) => [link.eager_in, link.eager_out]));
  const strands = (link, place) =>
    ["in", "out"].map((side) => strand(link, side, places[place], most));
  const caption = (link) => drawn.length <= MAX_CAPTIONED && captionOf(link);
  const height = drawn.length > 2 ? HEIGHT : HEIGHT / 3;
  const left = -WIDTH / 2 + (drawn.length === 1 ? RADIUS.x * 0.75 : 0);
  return svg(
    "svg",
    { viewBox: `${left} ${-height / 2} ${WIDTH} ${height}`, role: "group" },
    drawn.map((link, place) => svg("g", { "data-key": `link ${link.peer}` }, strands(link, place))),
    marker(
      own,
      { class: "marker own" },
      svg("circle", { r: 20 }),
      svg("text", { y: 4, "text-anchor": "middle" }, "you"),
    ),
    drawn.map((link, place) => peerMarker(link, places[place], caption(link))),
  );
}

function ofTopic({ eager, lazy }) {
  const link = (mode) => (peer) => ({ peer, eager_in: mode, eager_out: mode });
  return [...eager.map(link(1)), ...lazy.map(link(0))];
}

const feedCounts = (link) => [
  svg("tspan", { class: "in" }, `↓${count(link.eager_in)} `),
  svg("tspan", { class: "out" }, `↑${count(link.eager_out)} `),
  link.lazy > 0 && `· ${count(link.lazy)} lazy`,
];

export function watchLinks(own) {
  const choice = byId("links-of");
  choice.onchange = keepFresh(["links-panel"], 2000, async () => {
    const topics = await get("topics");
    const option = (value, title) => html("option", { value, "data-key": value }, title);
    const options = topics.map(({ topic }) => option(TOPIC + topic, `Topic ${shorten(topic, 30)}`));
    render(choice, option("feeds", "All feeds"), options);
    const topic = topics.find(({ topic }) => TOPIC + topic === choice.value);
    const links = topic
      ? ofTopic(topic)
      : (await get("links")).map((link) => ({ ...link, rates: ratesOf(link.peer) }));
    await learn(links.map((link) => link.peer));
    const captionOf = topic
      ? (link) => (link.eager_in ? "eager" : "lazy")
      : feedCounts;
    const nobody = topic ? "No peer shares this topic." : "No peer is replicating.";
    render(byId("links"), links.length ? linksPicture(own, links, captionOf) : empty(nobody));
    const crowd = links.length > MAX_DRAWN && `${MAX_DRAWN} of ${count(links.length)} peers`;
    render(byId("links-note"), crowd || (!topic && "numbers are feeds"));
  });
}
