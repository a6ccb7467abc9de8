// The table of peers, with their live rates.

import { byId, empty, html, numberCell, render, tag } from "./dom.js";
import { age, count, shorten, speed } from "./format.js";
import { label, learn, nameOf } from "./names.js";
import { Meter } from "./rates.js";

const MAX_PEER_ROWS = 200;

let meters = new Map();

export const ratesOf = (peer) => meters.get(peer)?.rates;

// In the order of the rows: what needs a look comes first, since not all peers are listed.
const TONES = {
  stopped: "bad",
  unresponsive: "bad",
  stalled: "bad",
  offline: "bad",
  paused: "busy",
  connected: "good",
  syncing: "busy",
  level: "good",
};

// A peer that syncs now and then keeps its place.
const rank = ({ state }) => Object.keys(TONES).indexOf(state === "syncing" ? "level" : state);

function way(peer, room) {
  if (peer.room) return tag(`via ${shorten(nameOf(peer.room), 16)}`, "faint");
  if (room) return tag(`room of ${count(room.attendants.length + 1)}`, "faint");
  return ["room", "libp2p"].includes(peer.protocol) && tag(peer.protocol, "faint");
}

function row(peer, room) {
  const state = html("span", { class: `state ${TONES[peer.state]}` }, peer.state);
  const rates = ratesOf(peer.id);
  const rate = (bytes) => numberCell(speed(bytes), bytes ? "" : "faint");
  // A narrow table has two columns fewer.
  const cause = (kind, colspan) =>
    html("td", { class: `faint cause ${kind}`, colspan }, peer.error ?? "dialling");
  const about = [peer.protocol, peer.address ?? "It dialled this node."].filter(Boolean).join(", ");
  return html(
    "tr",
    { "data-key": peer.id },
    html("td", {}, html("div", { class: "line" }, label(peer.id, { dot: false }), way(peer, room))),
    html("td", { title: about }, state),
    peer.connected && !peer.error
      ? [
          rate(rates.bytes_in),
          rate(rates.bytes_out),
          html(
            "td",
            { class: "number spare", title: `${count(peer.sent)} sent` },
            count(peer.received),
          ),
          numberCell(peer.since && age(peer.since * 1000), "faint spare"),
        ]
      : [cause("spare", 4), cause("lean", 2)],
  );
}

export async function showPeers(peers, rooms) {
  meters = new Map(peers.map(({ id }) => [id, meters.get(id) ?? new Meter()]));
  for (const peer of peers) meters.get(peer.id).add(peer);
  if (!peers.length) {
    return render(byId("peers"), empty("No peers yet. Dial one with ebt-node connect ADDRESS."));
  }
  const heading = (title, kind) => html("th", { scope: "col", class: kind }, title);
  const shown = peers.toSorted((one, other) => rank(one) - rank(other)).slice(0, MAX_PEER_ROWS);
  const hidden = peers.length - shown.length;
  const roomOf = (peer) => rooms.find((room) => room.id === peer.id);
  await learn(shown.flatMap((peer) => [peer.id, peer.room ?? peer.id]));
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
          heading("Up", "number spare time"),
        ),
      ),
      html("tbody", {}, shown.map((peer) => row(peer, roomOf(peer)))),
    ),
    hidden > 0 && empty(`ebt-node peers lists the other ${count(hidden)}.`),
  );
}
