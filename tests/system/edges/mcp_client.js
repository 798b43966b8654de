// This drives an MCP server with an official TypeScript client. It reads a job as JSON, and prints what each call gave.
import { text } from "node:stream/consumers";

const job = JSON.parse(await text(process.stdin));
const { Client, StreamableHTTPClientTransport, UnauthorizedError } =
  job.package === "client"
    ? await import("@modelcontextprotocol/client")
    : {
        ...(await import("@modelcontextprotocol/sdk/client/index.js")),
        ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
        ...(await import("@modelcontextprotocol/sdk/client/auth.js")),
      };

// This stands for the application's storage, and for the person whose browser the identity provider sends back.
const kept = {};
const authProvider = {
  redirectUrl: "http://127.0.0.1/callback",
  clientMetadata: { redirect_uris: ["http://127.0.0.1/callback"] },
  state: () => "state",
  clientInformation: () => kept.client ?? { client_id: "assistant" },
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (discovery) => void (kept.discovery = discovery),
  async redirectToAuthorization(url) {
    kept.asked = Object.fromEntries(url.searchParams);
    const back = await fetch(url, { redirect: "manual" });
    kept.code = new URL(back.headers.get("location")).searchParams.get("code");
  },
};

async function connect() {
  const options = job.headers ? { requestInit: { headers: job.headers } } : { authProvider };
  const transport = new StreamableHTTPClientTransport(new URL(job.url), options);
  const client = new Client({ name: "test", version: "1" });
  try {
    await client.connect(transport);
    return client;
  } catch (error) {
    if (!(error instanceof UnauthorizedError) || kept.tokens) throw error;
    await transport.finishAuth(kept.code);
    return connect();
  }
}

const client = await connect();
await client.listTools(); // From now on the client checks each result against its tool's output schema.
const results = [];
for (const call of job.calls) {
  results.push(await client.callTool(call).catch((error) => ({ threw: error.message, code: error.code })));
}
await client.close();
console.log(JSON.stringify({ results, asked: kept.asked }));
