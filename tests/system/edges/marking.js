// An agent on the example's code that passes a mark on: node marking.js NAME INPUT OUTPUT [called]
import { appendFileSync, existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { AgentError, serve } from "../../../examples/typescript/dist/agent.js";

const [name, input, output, called] = process.argv.slice(2);
const folder = process.env.TEST_FOLDER;
const schema = { type: "object", properties: { mark: { type: "string" } }, required: ["mark"] };
const contract = {
  format: 1,
  name,
  owner: name,
  input: { type: input, version: 1, schema },
  outputs: [{ type: output, version: 1, schema: { ...schema, additionalProperties: false } }],
  errors: ["DOWN"],
  subscribe: !called,
};

await serve(contract, async ({ mark }, { idempotencyKey }) => {
  appendFileSync(`${folder}/notes.jsonl`, JSON.stringify({ what: mark.slice(0, 9), key: idempotencyKey, pid: process.pid }) + "\n");
  if (mark === "down" && !existsSync(`${folder}/go`)) throw new AgentError("DOWN", "it is down");
  while (mark === "held" && !existsSync(`${folder}/go`)) await sleep(20);
  await sleep(Math.random() * 50);
  return { type: output, data: { mark } };
});
