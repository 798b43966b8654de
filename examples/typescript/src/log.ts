/** Facts, as docs/protocol.md describes them. */

import { createHash, randomUUID } from "node:crypto";
import { jetstream, JetStreamApiCodes, JetStreamApiError, jetstreamManager } from "@nats-io/jetstream";
import { Objm } from "@nats-io/obj";
import { headers, type MsgHdrs, type NatsConnection } from "@nats-io/transport-node";
import { blake2b } from "@noble/hashes/blake2.js";

const LARGEST_BODY = 128 * 1024;

export type Address = [run: string, kind: string, agent: string, step: string, label: string];
export type Attributes = Record<string, string>;
export type Fact = { address: Address; attributes: Attributes; data: Uint8Array; seq: number };

export function digest(...parts: string[]): string {
  return Buffer.from(blake2b(Buffer.from(parts.join("\0")), { dkLen: 12 })).toString("hex");
}

export function toFact(message: { subject: string; data: Uint8Array; seq: number }, given?: MsgHdrs): Fact {
  const [run, kind, agent, step, label] = message.subject.split(".").slice(2);
  const attributes: Attributes = {};
  for (const [name, [value]] of given ?? []) {
    // They stay percent-encoded, since most are only copied.
    if (/^ce-/i.test(name)) attributes[name.slice(3).toLowerCase()] = value;
  }
  return {
    address: [run, kind, agent, step, label.replaceAll("~", ".")],
    attributes,
    data: message.data,
    seq: message.seq,
  };
}

export async function openLog(connection: NatsConnection, namespace: string) {
  const [client, manager] = [jetstream(connection), await jetstreamManager(connection, { checkAPI: false })];
  const stream = `${namespace}_log`;
  const blobs = () => new Objm(connection).open(`${namespace}_blobs`);
  const subject = (address: Address) =>
    `${namespace}.run.${address.with(4, address[4].replaceAll(".", "~")).join(".")}`;
  const journal = ([run, , agent, step]: Address) => subject([run, "*", agent, step, "*"]);

  /** False if something else was stored first. Any other error leaves it unknown, and is thrown. */
  async function guarded(to: string, data: Uint8Array, guard: string, after: number, given = headers()) {
    given.set("Nats-Expected-Last-Subject-Sequence", String(after));
    given.set("Nats-Expected-Last-Subject-Sequence-Subject", guard);
    try {
      await client.publish(to, data, { headers: given });
      return true;
    } catch (error) {
      if (error instanceof JetStreamApiError && error.code === JetStreamApiCodes.StreamWrongLastSequence) return false;
      throw error;
    }
  }

  async function get(query: { seq: number } | { last_by_subj: string }): Promise<Fact | undefined> {
    const message = await manager.streams.getMessage(stream, query);
    return message ? toFact(message, message.header) : undefined;
  }

  async function blob(fact: Fact, name: string): Promise<Uint8Array> {
    const found = name.startsWith(`${fact.address[0]}/`) && (await (await blobs()).getBlob(name));
    if (!found) throw new RangeError("its data is not in the object store");
    return found;
  }

  return {
    stream,
    client,
    manager,
    guarded,
    at: (seq: number) => get({ seq }),
    data: async (fact: Fact) =>
      fact.attributes.dataref ? blob(fact, decodeURIComponent(fact.attributes.dataref)) : fact.data,

    /** The last fact of a step. Listing its subjects first is quick at any age, unlike a get with a wildcard. */
    async last(address: Address): Promise<Fact | undefined> {
      const { state } = await manager.streams.info(stream, { subjects_filter: journal(address) });
      const facts = await Promise.all(Object.keys(state.subjects ?? {}).map((one) => get({ last_by_subj: one })));
      return facts.sort((a, b) => a!.seq - b!.seq).at(-1);
    },

    async append(address: Address, json: string, attributes: Attributes, after: number): Promise<boolean> {
      const [run, kind, agent, step, label] = address;
      let data = Buffer.from(json);
      const all: Attributes = {
        ...attributes,
        specversion: "1.0",
        id: kind === "out" ? step : `${step}.${label}`,
        source: `/agents/${agent}`,
        type: label.startsWith("_") ? `handfast.${label.slice(1).split("-")[0]}` : label,
        time: new Date().toISOString(),
        datacontenttype: "application/json",
        format: "1",
        datasha256: createHash("sha256").update(data).digest("hex"),
      };
      if (data.length > LARGEST_BODY) {
        all.dataref = (await (await blobs()).putBlob({ name: `${run}/${randomUUID()}` }, data)).name;
        data = Buffer.alloc(0);
      }
      const given = headers();
      for (const [name, value] of Object.entries(all)) given.set(`ce-${name}`, value);
      return guarded(subject(address), data, journal(address), after, given);
    },
  };
}
