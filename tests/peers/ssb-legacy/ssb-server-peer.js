#!/usr/bin/env node
'use strict'
// ssb-server on the folder ~/.ssb, with the plugins that answer the owner's calls. It has none of
// those that broadcast or dial, and listens on 127.0.0.1 only. It speaks JSON lines.

const fs = require('fs')
const path = require('path')
const { promisify } = require('util')
const { answer, freePort } = require('../ssb/driven')

const LOOPBACK = '127.0.0.1'
const PLUGINS = ['private1', 'private', 'master', 'replicate', 'friends', 'blobs', 'invite']

async function main() {
  const port = await freePort(LOOPBACK)
  const config = require('ssb-config/inject')('ssb', {
    allowPrivate: true,
    connections: { incoming: { net: [{ host: LOOPBACK, port, scope: ['device', 'local', 'private'], transform: 'shs' }] } },
  })
  const stack = require('ssb-server')
  const paths = [path.dirname(require.resolve('ssb-server'))] // Its own versions, where we have others.
  for (const name of PLUGINS) stack.use(require(require.resolve(`ssb-${name}`, { paths })))
  const ssb = stack(config)
  await new Promise((resolve) => ssb.once('multiserver:listening', resolve))
  fs.writeFileSync(path.join(config.path, 'manifest.json'), JSON.stringify(ssb.getManifest()))

  await answer(
    { port },
    {
      async add({ messages }) {
        for (const message of messages) await promisify(ssb.add)(message)
      },
    }
  )
}

main()
