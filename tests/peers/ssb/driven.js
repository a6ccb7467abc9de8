'use strict'
// For a peer that a test drives: it greets with one JSON line, and answers each line with another.

const net = require('net')
const { lines } = require('./common')

console.log = console.error // stdout is reserved for answers
const print = (value) => process.stdout.write(JSON.stringify(value) + '\n')

async function freePort(host) {
  const probe = net.createServer()
  await new Promise((resolve) => probe.listen(0, host, resolve))
  const { port } = probe.address()
  await new Promise((resolve) => probe.close(resolve))
  return port
}

// Exits once stdin ends.
async function answer(greeting, commands) {
  print(greeting)
  for await (const line of lines(process.stdin)) {
    try {
      const request = JSON.parse(line)
      print({ ok: true, ...(await commands[request.cmd](request)) })
    } catch (err) {
      print({ ok: false, error: err.message || String(err) })
    }
  }
  process.stdout.write('', () => process.exit(0))
}

module.exports = { answer, freePort }
