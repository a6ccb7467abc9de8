#!/usr/bin/env node
'use strict'
// An owner's script. It finds its key and its server in ~/.ssb, and prints each answer by a label.
// The server must hold the feeds that tests/owner/test_real_client.py makes.
//
//   node owner-script.js ANN BOB CAT DAN

const assert = require('assert')
const pull = require('pull-stream')
const ssbClient = require('ssb-client')
const ssbKeys = require('ssb-keys')

const [ann, bob, cat, dan] = process.argv.slice(2)
const idOf = (value) => '%' + ssbKeys.hash(JSON.stringify(value, null, 2))
const UNKNOWN_MESSAGE = idOf('unknown')
const UNKNOWN_BLOB = '&' + ssbKeys.hash('unknown')

const collect = (source) =>
  new Promise((resolve, reject) => pull(source, pull.collect((err, all) => (err ? reject(err) : resolve(all)))))

// Reads a live stream as far as it is told to.
function reader(source) {
  const next = () => new Promise((resolve, reject) => source(null, (end, item) => (end ? reject(end) : resolve(item))))
  const items = []
  return {
    async take(count) {
      while (count--) items.push(await next())
      return items
    },
    end: () => source(true, () => {}),
  }
}

async function read(sbot, say) {
  const log = await collect(sbot.createLogStream())
  const times = log.map((message) => message.timestamp)
  const secret = log.find((message) => typeof message.value.content === 'string')
  const ranges = (low, high) => [
    {},
    { limit: 2 },
    { limit: 0 },
    { limit: -1 },
    { reverse: true },
    { reverse: true, limit: 3 },
    { gt: low },
    { gte: low, limit: 2 },
    { lt: high },
    { lte: high, reverse: true },
    { gt: low, lt: high },
    { gte: low, lte: high, reverse: true, limit: 2 },
    { gt: high, lt: low },
    { keys: false },
    { values: false },
    { keys: false, values: false },
    { private: true },
    { private: true, keys: false },
  ]
  for (const [method, fixed, low, high] of [
    ['createLogStream', {}, times[1], times.at(-3)],
    ['messagesByType', { type: 'post' }, times[1], times.at(-3)],
    ['createUserStream', { id: ann }, 2, 5],
  ]) {
    const asked = ranges(low, high).map((range) => [range, collect(sbot[method]({ ...fixed, ...range }))])
    for (const [range, answer] of asked) {
      const label = JSON.stringify(range).replace(low, 'LOW').replace(high, 'HIGH')
      await say(`${method} ${label}`, answer)
    }
  }
  for (const type of ['contact', 'vote', 'zażółć "q"', 'none']) await say(`type ${type}`, collect(sbot.messagesByType(type)))
  await say('an unknown feed', collect(sbot.createUserStream({ id: dan })))
  await say('history', collect(sbot.createHistoryStream({ id: ann, seq: 2, limit: 3 })))

  const paged = []
  for (let gt = 0, page; (page = await collect(sbot.createLogStream({ gt, limit: 2 }))).length; gt = page.at(-1).timestamp) {
    paged.push(...page)
  }
  await say('paged', paged)

  await say('get', sbot.get(log[0].key))
  await say('get meta', sbot.get({ id: log[2].key, meta: true }))
  await say('get has the time of the log', (await sbot.get({ id: log[2].key, meta: true })).timestamp === times[2])
  await say('get boxed', sbot.get(secret.key))
  await say('get private', sbot.get({ id: secret.key, private: true }))
  await say('get private meta', sbot.get({ id: secret.key, private: true, meta: true }))
  await say('get unknown', sbot.get(UNKNOWN_MESSAGE))
  await say('latest', (await collect(sbot.latest())).sort((a, b) => (a.id < b.id ? -1 : 1)))
  await say('latestSequence', sbot.latestSequence(ann))
  await say('latestSequence unknown', sbot.latestSequence(dan).catch((err) => err.message))
}

async function publish(sbot, say) {
  const live = {
    log: [reader(sbot.createLogStream({ live: true, reverse: true, limit: 1 })), 2],
    type: [reader(sbot.messagesByType({ type: 'note', live: true, private: true })), 1],
    user: [reader(sbot.createUserStream({ id: sbot.id, live: true, values: false })), 1],
  }
  for (const [stream, old] of Object.values(live)) await stream.take(old)
  live.new = [reader(sbot.createLogStream({ old: false }))]
  live.unmarked = [reader(sbot.createUserStream({ id: sbot.id, live: true, sync: false }))]
  await collect(sbot.createUserStream({ id: ann })) // By now those are open.

  const recps = [ann, sbot.id]
  await say('publish', sbot.publish({ type: 'note', z: 1e21, 7: [0.1, -5e-7], a: 'é😀' }))
  await say('publish recps', sbot.publish({ type: 'note', text: 'one', recps }))
  await say('private.publish', sbot.private.publish({ type: 'note', text: 'two', recps }, recps))
  for (const [name, [stream]] of Object.entries(live)) {
    await say(`live ${name}`, stream.take(3))
    stream.end()
  }
  await say('publish no type', sbot.publish({ text: 'hi' }))
  await say('publish too long', sbot.publish({ type: 'post', text: 'x'.repeat(9000) }))
  await say('publish bad recps', sbot.publish({ type: 'post', recps: ['nobody'] }))
}

async function friends(sbot, say) {
  await sbot.publish({ type: 'contact', contact: ann, following: true })
  while (!(await sbot.friends.isFollowing({ source: sbot.id, dest: ann }))); // ssb-friends lags.
  for (const [name, dest] of Object.entries({ bob, cat, dan })) {
    await say(`ann follows ${name}`, sbot.friends.isFollowing({ source: ann, dest }))
    await say(`ann blocks ${name}`, sbot.friends.isBlocking({ source: ann, dest }))
  }
  const sorted = (hops) => Object.fromEntries(Object.entries(hops).sort())
  await say('hops', sbot.friends.hops({}).then(sorted))
  for (const max of [1, 3]) await say(`hops max ${max}`, sbot.friends.hops({ max }).then(sorted))
  await say('hops start', sbot.friends.hops({ start: ann, max: 1 }).then(sorted))
  await say('hops reverse', sbot.friends.hops({ start: dan, max: 3, reverse: true }).then(sorted))
}

async function blobs(sbot, say) {
  const pieces = [Buffer.alloc(70000, 'a'), Buffer.from('tail')]
  const expected = '&' + ssbKeys.hash(Buffer.concat(pieces))
  const wanted = sbot.blobs.want(expected)
  const add = (pieces) =>
    new Promise((resolve, reject) => pull(pull.values(pieces), sbot.blobs.add((err, id) => (err ? reject(err) : resolve(id)))))
  const id = await add(pieces)
  await say('blobs.add', id)
  await say('blobs.want', wanted)
  await say('blobs.want bad', sbot.blobs.want('nothing'))
  await say('blobs.has', Promise.all([id, UNKNOWN_BLOB, [id, UNKNOWN_BLOB]].map((asked) => sbot.blobs.has(asked))))
  await say('blobs.size', Promise.all([sbot.blobs.size(id), sbot.blobs.size(UNKNOWN_BLOB)]))
  await say('blobs.get', Buffer.concat(await collect(sbot.blobs.get(id))).equals(Buffer.concat(pieces)))
  await say('blobs.getSlice', String(Buffer.concat(await collect(sbot.blobs.getSlice({ hash: id, start: 69999, end: 70002 })))))
}

async function invites(sbot, say) {
  const withoutSecrets = (code) => code.replace(/:\d+:/, ':PORT:').replace(/~.{44}$/, '~SEED')
  await say('invite', sbot.invite.create(2).then(withoutSecrets))
  await say('invite options', sbot.invite.create({ uses: 3, note: 'hi', external: 'pub.example' }).then(withoutSecrets))
}

// What cannot be the same twice gets a name instead: times of arrival, and what is signed just now.
function steady(own) {
  const names = new Map()
  const nameOf = (text) => names.get(text) ?? names.set(text, `own ${names.size + 1}`).get(text)
  const VARYING = ['previous', 'timestamp', 'signature', 'meta', 'cyphertext', 'unbox']
  return function tidy(item) {
    if (Array.isArray(item)) return item.map(tidy)
    if (names.has(item)) return nameOf(item)
    if (item?.value) {
      if (!item.value.private) assert.equal(item.key, idOf(item.value))
      const key = item.value.author === own ? nameOf(item.key) : item.key
      return { ...item, key, value: tidy(item.value), timestamp: typeof item.timestamp }
    }
    if (item?.signature && !item.private) assert(ssbKeys.verifyObj({ public: item.author.slice(1) }, item))
    if (item?.author !== own) return item
    const varies = (name) => VARYING.includes(name) || (name === 'content' && typeof item.content === 'string')
    return Object.fromEntries(Object.entries(item).map(([name, value]) => [name, varies(name) ? typeof value : value]))
  }
}

async function main() {
  const sbot = await ssbClient()
  const tidy = steady(sbot.id)
  const say = async (label, answer) => {
    console.log(JSON.stringify([label, tidy(await Promise.resolve(answer).catch(() => 'refused'))]))
  }
  await say('whoami', sbot.whoami())
  for (const part of [read, publish, friends, blobs, invites]) await part(sbot, say)
  sbot.close()
}

main()
