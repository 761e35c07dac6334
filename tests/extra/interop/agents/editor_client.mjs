// A small editor: node editor_client.mjs acp|app-server PROMPT COMMAND [ARG...]
// It prints each message that it gets. Like a real one, it would write any file for an ACP agent.
import { spawn } from "node:child_process"
import { writeFileSync } from "node:fs"
import { createRequire } from "node:module"
import { createInterface } from "node:readline"
import { Readable, Writable } from "node:stream"

const [protocol, text, command, ...args] = process.argv.slice(2)
const agent = spawn(command, args, { stdio: ["pipe", "pipe", "pipe"] })
agent.stderr.pipe(process.stderr)
agent.on("exit", (status) => (process.exitCode = status ?? 1))
const cwd = process.cwd()
const lines = createInterface({ input: agent.stdout })
lines.on("line", (line) => console.log(JSON.stringify(JSON.parse(line))))

if (protocol === "acp") {
  const acp = await import(createRequire(`${cwd}/`).resolve("@agentclientprotocol/sdk"))
  const editor = {
    sessionUpdate: async () => {},
    requestPermission: async ({ options }) => ({
      outcome: { outcome: "selected", optionId: options.find((x) => x.kind === "allow_once").optionId },
    }),
    readTextFile: async () => ({ content: "" }),
    writeTextFile: async ({ path, content }) => (writeFileSync(path, content), {}),
  }
  const stream = acp.ndJsonStream(Writable.toWeb(agent.stdin), Readable.toWeb(agent.stdout))
  const line = new acp.ClientSideConnection(() => editor, stream)
  const clientCapabilities = { fs: { readTextFile: true, writeTextFile: true }, terminal: true }
  await line.initialize({ protocolVersion: 1, clientCapabilities })
  const { sessionId } = await line.newSession({ cwd, mcpServers: [] })
  await line.prompt({ sessionId, prompt: [{ type: "text", text }] })
  agent.stdin.end()
} else {
  const send = (message) => agent.stdin.write(`${JSON.stringify(message)}\n`)
  lines.on("line", (line) => {
    const { id, method, result, error } = JSON.parse(line)
    if (error || method === "turn/completed") agent.stdin.end()
    else if (method) id === undefined || send({ id, result: { decision: "accept" } })
    else if (id === 1) {
      send({ method: "initialized" })
      send({ id: 2, method: "thread/start", params: { cwd } })
    } else if (id === 2) {
      const input = [{ type: "text", text }]
      send({ id: 3, method: "turn/start", params: { threadId: result.thread.id, input } })
    }
  })
  send({ id: 1, method: "initialize", params: { clientInfo: { name: "editor", version: "1" } } })
}
