// A server of the official TypeScript SDK: `node server.js 1|2 [--http]`.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { z } from "zod";

const old = process.argv[2] === "1";
const load = (older, newer) => import(`@modelcontextprotocol/${old ? `sdk/${older}.js` : newer}`);
const sdk = await load("server/mcp", "server");
const shape = (fields) => (old ? fields : z.object(fields));
const text = (text) => ({ type: "text", text });

function build() {
  const server = new sdk.McpServer({ name: "peer", version: "1.0" });
  const schemas = {
    inputSchema: shape({ a: z.number(), b: z.number() }),
    outputSchema: shape({ result: z.number() }),
  };
  server.registerTool("add", schemas, async ({ a, b }, context) => {
    const { _meta, notify = context.sendNotification } = context.mcpReq ?? context;
    const params = { progressToken: _meta.progressToken, progress: 1, total: 2 };
    await notify({ method: "notifications/progress", params });
    return { content: [text(`${a + b}`)], structuredContent: { result: a + b } };
  });
  server.registerTool("interview", {}, async () => {
    const requestedSchema = { type: "object", properties: { value: { type: "string" } } };
    const answer = await server.server.elicitInput({ message: "First?", requestedSchema });
    server.sendToolListChanged();
    return { content: [text(answer.content.value)] };
  });
  const notes = new sdk.ResourceTemplate("notes://{name}", { list: undefined });
  server.registerResource("note", notes, {}, async (uri, { name }) => ({
    contents: [{ uri: uri.href, text: `note ${name}` }],
  }));
  server.registerPrompt("review", { argsSchema: shape({ code: z.string() }) }, ({ code }) => ({
    messages: [{ role: "user", content: text(`review ${code}`) }],
  }));
  return server;
}

async function oldHttpHandler() {
  const { StreamableHTTPServerTransport } = await load("server/streamableHttp");
  const sessions = new Map();
  return async (request, response) => {
    let transport = sessions.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new StreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        onsessioninitialized: (id) => sessions.set(id, transport),
      });
      await build().connect(transport);
    }
    await transport.handleRequest(request, response);
  };
}

if (process.argv.includes("--http")) {
  const { toNodeHandler } = await import("@modelcontextprotocol/node");
  const handler = old ? await oldHttpHandler() : toNodeHandler(sdk.createMcpHandler(build));
  const listener = createServer(handler).listen(0, "127.0.0.1", () =>
    console.error(`listening on http://127.0.0.1:${listener.address().port}/mcp`),
  );
} else {
  const stdio = await load("server/stdio", "server/stdio");
  if (old) await build().connect(new stdio.StdioServerTransport());
  else stdio.serveStdio(build);
}
