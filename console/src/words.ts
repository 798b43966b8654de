/** How the console says things. */

import type { Escalation, Moment, Step, Usage } from "./types";

export function plural(count: number, noun: string): string {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds: number): string {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 0)} ms`;
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 6000) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function when(time: string): string {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

export function label(key: string): string {
  const spaced = key.replaceAll("_", " ").trim() || key;
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

const PLAINER: [RegExp, string][] = [
  [/^is required$/, "this is required"],
  [/^.* is not of type "integer"$/s, "this must be a whole number"],
  [/^.* is not (of type "number"|a "decimal")$/s, "this must be a number, such as 10.5"],
  [/^.* has less than (\d+ items?)$/s, "this needs at least $1"],
  [/^.* has more than (\d+ items?)$/s, "this takes at most $1"],
  [/^".*" does not match "(.*)"$/s, "this must match the pattern $1"],
];

/** What the gateway says of a field, for somebody who is no programmer. */
export function complaint(message: string): string {
  const words = PLAINER.reduce((text, [pattern, plainer]) => text.replace(pattern, plainer), message);
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export function tokens(usage: Usage): string {
  const cost = usage.cost === null ? "" : `, costing ${usage.cost.toPrecision(3)}`;
  return `${usage.input_tokens.toLocaleString()} tokens in, ${usage.output_tokens.toLocaleString()} out${cost}`;
}

/** An error's reason ends with its detail, as Python would write it. The case shows that detail in full. */
export function question({ reason, detail }: Escalation): string {
  const starts = Object.keys(detail)
    .map((key) => reason.indexOf(` (${key}=`))
    .filter((start) => start > 0);
  return starts.length && reason.endsWith(")") ? reason.slice(0, Math.min(...starts)) : reason;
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
    breaker: "waits for its open breaker",
    rate_limit: "is at its rate limit",
  };
  return words[step.wait ?? ""] ?? (step.replicas ? "is running or queued" : "waits for a replica");
}

export function outcome(step: Step): string {
  if (step.status === "waiting") return waitsFor(step);
  if (step.status === "failed") return step.code + (step.absorbed ? ", and a join did without it" : "");
  if (step.status === "cancelled") return "cancelled";
  return step.answered_by ? `answered by ${step.answered_by}` : step.output ? "completed" : "returned nothing";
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
    fallback: `${why} → fallback to ${moment.to}`,
    escalation: `${why} → asked ${moment.to}`,
    failed: `${why} → failed`,
    expired: moment.reason ?? "The time limit passed",
    unreadable: moment.reason ?? "",
  };
  const deed = `${moment.by} ${DEEDS[moment.action ?? moment.what]}${moment.reason ? `: ${moment.reason}` : ""}`;
  return words[moment.what] ?? deed;
}
