/** The demo's support team, in TypeScript. */

import { readFileSync } from "node:fs";
import { serve } from "./agent.js";

const TICKETS = [
  { customer: "Acme", topic: "single sign-on drops sessions" },
  { customer: "Globex", topic: "invoices show the wrong currency" },
];

const contract = JSON.parse(readFileSync(new URL("../support.contract.json", import.meta.url), "utf8"));

await serve(contract, async (proposal: { customer: string }) => {
  const points = TICKETS.filter((ticket) => ticket.customer === proposal.customer).map(
    ({ topic }) => `Mention: ${topic}`,
  );
  return points.length ? { type: "support.briefed", data: { points } } : null;
});
