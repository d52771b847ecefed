// The official TypeScript SDK on plain node:http, with JSON replies. shared.py describes the jobs.
// Over HTTP the SDK builds a server for each request, so schemas are made once, out here, and
// only the job's own tools are registered.

import { McpServer, createMcpHandler, InMemoryTransport } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import * as z from "zod";

const WATCHED_URI = "bench://watched";
const job = JSON.parse(process.argv[2]);
let handler;

const text = (value) => ({ content: [{ type: "text", text: value }] });
const number = (result) => ({ ...text(String(result)), structuredContent: { result } });
const outputSchema = z.object({ result: z.int() });

const features = {
  add() {
    const inputSchema = z.object({ a: z.int(), b: z.int() });
    const config = { description: "Add two integers.", inputSchema, outputSchema };
    const add = async ({ a, b }) => number(a + b);
    return Array.from({ length: job.size || 1 }, (_, n) => [n ? `add_${n}` : "add", config, add]);
  },
  echo() {
    const inputSchema = z.object({ text: z.string() });
    return [["echo", { inputSchema }, async (input) => text(input.text)]];
  },
  orders() {
    const customer = z.object({ name: z.string(), tags: z.array(z.string()) });
    const order = z.object({ id: z.int(), price: z.number(), customer });
    const store = async ({ orders }) => {
      await new Promise((resolve) => setTimeout(resolve, 1));
      return number(orders.reduce((sum, { id }) => sum + id, 0));
    };
    return [["store", { inputSchema: z.object({ orders: z.array(order) }), outputSchema }, store]];
  },
  listen() {
    const touch = async () => {
      handler.notify.resourceUpdated(WATCHED_URI);
      return text("done");
    };
    return [["touch", {}, touch]];
  },
};
const tools = features[job.feature]();

function build() {
  const capabilities = job.feature === "listen" ? { resources: { subscribe: true } } : {};
  const server = new McpServer({ name: "benchmark", version: "0.0.0" }, { capabilities });
  for (const tool of tools) server.registerTool(...tool);
  return server;
}

async function serveHttp() {
  const { createServer } = await import("node:http");
  const node = await import("@modelcontextprotocol/node");
  const guards = [node.localhostHostValidation(), node.localhostOriginValidation()];
  handler = createMcpHandler(build, { responseMode: "json", maxSubscriptions: 16384 });
  const handle = node.toNodeHandler(handler);
  const { hostname, port } = new URL(job.serve);
  createServer({ keepAliveTimeout: 600_000 }, (request, response) => {
    if (guards.every((allows) => allows(request, response))) handle(request, response);
  }).listen({ host: hostname, port, backlog: 2048 });
}

async function use() {
  const { createInterface } = await import("node:readline");
  const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
  const versionNegotiation = { mode: { pin: "2026-07-28" } };
  const client = new Client({ name: "benchmark", version: "1" }, { versionNegotiation });
  if (job.connect === "memory") {
    const [near, far] = InMemoryTransport.createLinkedPair();
    serveStdio(build, { transport: far });
    await client.connect(near);
  } else {
    await client.connect(new StreamableHTTPClientTransport(new URL(job.connect)));
  }
  await client.listTools(); // the client checks a result only against a schema that it has seen
  const clock = () => performance.now() / 1000;
  for await (const line of createInterface({ input: process.stdin })) {
    const [latencies, cpu, start] = [[], process.cpuUsage(), clock()];
    let now = start;
    while (now <= start + Number(line)) {
      const before = now;
      const result = await client.callTool({ name: job.tool, arguments: job.arguments });
      if (result.content[0].text !== job.expected) throw new Error("Wrong reply");
      now = clock();
      latencies.push(now - before);
    }
    const { user, system } = process.cpuUsage(cpu);
    console.log(JSON.stringify([now - start, (user + system) / 1e6, latencies]));
  }
}

if (job.connect) await use();
else if (job.serve === "stdio") serveStdio(build);
else await serveHttp();
