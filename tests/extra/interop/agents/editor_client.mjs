// A small editor: node editor_client.mjs acp|app-server PROMPT COMMAND [ARG...]
// It prints each message that it gets, and fails at a line that is none. It says yes to the agent's
// own prompts and, like a real editor, writes any file that an ACP agent asks it to.
import { spawn } from "node:child_process"
import { writeFileSync } from "node:fs"
import { createInterface } from "node:readline"

const [protocol, text, command, ...args] = process.argv.slice(2)
const agent = spawn(command, args, { stdio: ["pipe", "pipe", "pipe"] })
agent.stderr.pipe(process.stderr)
agent.on("exit", (status) => (process.exitCode = status ?? 1))

const served = {
  "session/request_permission": ({ options }) => {
    const { optionId } = options.find(({ kind }) => kind === "allow_once")
    return { outcome: { outcome: "selected", optionId } }
  },
  "fs/read_text_file": () => ({ content: "" }),
  "fs/write_text_file": ({ path, content }) => writeFileSync(path, content),
  "turn/completed": () => agent.stdin.end(),
}
const waiting = []
const send = (message) => agent.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`)
const call = (method, params) => new Promise((done) => send({ id: waiting.push(done), method, params }))
createInterface({ input: agent.stdout }).on("line", (line) => {
  console.log(line)
  const { id, method, params, result, error } = JSON.parse(line)
  if (error) throw new Error(line)
  if (!method) return waiting[id - 1](result)
  const answer = served[method]?.(params) ?? {}
  if (id !== undefined) send({ id, result: answer })
})

const [cwd, prompt] = [process.cwd(), [{ type: "text", text }]]
if (protocol === "acp") {
  const clientCapabilities = { fs: { readTextFile: true, writeTextFile: true }, terminal: true }
  await call("initialize", { protocolVersion: 1, clientCapabilities })
  const { sessionId } = await call("session/new", { cwd, mcpServers: [] })
  await call("session/prompt", { sessionId, prompt })
  agent.stdin.end()
} else {
  await call("initialize", { clientInfo: { name: "editor", version: "1" } })
  send({ method: "initialized" })
  const { thread } = await call("thread/start", { cwd })
  await call("turn/start", { threadId: thread.id, input: prompt })
}
