import { useEffect, useState } from "react";
import { Problem } from "../api";
import { Heading, Trouble } from "../parts/basics";
import { goToProvider, type Provider, setToken } from "../session";

export function SignIn({ trouble }: { trouble?: string }) {
  const [provider, setProvider] = useState<Provider | null>(null);
  const [problem, setProblem] = useState<string>();
  const [typed, setTyped] = useState("");
  useEffect(() => {
    fetch("auth/provider")
      .then(async (response) =>
        response.ok ? setProvider(await response.json()) : setProblem((await response.json()).detail),
      )
      .catch(() => setProblem("The gateway cannot be reached."));
  }, []);
  const message = trouble ?? problem;
  return (
    <main className="narrow sign-in">
      <Heading>Sign in to handfast</Heading>
      <Trouble problem={message ? new Problem(message) : undefined} />
      {provider && (
        <button
          className="primary"
          onClick={() => goToProvider(provider).catch(() => setProblem("This sign-in needs HTTPS."))}
        >
          Sign in with your organisation
        </button>
      )}
      <form
        onSubmit={(event) => {
          event.preventDefault();
          setToken(typed.trim());
        }}
      >
        <label className="field">
          Token
          <input
            type="password"
            autoComplete="current-password"
            required
            pattern="[ -~]+"
            autoFocus={!provider}
            value={typed}
            onChange={(event) => setTyped(event.target.value)}
          />
        </label>
        <button className={provider ? "" : "primary"}>Sign in</button>
      </form>
      <p className="quiet">Whoever runs this mesh can give you a token, or a link that signs you in.</p>
    </main>
  );
}
