import { createContext, useContext, useState } from "react";
import useSWR from "swr";
import { withFiles } from "./files";
import { parse } from "./json";
import { token } from "./session";
import type { FieldProblem, Me } from "./types";

export class Problem extends Error {
  constructor(
    message: string,
    readonly status = 0,
    readonly errors: FieldProblem[] = [],
  ) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
  }
}

export const signedOut = new EventTarget();

/** An id as one part of a path. A browser would drop ".", ".." and nothing, so the gateway takes those after a "=". */
export function segment(id: string): string {
  return ["", ".", ".."].includes(id) ? `=${id}` : encodeURIComponent(id.replace(/\p{Surrogate}/gu, "\ufffd"));
}

export async function request(path: string, init: RequestInit = {}): Promise<Response> {
  const headers = { Authorization: `Bearer ${token()}`, "Content-Type": "application/json", ...init.headers };
  const response = await fetch(`.${path}`, { ...init, headers }).catch(() => {
    throw new Problem("the gateway cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response
    .text()
    .then(parse)
    .catch(() => ({ detail: `the gateway answered ${response.status}.` }));
  const problem = new Problem(body.detail, response.status, body.errors);
  if (response.status === 401) signedOut.dispatchEvent(new CustomEvent("refused", { detail: problem.message }));
  throw problem;
}

export async function post<T>(path: string, body: unknown, headers = {}): Promise<T> {
  return parse(await (await request(path, { method: "POST", body: await withFiles(body), headers })).text());
}

export interface Page<T> {
  items: T[];
  next?: string;
}

async function get(path: string) {
  return parse(await (await request(path)).text());
}

async function getPage<T>(path: string): Promise<Page<T>> {
  const response = await request(path);
  return { items: parse(await response.text()), next: response.headers.get("Link")?.match(/<(.*)>/)?.[1] };
}

async function getAll<T>(path: string): Promise<T[]> {
  const { items, next } = await getPage<T>(path);
  return next ? items.concat(await getAll<T>(next)) : items;
}

function options(seconds: number) {
  const lasting = (error: Problem) => error.status >= 400 && error.status < 500;
  return {
    refreshInterval: seconds * 1000,
    dedupingInterval: 200,
    onErrorRetry: (error: Problem, _key: string, _config: unknown, again: () => void) =>
      void (lasting(error) || setTimeout(again, 2000)),
  };
}

/** Each of these reads again every so many seconds; with 0, only when the tab gets the focus. */
export function useOne<T>(path: string | null, seconds = 0) {
  return useSWR<T, Problem>(path, get, options(seconds));
}

export function usePage<T>(path: string, seconds: number) {
  return useSWR<Page<T>, Problem>(path, getPage<T>, options(seconds));
}

export function useAll<T>(path: string, seconds: number) {
  return useSWR<T[], Problem>(path, getAll<T>, options(seconds));
}

/** For a button: whether its request is under way, and why it last failed. */
export function useAction() {
  const [busy, setBusy] = useState(false);
  const [problem, setProblem] = useState<Problem>();
  async function act(work: () => Promise<void>) {
    if (busy) return;
    setBusy(true);
    setProblem(undefined);
    try {
      await work();
    } catch (error) {
      setProblem(error instanceof Problem ? error : new Problem(String(error)));
    } finally {
      setBusy(false);
    }
  }
  return { act, busy, problem };
}

export const MeContext = createContext<Me>({ name: "", roles: [] });

/** Only decides what is offered. The gateway decides what is allowed. */
export function useMay() {
  const { roles } = useContext(MeContext);
  const has = (...wanted: string[]) => roles.some((role) => role === "admin" || wanted.includes(role));
  return {
    view: has("viewer", "operator"),
    operate: has("operator"),
    publish: has("publisher"),
    approve: has() || roles.some((role) => role.startsWith("approver:")),
    approveFor: (group: string) => has(`approver:${group}`),
  };
}
