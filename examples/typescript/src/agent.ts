/** Serves one agent, as docs/protocol.md describes. It has no ladders: an error fails its step, for a redrive. */

import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { ConsumerConfig, JsMsg } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";
import { Ajv2020 } from "ajv/dist/2020.js";
import { type Address, type Attributes, digest, type Fact, openLog, toFact } from "./log.js";

const LANES = 8;
const INHERITED = /^(correlationid(ref)?|metadata(ref)?|tokenbudget|traceparent|tracestate|undoing)$/;

type EventSpec = { type: string; version: number; schema: object };
export type Contract = {
  name: string;
  input: EventSpec;
  outputs?: EventSpec[];
  may_return_none?: boolean;
  errors?: string[];
};
export type Output = { type: string; data: unknown } | null;
export type Handler = (input: any, context: { idempotencyKey: string }) => Promise<Output>;
type Standing = { consumers: (ConsumerConfig & { durable_name: string })[]; subscriptions: [number, number | null][] };

export class AgentError extends Error {
  constructor(
    readonly code: string,
    reason: string,
  ) {
    super(reason);
  }
}

class Refused extends Error {}

async function patiently<T>(work: () => Promise<T>): Promise<T> {
  for (let tries = 0; ; tries++) {
    try {
      return await work();
    } catch (error) {
      if (error instanceof Refused) throw error;
      if (tries % 20 === 0) console.error(`waiting: ${error}`);
      await sleep(250);
    }
  }
}

export async function serve(contract: Contract, handler: Handler): Promise<void> {
  const { name } = contract;
  const { HANDFAST_URL = "nats://127.0.0.1:4222", HANDFAST_NAMESPACE: namespace = "handfast" } = process.env;
  const { HANDFAST_NATS_USER: user, HANDFAST_NATS_PASSWORD: pass, HANDFAST_TLS_CA: caFile } = process.env;
  const options = {
    user,
    pass,
    tls: caFile ? { caFile } : undefined,
    inboxPrefix: `_INBOX.${namespace}.agent`,
    maxReconnectAttempts: -1,
    reconnectTimeWait: 250,
  };
  const connection = await patiently(() =>
    connect({ servers: HANDFAST_URL.split(","), pingInterval: 2000, ...options }),
  );
  const log = await openLog(connection, namespace);
  const ajv = new Ajv2020({ strict: false, useDefaults: true, validateFormats: false });

  async function desk(question: string, request: object) {
    const asked = connection.request(`${namespace}.desk.${question}`, JSON.stringify(request), { timeout: 30_000 });
    const reply = await asked.catch((error) => {
      throw new Error(`${error.message}. Start a Python service whose NATS user has permissions made with --sidecar.`);
    });
    const answer = reply.json<any>();
    if (answer.refused || answer.unavailable)
      throw answer.refused ? new Refused(answer.refused) : new Error(answer.unavailable);
    return answer;
  }

  async function register(): Promise<string> {
    for (;;) {
      const { contract: hash, store } = await desk("register", { contract });
      if (!store) return hash;
      await log.guarded(store.subject, Buffer.from(store.record), `${namespace}.registry.>`, store.after);
    }
  }

  const me = await patiently(register).then(
    (hash) => ({ agent: name, contract: hash }),
    (error) => (console.error(`error: ${error.message}`), process.exit(1)),
  );
  let standing: Standing = await patiently(() => desk("standing", me));
  const lookAgain = () => void desk("standing", me).then((found) => (standing = found), String);
  connection.subscribe(`${namespace}.registered.>`, { callback: lookAgain });
  setInterval(lookAgain, 10_000);

  async function input(cause: Fact): Promise<unknown> {
    const { attributes, address, seq } = cause;
    if (attributes.format !== "1" || attributes.type !== contract.input.type) {
      throw new AgentError("INVALID_INPUT", `it is not a ${contract.input.type} in format 1`);
    }
    const isOurs = attributes.dataversion === String(contract.input.version);
    const read = isOurs ? log.data(cause) : desk("convert", { ...me, run: address[0], seq });
    const found = await read.catch((error) => {
      throw error instanceof RangeError || error instanceof Refused
        ? new AgentError("INVALID_INPUT", error.message)
        : error;
    });
    if (found.failure) throw new AgentError(found.failure.code, found.failure.reason);
    try {
      const value = JSON.parse(isOurs ? Buffer.from(found).toString() : found.data);
      if (ajv.validate(contract.input.schema, value)) return value;
    } catch {
      throw new AgentError("INVALID_INPUT", "it is not JSON");
    }
    throw new AgentError("INVALID_INPUT", ajv.errorsText());
  }

  /** The outcome's label, data and attributes. */
  async function attempt(cause: Fact, identity: string): Promise<[string, string, Attributes]> {
    try {
      const value = await input(cause);
      const output = await (async () => handler(value, { idempotencyKey: digest(namespace, identity) }))().catch(
        (error) => {
          if (error instanceof AgentError && contract.errors?.includes(error.code)) throw error;
          console.error(error); // Not in the log, which every team reads.
          throw new AgentError(
            error instanceof AgentError ? "UNDECLARED_ERROR" : "UNHANDLED_EXCEPTION",
            "see the service's log",
          );
        },
      );
      if (!output && (contract.may_return_none || !contract.outputs?.length)) return ["_none", "null", {}];
      const spec = contract.outputs?.find((one) => one.type === output?.type);
      const json = JSON.stringify(output?.data) ?? "null";
      if (spec && ajv.validate(spec.schema, JSON.parse(json)))
        return [spec.type, json, { dataversion: String(spec.version) }];
      throw new AgentError("INVALID_OUTPUT", spec ? ajv.errorsText() : "the contract has no such output");
    } catch (error) {
      if (!(error instanceof AgentError)) throw error;
      return [
        "_failed",
        JSON.stringify({ code: error.code, reason: error.message.slice(0, 2000) }),
        { code: error.code },
      ];
    }
  }

  /** `mail` is a call or a redrive. Without it, the event itself begins the step. */
  async function step(cause: Fact, mail?: Fact): Promise<void> {
    const [run, causeKind, causeAgent, causeId, causeType] = cause.address;
    const own = digest(causeId, name);
    const token = mail?.address[3] ?? own;
    const call = mail?.address[4] === "_call-0" ? mail : undefined;
    const kind = call || causeKind === "ask" ? "reply" : "out";
    const lineage = (cause.attributes.lineage?.split(",") ?? []).filter((pair) => !pair.startsWith(`${causeType}=`));
    const heritage = {
      ...Object.fromEntries(Object.entries(cause.attributes).filter(([key]) => INHERITED.test(key))),
      causationid: causeId,
      lineage: [...lineage, `${causeType}=${causeId}`].join(","),
      hops: String((Number(cause.attributes.hops) || 0) + 1),
      ...(kind === "reply" && { causationagent: causeAgent, causationseq: String(cause.seq) }),
    };
    const where: Address = [run, kind, name, token, "*"];
    const last = await log.last(where);
    if (!last || (last.attributes.format && !["out", "reply", "stop"].includes(last.address[1]))) {
      const [label, json, more] = await attempt(cause, call?.attributes.identity ?? own);
      const address = where.with(4, label) as Address;
      if (more.code && token.startsWith(own)) {
        const topic = /^[\w-]{1,64}$/.test(more.code) ? more.code : `=${digest(more.code)}`;
        await patiently(() =>
          log.client.publish(`${namespace}.table.failed.${topic}.${address.join(".")}`, '{"format":1}'),
        );
      }
      await patiently(() =>
        log.append(address, json, { ...heritage, ...more, contract: me.contract, attempt: "1" }, last?.seq ?? 0),
      );
    }
    const { wait, wait_seq, label } = call ? JSON.parse(Buffer.from(call.data).toString()) : ({} as any);
    const outcome = wait && (await log.last(where));
    if (outcome?.address[1] === "reply") {
      // This step was another agent's fallback, and that agent is told where the answer is.
      const told: Address = [run, "answer", wait[2], wait[3], label];
      await log.append(told, JSON.stringify({ answer: outcome.address, seq: outcome.seq }), heritage, wait_seq);
    }
  }

  async function take(message: JsMsg): Promise<void> {
    const fact = toFact(message, message.headers);
    if (fact.address[1] === "to") {
      const seq = Number(fact.attributes.causationseq);
      const cause = Number.isSafeInteger(seq) && seq > 0 ? await log.at(seq) : undefined;
      if (cause?.address[0] === fact.address[0]) await step(cause, fact);
    } else if (standing.subscriptions.some(([since, until]) => since <= fact.seq && fact.seq <= (until ?? Infinity))) {
      await step(fact);
    } else if (fact.seq >= standing.subscriptions.at(-1)![0]) {
      await sleep(2000); // The agent is retired, and a deploy may yet claim this event.
      return message.nak();
    }
    message.ack();
  }

  let stopping = false;
  const inHand = new Set<Promise<void>>();

  async function lane(config: Standing["consumers"][number]): Promise<void> {
    const open = () => log.client.consumers.get(log.stream, config.durable_name);
    const consumer = await patiently(() =>
      open().catch(() => log.manager.consumers.add(log.stream, config).then(open)),
    );
    while (!stopping) {
      const message = await patiently(() => consumer.next({ expires: 2000 }));
      if (!message || stopping) {
        message?.nak();
        continue;
      }
      const heartbeat = setInterval(() => message.working(), config.ack_wait! / 5e6);
      const work = take(message).catch((error) => (console.error(`will try again: ${error}`), message.nak(1000)));
      inHand.add(work);
      await work;
      inHand.delete(work);
      clearInterval(heartbeat);
    }
  }

  const replica = randomBytes(8).toString("hex");
  const announce = () => connection.publish(`${namespace}.alive.${name}.${me.contract}.${replica}`);
  connection.subscribe(`${namespace}.ping.${replica}`, { callback: (_, ping) => void ping.respond() });
  announce();
  setInterval(announce, 1000);
  for (const signal of ["SIGTERM", "SIGINT"]) {
    process.once(signal, async () => {
      stopping = true;
      await Promise.race([Promise.all(inHand).then(() => connection.flush()), sleep(25_000)]);
      process.exit(0);
    });
  }
  console.error(`serving ${name}`);
  await Promise.all(standing.consumers.flatMap((config) => Array.from({ length: LANES }, () => lane(config))));
}
