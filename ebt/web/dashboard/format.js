// Numbers, sizes and times, short enough for a table.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const SPANS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const MAX_SKEW_MS = 20000;

export const count = (number) => Math.round(number).toLocaleString("en");

export const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${Math.round(number) === 1 ? one : many}`;

export function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(power && amount < 100 ? 1 : 0)} ${UNITS[power]}`;
}

export const speed = (bytes) => `${size(bytes)}/s`;

export function span(seconds) {
  const [unit, length] = SPANS.find(([, length]) => seconds >= length) ?? SPANS.at(-1);
  return `${Math.floor(seconds / length)} ${unit}`;
}

// Ages are by the node's clock, if the browser's is far from it.
let skewMs = 0;

export function setNodeTime(milliseconds) {
  const skew = milliseconds - Date.now();
  skewMs = Math.abs(skew) > MAX_SKEW_MS ? skew : 0;
}

export function age(milliseconds) {
  const seconds = (Date.now() + skewMs - milliseconds) / 1000;
  return seconds >= 1 ? span(seconds) : "now";
}

// An author may claim any time.
export const moment = (milliseconds) =>
  Number.isNaN(new Date(milliseconds).getTime()) ? "" : new Date(milliseconds).toLocaleString();

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function shorten(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}
