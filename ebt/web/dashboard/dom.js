// Builds elements, and updates the page in place. A string always becomes a text node.

export const byId = (id) => document.getElementById(id);

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const empty = (text, kind = "p") => html(kind, { class: "empty" }, text);

export const tag = (text, tone) => html("bdi", { class: `tag ${tone}` }, text);

export const numberCell = (text, kind = "") => html("td", { class: `number ${kind}` }, text);

// Elements that stay are kept, and with them the focus, the selection and the scroll position.
export function render(target, ...children) {
  const focused = document.activeElement;
  const hadFocus = target.contains(focused);
  patchChildren(target, nodes(children));
  const items = [...target.querySelectorAll("[data-feed]")];
  const stop = items.includes(focused) ? focused : items[0];
  // One tab stop for the whole list; the arrow keys move within it.
  for (const item of items) item.setAttribute("tabindex", item === stop ? 0 : -1);
  if (hadFocus && document.activeElement !== focused) {
    (focused.isConnected ? focused : stop)?.focus({ preventScroll: true });
  }
  target.toggleAttribute("data-list", items.length > 0);
}

const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;

function patchChildren(parent, wanted) {
  const old = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const children = wanted.map((node, place) => patch(old.get(keyOf(node, place)), node));
  const kept = new Set(children);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of children) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, node) {
  if (!old) return node;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "tabindex" && !node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, [...node.childNodes]);
  return old;
}

const STEPS = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 };

export function moveFocus(event) {
  const list = event.target.closest("[data-feed]")?.closest("[data-list]");
  if (!list || !(event.key in STEPS) || event.altKey || event.metaKey) return;
  const items = [...list.querySelectorAll("[data-feed]")];
  const next = items.at((items.indexOf(event.target) + STEPS[event.key]) % items.length);
  event.target.setAttribute("tabindex", -1);
  next.setAttribute("tabindex", 0);
  next.focus();
  event.preventDefault();
}
