#!/usr/bin/env node
'use strict'
// An app that joins pubs and rooms as Manyverse does: ssb-invite-client, ssb-room-client and
// ssb-conn, over ssb-db2 and EBT. It takes TCP and WebSockets.
// It speaks JSON lines as ../ssb/ssb-peer.js does, and listens on and dials 127.0.0.1 only.
//
//   node app-peer.js --dir DIR [--room]
//
// --room  be ssb-room instead, and print its open invite

const fs = require('fs')
const path = require('path')
const { parseArgs, promisify } = require('util')
const pull = require('pull-stream')
const SecretStack = require('secret-stack')
const ssbKeys = require('ssb-keys')
const { sleep } = require('../ssb/common')
const { answer, freePort } = require('../ssb/driven')

const LOOPBACK = '127.0.0.1'
const APP = ['ssb-db2', 'ssb-db2/compat', 'ssb-db2/compat/publish', 'ssb-ebt', 'ssb-conn', 'ssb-invite-client', 'ssb-room-client']
const ROOM = ['ssb-conn', 'ssb-room/invite', 'ssb-room/tunnel/server']

// secret-stack has only TCP built in.
const webSocket = {
  name: 'webSocket',
  init: (ssb) => void ssb.multiserver.transport({ name: 'ws', create: require('multiserver/plugins/ws') }),
}

function onLoopback(address) {
  if (!/^(tunnel:|(net:|ws:\/\/)?127\.0\.0\.1:)[^;]*$/.test(address)) throw new Error('expected a loopback address')
  return address
}

async function until(check) {
  for (;;) {
    const found = await check()
    if (found) return found
    await sleep(20)
  }
}

async function start({ dir, room }) {
  fs.mkdirSync(dir, { recursive: true })
  const caps = { shs: require('ssb-caps').shs }
  const stack = SecretStack({ caps }).use(webSocket)
  for (const name of room ? ROOM : APP) stack.use(require(name))
  const shs = { transform: 'shs' }
  const net = [{ ...shs, host: LOOPBACK, port: await freePort(LOOPBACK), scope: ['device', 'public'] }]
  const ws = [{ ...shs, host: LOOPBACK, port: await freePort(LOOPBACK), scope: ['device'] }]
  const tunnel = room ? {} : { tunnel: [{ ...shs, scope: 'public' }] }
  const ssb = stack({
    path: path.resolve(dir),
    keys: ssbKeys.loadOrCreateSync(path.join(dir, 'secret')),
    caps,
    conn: { autostart: false }, // The tests say when to dial.
    connections: { incoming: { net, ws, ...tunnel }, outgoing: { net: [shs], ws: [shs], ...tunnel } },
    timers: { inactivity: 600e3 },
  })
  await new Promise((resolve) => ssb.once('multiserver:listening', resolve))
  return ssb
}

function makeCommands(ssb) {
  const attendants = {}
  pull(ssb.roomClient.discoveredAttendants(), pull.drain(({ key, address }) => void (attendants[key] = address)))
  return {
    publish: ({ content }) => promisify(ssb.db.create)({ content }),
    request: ({ feed }) => ssb.ebt.request(feed, true),
    async invite_accept({ invite }) {
      await promisify(ssb.invite.accept)(onLoopback(invite))
    },
    connect: async ({ address }) => ({ id: (await promisify(ssb.conn.connect)(onLoopback(address))).id }),
    // Waits until the peer at this address has been found to be a room.
    async attend({ address }) {
      const { id } = await promisify(ssb.conn.connect)(onLoopback(address))
      return { metadata: (await until(() => ssb.tunnel.getRoomsMap().get(id))).roomMetadata }
    },
    attendant: async ({ id }) => ({ address: await until(() => attendants[id]) }),
    // Hang up, and dial what ssb-conn has remembered, as its scheduler does.
    async redial() {
      for (const [address, data] of ssb.conn.dbPeers()) {
        await promisify(ssb.conn.disconnect)(address)
        await promisify(ssb.conn.connect)(address, data)
      }
    },
    async wait({ feed, seq }) {
      await until(async () => (await promisify(ssb.ebt.clock)())[feed] >= seq)
    },
  }
}

async function main() {
  const { values: flags } = parseArgs({ options: { dir: { type: 'string' }, room: { type: 'boolean' } } })
  const ssb = await start(flags)
  const [address, ws] = ssb.getAddress('device').split(';')
  if (flags.room) await answer({ id: ssb.id, address, ws, invite: ssb.invite.get() }, {})
  else await answer({ id: ssb.id, address, ws }, makeCommands(ssb))
}

main()
