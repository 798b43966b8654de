import { useContext, useEffect, useRef, useState } from "react";
import { SWRConfig } from "swr";
import { MeContext, signedOut, useMay, useOne } from "./api";
import { Case } from "./pages/Case";
import { Contracts } from "./pages/Contracts";
import { Inbox } from "./pages/Inbox";
import { Mesh } from "./pages/Mesh";
import { RunPage } from "./pages/Run";
import { Runs } from "./pages/Runs";
import { SignIn } from "./pages/SignIn";
import { Heading, Loading } from "./parts/basics";
import { to, usePlace } from "./place";
import { setToken, useToken } from "./session";
import type { Me } from "./types";
import { label } from "./words";

export function App(props: { trouble?: string }) {
  const token = useToken();
  const [trouble, setTrouble] = useState(props.trouble);
  useEffect(() => {
    function refused(event: Event) {
      setTrouble((event as CustomEvent<string>).detail);
      setToken(null);
    }
    signedOut.addEventListener("refused", refused);
    return () => signedOut.removeEventListener("refused", refused);
  }, []);
  useEffect(() => void (token && setTrouble(undefined)), [token]);
  if (!token) return <SignIn trouble={trouble} />;
  // A cache for each token, so that nothing of one person's is shown to the next.
  return (
    <SWRConfig key={token} value={{ provider: () => new Map() }}>
      <SignedIn />
    </SWRConfig>
  );
}

function SignedIn() {
  const { data: me, error } = useOne<Me>("/api/me");
  if (!me)
    return (
      <main>
        <Loading problem={error} />
      </main>
    );
  return (
    <MeContext value={me}>
      <Frame />
    </MeContext>
  );
}

function Frame() {
  const me = useContext(MeContext);
  const may = useMay();
  const offered = {
    mesh: may.view,
    runs: may.view,
    inbox: may.view || may.approve,
    contracts: may.view || may.publish,
  };
  const sections = Object.entries(offered).flatMap(([name, shown]) => (shown ? [name] : []));
  const [section = sections[0], id, detail] = usePlace();
  const main = useRef<HTMLElement>(null);
  const opened = useRef(`${section}/${id}`);
  useEffect(() => {
    if (opened.current === `${section}/${id}`) return;
    opened.current = `${section}/${id}`;
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [section, id]);

  function page() {
    if (!sections.includes(section)) {
      return (
        <>
          <Heading>Not here</Heading>
          <p>There is no such page, or your roles ({me.roles.join(", ") || "you have none"}) do not open it.</p>
        </>
      );
    }
    if (section === "mesh") return <Mesh />;
    if (section === "runs") return id === undefined ? <Runs /> : <RunPage key={id} id={id} chosen={detail} />;
    if (section === "inbox") return id === undefined ? <Inbox /> : <Case key={id} id={id} />;
    return <Contracts chosen={id} />;
  }

  return (
    <>
      <button className="skip" onClick={() => main.current?.focus()}>
        Skip to the page
      </button>
      <header>
        <a className="brand" href="#/">
          handfast
        </a>
        <nav aria-label="Sections">
          {sections.map((name) => (
            <a key={name} href={to(name)} aria-current={name === section ? "page" : undefined}>
              {label(name)}
            </a>
          ))}
        </nav>
        <div className="who">
          <bdi title={me.roles.join(", ")}>{me.name}</bdi>
          <Theme />
          <button onClick={() => setToken(null)}>Sign out</button>
        </div>
      </header>
      <main ref={main} tabIndex={-1}>
        {page()}
      </main>
    </>
  );
}

function Theme() {
  const [theme, setTheme] = useState(localStorage.getItem("handfast.theme") ?? "system");
  useEffect(() => {
    localStorage.setItem("handfast.theme", theme);
    document.documentElement.dataset.theme = theme;
  }, [theme]);
  return (
    <select aria-label="Colours" value={theme} onChange={(event) => setTheme(event.target.value)}>
      {["system", "light", "dark"].map((name) => (
        <option key={name} value={name}>
          {label(name)}
        </option>
      ))}
    </select>
  );
}
