#!/usr/bin/env node
'use strict'
// A pub as most are run: ssb-db, ssb-replicate, ssb-invite and ssb-blobs, and no EBT.
// It speaks JSON lines as ../ssb/ssb-peer.js does, and listens on and dials 127.0.0.1 only.
//
//   node legacy-peer.js --dir DIR [--lan HOST]
//
// --lan  listen on HOST and run ssb-lan, which broadcasts: use it only in a network namespace

const path = require('path')
const { parseArgs, promisify } = require('util')
const pull = require('pull-stream')
const SecretStack = require('secret-stack')
const ssbKeys = require('ssb-keys')
const { sleep } = require('../ssb/common')
const { answer, freePort } = require('../ssb/driven')

const LOOPBACK = '127.0.0.1'

const collect = (source) =>
  new Promise((resolve, reject) => pull(source, pull.collect((err, all) => (err ? reject(err) : resolve(all)))))

function onLoopback(address) {
  if (!/^(net:)?127\.0\.0\.1:\d{1,5}[:~][^;]*$/.test(address)) throw new Error('expected a loopback address')
  return address
}

// ssb-invite asks ssb-friends one question, and the tests choose the feeds to replicate by hand.
const friends = {
  name: 'friends',
  manifest: {},
  init: (ssb) => ({
    isFollowing({ source, dest }, cb) {
      const follows = ({ content }) => content.contact === dest && content.following
      collect(ssb.createHistoryStream({ id: source, keys: false })).then((all) => cb(null, all.some(follows)), cb)
    },
  }),
}

async function startPeer({ dir, lan }) {
  const caps = { shs: require('ssb-caps').shs }
  const stack = SecretStack({ caps }).use(require('ssb-db')).use(friends)
  for (const name of ['ssb-replicate', 'ssb-invite', 'ssb-blobs', ...(lan ? ['ssb-lan'] : [])]) stack.use(require(name))
  const host = lan || LOOPBACK
  const ssb = stack({
    path: path.resolve(dir),
    keys: ssbKeys.loadOrCreateSync(path.join(dir, 'secret')),
    caps,
    allowPrivate: true,
    connections: {
      incoming: { net: [{ host, port: await freePort(host), scope: ['device', 'local', 'private'], transform: 'shs' }] },
      outgoing: { net: [{ transform: 'shs' }] },
    },
    timers: { inactivity: 600e3 },
  })
  await new Promise((resolve) => ssb.once('multiserver:listening', resolve))
  while (!ssb.ready()) await sleep(10)
  return ssb
}

function makeCommands(ssb) {
  const publish = promisify(ssb.publish)
  const history = (id) => collect(ssb.createHistoryStream({ id }))
  const remote = (peer, method) => method.split('.').reduce((place, name) => place[name], ssb.peers[peer].at(-1))
  const plain = (item) => (Buffer.isBuffer(item) ? item.toString('base64') : item)

  return {
    publish: ({ content }) => publish(content),
    async publish_many({ count }) {
      for (let i = 0; i < count; i++) await publish({ type: 'post', text: `post ${i}` })
    },
    publish_private: ({ content, to }) => publish(ssbKeys.box(content, to)),
    unbox: ({ boxed }) => ({ content: ssbKeys.unbox(boxed, ssb.keys) ?? null }),
    request: ({ feed }) => ssb.replicate.request(feed, true),
    connect: async ({ address }) => ({ peer: (await promisify(ssb.connect)(onLoopback(address))).id }),
    history: async ({ feed }) => ({ messages: await history(feed) }),
    async wait({ feed, seq }) {
      while (((await promisify(ssb.getVectorClock)())[feed] || 0) < seq) await sleep(20)
    },
    // Call a connected peer. Binary items come back in base64.
    remote_call: async ({ peer, method, args }) => ({ result: await promisify(remote(peer, method))(...args) }),
    remote_source: async ({ peer, method, args }) => ({ items: (await collect(remote(peer, method)(...args))).map(plain) }),
    invite_create: async ({ uses }) => ({ invite: await promisify(ssb.invite.create)(uses) }),
    async invite_accept({ invite }) {
      await promisify(ssb.invite.accept)(onLoopback(invite))
    },
    blob_add: ({ data }) =>
      new Promise((resolve, reject) =>
        pull(
          pull.once(Buffer.from(data, 'base64')),
          ssb.blobs.add((err, id) => (err ? reject(err) : resolve({ id })))
        )
      ),
    async blob_push({ id }) {
      await promisify(ssb.blobs.push)(id)
    },
    async blob_want({ id }) {
      await promisify(ssb.blobs.want)(id)
      return { data: Buffer.concat(await collect(ssb.blobs.get(id))).toString('base64') }
    },
    // Starts to announce this peer, and waits for a signed and an unsigned announcement.
    lan_discover: () =>
      new Promise((resolve) => {
        const found = {}
        const note = ({ address, verified }) => {
          found[verified ? 'signed' : 'plain'] = address
          if (found.signed && found.plain) resolve(found)
        }
        pull(ssb.lan.discoveredPeers(), pull.drain(note))
        ssb.lan.start()
      }),
  }
}

async function main() {
  const { values: flags } = parseArgs({ options: { dir: { type: 'string' }, lan: { type: 'string' } } })
  const ssb = await startPeer(flags)
  await answer({ id: ssb.id, address: ssb.getAddress('device') }, makeCommands(ssb))
}

main()
