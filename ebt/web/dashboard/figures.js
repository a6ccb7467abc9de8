// The strip at the top: totals, sync progress and traffic.

import { byId, html, render, svg } from "./dom.js";
import { count, counted, size, speed } from "./format.js";
import { Meter } from "./rates.js";

const CHART = { width: 300, height: 50, spanMs: 60000 };
// A quiet link must look quiet, so the chart's scale never gets finer than this.
const LOWEST_PEAK = 2048;

const meter = new Meter();
let history = [];

const figure = (title, value, detail, id, tone) =>
  html(
    "div",
    { class: "figure", id },
    html("h2", {}, title),
    html("strong", { class: tone }, value),
    html("span", { class: "note" }, detail),
  );

function sync({ sync, progress: { start, current, total }, forks }) {
  const toCome = `${count(total - current)} to come`;
  const [value, max] = [current - start, total - start];
  const bar = html("progress", { value, max, "aria-label": "Sync progress" });
  const forked = forks > 0 && `except for ${counted(forks, "fork")}`;
  const [headline, tone, detail] = {
    paused: ["Paused", "bad", "the store cannot be written"],
    offline: ["Offline", "", "no peer is replicating"],
    stalled: ["Stalled", "bad", `${toCome}; no peer sends`],
    incomplete: ["Incomplete", "busy", `${toCome} from peers that left`],
    syncing: total > current
      ? [[`${Math.floor((100 * value) / max)}%`, bar], "", toCome]
      : ["Comparing", "", "what peers hold"],
    up_to_date: ["Up to date", forked ? "busy" : "", forked || "no peer offers more"],
  }[sync];
  return figure("Sync", headline, detail, "sync", tone);
}

function chart() {
  const { width, height, spanMs } = CHART;
  const now = performance.now();
  const peak = Math.max(LOWEST_PEAK, ...history.flatMap((at) => [at.bytes_in, at.bytes_out]));
  const x = (sample) => (width * (1 - (now - sample.at) / spanMs)).toFixed(1);
  const series = (field, side) => {
    const y = (sample) => (height - 1 - ((height - 3) * sample[field]) / peak).toFixed(1);
    const points = history.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
    return svg(
      "g",
      { class: side },
      svg("polygon", { points: `${x(history[0])},${height} ${points} ${width},${height}` }),
      svg("polyline", { points }),
    );
  };
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", role: "img" },
    svg("title", {}, `Traffic in the last minute. The top is ${speed(peak)}.`),
    series("bytes_out", "out"),
    series("bytes_in", "in"),
  );
}

export function showFigures({ status, peers, traffic, store }) {
  const rates = meter.add(traffic);
  const at = performance.now();
  history = [...history.filter((sample) => at - sample.at < CHART.spanMs), { ...rates, at }];
  const offline = peers.filter((peer) => !peer.connected).length;
  const level = peers.filter((peer) => peer.state === "level").length;
  const flow = (side) => {
    const rate = html("b", {}, speed(rates[`bytes_${side}`]));
    return html("span", { class: `flow ${side}` }, rate, ` ${side}`);
  };
  render(
    byId("figures"),
    figure("Peers", count(status.peers), `${level} level${offline ? `, ${offline} offline` : ""}`),
    figure("Feeds", count(status.feeds), `and ${counted(status.logs, "named log")}`),
    figure("Messages", count(status.messages), `${count(rates.received)} arriving a second`),
    figure("Stored", store ? size(store.bytes) : "–", "without indexes"),
    sync(status),
    html(
      "div",
      { class: "figure", id: "traffic" },
      html("div", {}, html("h2", {}, "Traffic"), flow("in"), flow("out")),
      chart(),
    ),
  );
}
