// A client of the official TypeScript SDK: `node client.js 1|2 URL|COMMAND...` prints what it saw.
const [major, target, ...args] = process.argv.slice(2);
const old = major === "1";
const load = (older, newer) => import(`@modelcontextprotocol/${old ? `sdk/${older}.js` : newer}`);

const { Client } = await load("client/index", "client");
const { StdioClientTransport } = await load("client/stdio", "client/stdio");
const { StreamableHTTPClientTransport } = await load("client/streamableHttp", "client");

const client = new Client(
  { name: "typescript", version: major },
  { capabilities: { elicitation: {} }, versionNegotiation: { mode: "auto" } },
);
const elicit = old ? (await load("types")).ElicitRequestSchema : "elicitation/create";
client.setRequestHandler(elicit, async ({ params }) => ({
  action: "accept",
  content: { value: params.message },
}));
await client.connect(
  args.length
    ? new StdioClientTransport({ command: target, args })
    : new StreamableHTTPClientTransport(new URL(target)),
);

const progress = [];
// Rounds of questions are reported as progress too, with no total.
const options = { onprogress: (report) => report.total && progress.push(report.progress) };
const tools = (await client.listTools()).tools.map((tool) => tool.name);
const added = await client.callTool({ name: "add", arguments: { a: 2, b: 3 } });
const interview = await client.callTool({ name: "interview" }, ...(old ? [undefined] : []), options);
const prompt = await client.getPrompt({ name: "review", arguments: { code: "x" } });
console.log(
  JSON.stringify({
    version: old ? "2025-11-25" : client.getNegotiatedProtocolVersion(),
    tools,
    sum: added.structuredContent,
    interview: interview.content[0].text,
    note: (await client.readResource({ uri: "notes://a" })).contents[0].text,
    prompt: prompt.messages[0].content.text,
    progress,
  }),
);
await client.close();
