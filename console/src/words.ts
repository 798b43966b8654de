/** How the console says things. */

import type { FieldProblem, Moment, Step, Usage } from "./types";

/** Controls, and the marks that reorder or hide text. What an approver reads must be what is there. */
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069]/g;

export function visible(text: string): string {
  const escape = (mark: string) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\r\n", "\n").replace(UNSEEN, escape);
}

export function plural(count: number, noun: string): string {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds: number): string {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function bytes(size: number): string {
  if (size < 1024) return plural(size, "byte");
  return size < 1024 ** 2 ? `${Math.round(size / 1024)} KB` : `${(size / 1024 ** 2).toFixed(1)} MB`;
}

export function when(time: string): string {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

export function label(key: string): string {
  const spaced = key.replaceAll("_", " ").trim() || key;
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

function plainer({ kind, expected }: FieldProblem): string | undefined {
  if (kind === "missing") return "this is required";
  if (expected === null) return undefined;
  if (kind === "type" && expected === "integer") return "this must be a whole number";
  if ((kind === "type" && expected === "number") || (kind === "format" && expected === "decimal"))
    return "this must be a number, such as 10.5";
  if (kind === "too_few_items") return `this needs at least ${plural(Number(expected), "item")}`;
  if (kind === "too_many_items") return `this takes at most ${plural(Number(expected), "item")}`;
  if (kind === "pattern") return `this must match the pattern ${expected}`;
  return undefined;
}

/** Say what is wrong with a field, for somebody who is no programmer. */
export function complaint(problem: FieldProblem): string {
  const words = plainer(problem) ?? problem.message;
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export function tokens(usage: Usage): string {
  const cost = usage.cost === null ? "" : `, costing ${usage.cost.toPrecision(3)}`;
  const models = usage.models.length ? ` (${usage.models.join(", ")})` : "";
  return `${usage.input_tokens.toLocaleString()} tokens in, ${usage.output_tokens.toLocaleString()} out${cost}${models}`;
}

export function waitsFor(step: Step): string {
  const whom = step.waits_for.join(", ");
  const lasts = step.calls.map((call) => (call.status === "waiting" ? call.history.at(-1) : undefined));
  const asked = [...new Set(lasts.flatMap((last) => (last?.what === "escalation" ? [last.to] : [])))];
  const people = asked.length ? `, which waits for a person in ${asked.join(", ")}` : "";
  const words: Record<string, string> = {
    inputs: `waits for ${whom || "its inputs"}`,
    retry: "waits to retry",
    fallback: `waits for its fallback ${whom}`,
    escalation: `waits for a person in ${whom}`,
    approval: `waits for the approval of ${whom}`,
    call: `waits for its call of ${whom}${people}`,
    nodes: `waits for its node ${whom}${people}`,
    thread: `waits for its thread, which is with ${whom}`,
    order: `waits in line behind ${whom}`,
    turn: "waits for its turn",
    undos: `waits for ${whom} to be undone first`,
    breaker: "waits for its open breaker",
    rate_limit: "is at its rate limit",
  };
  return words[step.wait ?? ""] ?? (step.replicas ? "is running or queued" : "waits for a replica");
}

export function nameOf(step: Step): string {
  return step.undoes ? `undo of ${step.agent}${step.node ? `.${step.node}` : ""}` : step.agent;
}

export function outcome(step: Step): string {
  if (step.status === "waiting") return waitsFor(step);
  if (step.status === "failed") return step.code + (step.absorbed ? ", and a join did without it" : "");
  if (step.status === "cancelled") return "cancelled";
  return step.answered_by
    ? `answered by ${step.answered_by}`
    : step.output || step.undoes
      ? "completed"
      : "returned nothing";
}

const DEEDS: Record<string, string> = {
  result: "gave the result",
  approve: "approved it",
  retry: "asked for a retry",
  reject: "rejected it",
  redrive: "redrove it",
  stopped: "stopped it",
  cancelled: "cancelled the run",
};

export function told(moment: Moment): string {
  const why = moment.note ?? `${moment.code}: ${moment.reason}`;
  const words: Record<string, string> = {
    retry: `${why} → retry`,
    undo: `${why} → undo the run`,
    fallback: `${why} → fallback to ${moment.to}`,
    escalation: `${why} → asked ${moment.to}`,
    failed: `${why} → failed`,
    expired: moment.reason ?? "The time limit passed",
    unreadable: moment.reason ?? "",
  };
  const deed = `${moment.by} ${DEEDS[moment.action ?? moment.what]}${moment.reason ? `: ${moment.reason}` : ""}`;
  return words[moment.what] ?? deed;
}
