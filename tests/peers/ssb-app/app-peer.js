#!/usr/bin/env node
'use strict'
// An app that joins pubs as Manyverse does: ssb-invite-client and ssb-conn, over ssb-db2 and EBT.
// It speaks JSON lines as ../ssb/ssb-peer.js does, and listens on and dials 127.0.0.1 only.
//
//   node app-peer.js --dir DIR [--room]
//
// --room  be ssb-room instead, and print its open invite

const fs = require('fs')
const path = require('path')
const { parseArgs, promisify } = require('util')
const SecretStack = require('secret-stack')
const ssbKeys = require('ssb-keys')
const { sleep } = require('../ssb/common')
const { answer, freePort } = require('../ssb/driven')

const LOOPBACK = '127.0.0.1'
const APP = ['ssb-db2', 'ssb-db2/compat', 'ssb-db2/compat/publish', 'ssb-ebt', 'ssb-conn', 'ssb-invite-client']
const ROOM = ['ssb-conn', 'ssb-room/invite', 'ssb-room/tunnel/server']

async function start({ dir, room }) {
  fs.mkdirSync(dir, { recursive: true })
  const caps = { shs: require('ssb-caps').shs }
  const stack = SecretStack({ caps })
  for (const name of room ? ROOM : APP) stack.use(require(name))
  const place = { host: LOOPBACK, port: await freePort(LOOPBACK), scope: ['device', 'public'], transform: 'shs' }
  const ssb = stack({
    path: path.resolve(dir),
    keys: ssbKeys.loadOrCreateSync(path.join(dir, 'secret')),
    caps,
    conn: { autostart: false }, // The tests say when to dial.
    connections: { incoming: { net: [place] }, outgoing: { net: [{ transform: 'shs' }] } },
    timers: { inactivity: 600e3 },
  })
  await new Promise((resolve) => ssb.once('multiserver:listening', resolve))
  return ssb
}

function makeCommands(ssb) {
  return {
    publish: ({ content }) => promisify(ssb.db.create)({ content }),
    request: ({ feed }) => ssb.ebt.request(feed, true),
    async invite_accept({ invite }) {
      if (!invite.startsWith(`${LOOPBACK}:`)) throw new Error('expected a loopback address')
      await promisify(ssb.invite.accept)(invite)
    },
    // Hang up, and dial what ssb-conn has remembered, as its scheduler does.
    async redial() {
      for (const [address, data] of ssb.conn.dbPeers()) {
        await promisify(ssb.conn.disconnect)(address)
        await promisify(ssb.conn.connect)(address, data)
      }
    },
    async wait({ feed, seq }) {
      while (((await promisify(ssb.ebt.clock)())[feed] || 0) < seq) await sleep(20)
    },
  }
}

async function main() {
  const { values: flags } = parseArgs({ options: { dir: { type: 'string' }, room: { type: 'boolean' } } })
  const ssb = await start(flags)
  await answer({ id: ssb.id, invite: flags.room ? ssb.invite.get() : null }, makeCommands(ssb))
}

main()
