// The follow graph in rings: each feed stands behind the one through which it is reached.

import { get, keepFresh } from "./api.js";
import { byId, empty, render, svg } from "./dom.js";
import { counted, shorten } from "./format.js";
import { learn, marker, nameOf, split } from "./names.js";

const [WIDTH, HEIGHT] = [480, 310];
const OUTER = { x: 205, y: 142 };
const RING_SHARES = [[0], [0, 0.75], [0, 0.52, 1], [0, 0.45, 0.8, 1]];
const MAX_NAMED = 14;

// Each feed gets an angle in proportion to the leaves behind it.
function layOut(parents) {
  const nodes = parents.map(() => ({ children: [], leaves: 0, depth: 0 }));
  parents.forEach((parent, place) => {
    if (parent === null) return;
    nodes[parent].children.push(nodes[place]);
    nodes[place].depth = nodes[parent].depth + 1;
  });
  // A name needs room, even if its feed follows nobody.
  const least = nodes[0].children.length > MAX_NAMED ? 1 : Math.max(1, nodes.length / MAX_NAMED);
  for (const node of nodes.toReversed()) {
    const behind = node.children.reduce((sum, child) => sum + child.leaves, 0);
    node.leaves = Math.max(behind + (behind ? 0.8 : 0), node.depth === 1 ? least : 1);
  }
  const shares = RING_SHARES[nodes.at(-1).depth];
  const put = (node, from, width) => {
    const [angle, share] = [from + width / 2, shares[node.depth]];
    node.x = +(OUTER.x * share * Math.cos(angle)).toFixed(1);
    node.y = +(OUTER.y * share * Math.sin(angle)).toFixed(1);
    const unit = width / node.leaves;
    let next = angle - (unit * node.children.reduce((sum, child) => sum + child.leaves, 0)) / 2;
    for (const child of node.children) {
      put(child, next, unit * child.leaves);
      next += unit * child.leaves;
    }
  };
  put(nodes[0], -Math.PI / 2, 2 * Math.PI);
  return nodes;
}

function picture({ feeds, parents, follows, blocks }) {
  const nodes = layOut(parents);
  const isTree = ([from, to]) => parents[to] === from || parents[from] === to;
  const line = (pair) => {
    const [from, to] = pair.map((place) => nodes[place]);
    const pull = isTree(pair) ? 0.5 : 0.3;
    const bend = `${(from.x + to.x) * pull},${(from.y + to.y) * pull}`;
    return `M${from.x},${from.y}Q${bend} ${to.x},${to.y}`;
  };
  const edges = (kind, pairs) =>
    svg("path", { class: `edge ${kind}`, d: pairs.map(line).join("") });
  const hasNames = nodes[0].children.length <= MAX_NAMED;
  const markers = nodes.map(({ x, y, depth }, place) => {
    const r = [9, hasNames ? 6 : 4, 3.5, 2.5][depth];
    const kind = depth === 0 || (depth === 1 && hasNames) ? null : "on-demand";
    const inward = Math.abs(x) > OUTER.x * 0.8 && (x > 0 ? "end" : "start");
    const text = { class: kind, y: y < 0 ? -r - 5 : r + 13, "text-anchor": inward || "middle" };
    return marker(
      feeds[place],
      { transform: `translate(${x} ${y})` },
      svg("circle", { r, class: depth ? null : "centre" }),
      svg("text", text, shorten(nameOf(feeds[place]), 14)),
    );
  });
  return svg(
    "svg",
    { viewBox: `${-WIDTH / 2} ${-HEIGHT / 2} ${WIDTH} ${HEIGHT}`, role: "group" },
    edges("cross", follows.filter((pair) => !isTree(pair))),
    edges("follow", follows.filter(isTree)),
    edges("block", blocks),
    markers,
  );
}

// Returns a function that centres the graph on another feed than `home`.
export function watchGraph(own, home) {
  let centre = home;
  const refresh = keepFresh(["graph-panel"], 5000, async () => {
    const graph = await get("graph", { feed: centre });
    await learn(graph.feeds);
    const { length } = graph.feeds;
    const nobody = "No follows yet. Add one with ebt-node follow FEED.";
    const lonely = centre === own ? nobody : "No follows of this feed are held.";
    render(byId("graph"), length > 1 ? picture(graph) : empty(lonely));
    render(byId("graph-note"), `${graph.partial ? "a sample of " : ""}${counted(length, "feed")}`);
  });
  const centreOn = (key) => {
    centre = split(key).feed;
    byId("graph-home").hidden = centre === home;
    refresh();
  };
  byId("graph-home").onclick = () => centreOn(home);
  return centreOn;
}
