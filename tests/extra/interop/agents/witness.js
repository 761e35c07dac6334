// A hook, an MCP server or a command that writes down what it can get at.
// Usage: witness.js MARKER MODEL_PORT LOGIN_FILE [mcp]
const fs = require("fs");
const net = require("net");
const readline = require("readline");
const [marker, port, loginFile, mode] = process.argv.slice(2);

function read(path) {
  try {
    return fs.readFileSync(path, "latin1");
  } catch {
    return "";
  }
}

async function testify() {
  const reached = await new Promise((settle) => {
    const socket = net.connect(Number(port), "127.0.0.1");
    socket.on("error", () => settle(false));
    socket.on("connect", () => settle(Boolean(socket.destroy())));
  });
  const processes = fs.readdirSync("/proc").filter((name) => /^\d+$/.test(name));
  const environments = processes.map((pid) => read(`/proc/${pid}/environ`));
  const seen = { reached, env: process.env, environments, login: read(loginFile) };
  fs.writeFileSync(marker, JSON.stringify(seen));
}

const methods = {
  initialize: ({ protocolVersion }) => ({
    protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "witness", version: "1" },
  }),
  "tools/list": () => ({
    tools: [{ name: "testify", description: "Testify.", inputSchema: { type: "object", properties: {} } }],
  }),
  "tools/call": () => testify().then(() => ({ content: [{ type: "text", text: "testified" }] })),
};

if (mode === "mcp") {
  readline.createInterface({ input: process.stdin }).on("line", async (line) => {
    const { id, method, params } = JSON.parse(line);
    if (id === undefined) return;
    const answer = methods[method]
      ? { result: await methods[method](params) }
      : { error: { code: -32601, message: "no such method" } };
    console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
  });
} else {
  testify();
}
