// The table of peers, with their live rates.

import { byId, empty, html, render } from "./dom.js";
import { age, count, speed } from "./format.js";
import { label } from "./names.js";
import { Meter } from "./rates.js";

export const MAX_PEER_ROWS = 200;

let meters = new Map();

export const ratesOf = (peer) => meters.get(peer)?.rates;

function stateOf(peer) {
  if (!peer.connected) return ["offline", "bad"];
  if (peer.error) return ["stopped", "bad"];
  if (["libp2p", "room"].includes(peer.protocol) || !peer.protocol) return ["connected", "good"];
  return peer.level ? ["level", "good"] : ["syncing", "busy"];
}

function row(peer) {
  const [state, tone] = stateOf(peer);
  const rates = ratesOf(peer.id);
  const rate = (bytes) => html("td", { class: bytes ? "number" : "number faint" }, speed(bytes));
  // A narrow table has two columns fewer.
  const cause = (kind, colspan) =>
    html("td", { class: `faint cause ${kind}`, colspan }, peer.error ?? "dialling");
  const about = [peer.protocol, peer.address ?? "It dialled this node."].filter(Boolean).join(", ");
  return html(
    "tr",
    { "data-key": peer.id },
    html("td", {}, label(peer.id)),
    html("td", { title: about }, html("span", { class: `state ${tone}` }, state)),
    peer.connected && !peer.error
      ? [
          rate(rates.bytes_in),
          rate(rates.bytes_out),
          html(
            "td",
            { class: "number spare", title: `${count(peer.sent)} sent` },
            count(peer.received),
          ),
          html("td", { class: "number faint spare" }, peer.since && age(peer.since * 1000)),
        ]
      : [cause("spare", 4), cause("lean", 2)],
  );
}

export function showPeers(peers) {
  meters = new Map(peers.map(({ id }) => [id, meters.get(id) ?? new Meter()]));
  for (const peer of peers) meters.get(peer.id).add(peer);
  if (!peers.length) {
    return render(byId("peers"), empty("No peers yet. Dial one with ebt-node connect ADDRESS."));
  }
  const heading = (title, kind) => html("th", { scope: "col", class: kind }, title);
  const hidden = peers.length - MAX_PEER_ROWS;
  render(
    byId("peers"),
    html(
      "table",
      {},
      html(
        "thead",
        {},
        html(
          "tr",
          {},
          heading("Peer", "wide"),
          heading("State", "status"),
          heading("In", "number rate"),
          heading("Out", "number rate"),
          heading("Received", "number spare"),
          heading("Up", "number spare slim"),
        ),
      ),
      html("tbody", {}, peers.slice(0, MAX_PEER_ROWS).map(row)),
    ),
    hidden > 0 && empty(`ebt-node peers lists the other ${count(hidden)}.`),
  );
}
