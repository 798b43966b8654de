/** Where in the console the user is. It is all in the fragment, so a proxy needs no rules for it. */

import { useSyncExternalStore } from "react";
import { segment } from "./api";

function subscribe(notify: () => void): () => void {
  addEventListener("hashchange", notify);
  return () => removeEventListener("hashchange", notify);
}

function unescaped(part: string): string {
  try {
    return /^=\.{0,2}$/.test(part) ? part.slice(1) : decodeURIComponent(part);
  } catch {
    return part;
  }
}

export function usePlace(): string[] {
  const hash = useSyncExternalStore(subscribe, () => location.hash);
  return hash.split("/").slice(1).filter(Boolean).map(unescaped);
}

export function to(...parts: string[]): string {
  return `#/${parts.map(segment).join("/")}`;
}
