'use strict'
// For a peer that a test drives: it greets with one JSON line, and answers each line with another.

const net = require('net')
const { lines } = require('./common')

console.log = console.error // stdout is reserved for answers
const print = (value) => process.stdout.write(JSON.stringify(value) + '\n')
const explain = (err) => (err.cause ? `${err.message}: ${explain(err.cause)}` : err.message || String(err))

// multiserver reads port 0 as "guess one", so ask the kernel first.
async function freePort(host) {
  const probe = net.createServer()
  await new Promise((resolve) => probe.listen(0, host, resolve))
  const { port } = probe.address()
  await new Promise((resolve) => probe.close(resolve))
  return port
}

async function obey(commands) {
  for await (const line of lines(process.stdin)) {
    try {
      const request = JSON.parse(line)
      if (!Object.hasOwn(commands, request.cmd)) throw new Error(`unknown command: ${request.cmd}`)
      print({ ok: true, ...(await commands[request.cmd](request)) })
      if (request.cmd === 'stop') return
    } catch (err) {
      print({ ok: false, error: explain(err) })
    }
  }
  await commands.stop?.()
}

// Exits after the command `stop`, or once stdin ends, which runs that command if there is one.
async function answer(greeting, commands) {
  print(greeting)
  await obey(commands)
  process.stdout.write('', () => process.exit(0))
}

module.exports = { answer, explain, freePort }
