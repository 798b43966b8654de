/** The token. It is kept for this origin only, and sent only in a header: there is no cookie for another site to ride. */

import { useSyncExternalStore } from "react";

const TOKEN = "handfast.token";
const SIGN_IN = "handfast.sign-in";
const changes = new EventTarget();

export interface Provider {
  url: string;
  client_id: string;
  scope: string;
}

export function token(): string | null {
  return localStorage.getItem(TOKEN);
}

export function setToken(value: string | null): void {
  if (value) localStorage.setItem(TOKEN, value);
  else localStorage.removeItem(TOKEN);
  changes.dispatchEvent(new Event("change"));
}

function subscribe(notify: () => void): () => void {
  changes.addEventListener("change", notify);
  addEventListener("storage", notify);
  return () => {
    changes.removeEventListener("change", notify);
    removeEventListener("storage", notify);
  };
}

export function useToken(): string | null {
  return useSyncExternalStore(subscribe, token);
}

/** Takes the token of a sign-in link out of the address bar and the history. */
export function takeTokenFromLink(): void {
  if (!location.hash.startsWith("#token=")) return;
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", `${location.pathname}#/`);
  setToken(given);
}

function base64url(bytes: Uint8Array): string {
  return btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
}

/** The nonce in an ID token whose signature the gateway has verified. */
function nonceOf(idToken: string): unknown {
  const [, claims = ""] = idToken.split(".");
  return JSON.parse(atob(claims.replaceAll("-", "+").replaceAll("_", "/"))).nonce;
}

/** OpenID Connect's authorization code flow, with PKCE and a nonce. Some providers refuse a request without either. */
export async function goToProvider(provider: Provider): Promise<void> {
  const [state, nonce, verifier] = [0, 1, 2].map(() => base64url(crypto.getRandomValues(new Uint8Array(32))));
  const redirect_uri = location.origin + location.pathname;
  sessionStorage.setItem(SIGN_IN, JSON.stringify({ state, nonce, verifier, redirect_uri, back: location.hash }));
  const challenge = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier));
  const url = new URL(provider.url);
  const query = {
    response_type: "code",
    client_id: provider.client_id,
    scope: provider.scope,
    redirect_uri,
    state,
    nonce,
    code_challenge: base64url(new Uint8Array(challenge)),
    code_challenge_method: "S256",
  };
  for (const [name, value] of Object.entries(query)) url.searchParams.set(name, value);
  location.assign(url);
}

/** If the provider has just sent the browser back: why that did not sign it in. */
export async function returnFromProvider(): Promise<string | undefined> {
  const query = new URLSearchParams(location.search);
  if (!query.has("state")) return;
  const { state, nonce, back, ...began } = JSON.parse(sessionStorage.getItem(SIGN_IN) ?? "{}");
  sessionStorage.removeItem(SIGN_IN);
  history.replaceState(null, "", location.pathname + (back ?? ""));
  if (query.get("state") !== state) return "That sign-in did not begin in this tab. Please try again.";
  if (!query.has("code")) return `The sign-in was refused: ${query.get("error")}`;
  const response = await fetch("auth/token", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ code: query.get("code"), ...began }),
  });
  const answer = await response.json();
  if (!response.ok) return answer.detail;
  if (nonceOf(answer.token) !== nonce) return "The provider's token is for another sign-in. Please try again.";
  setToken(answer.token);
}
