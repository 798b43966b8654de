import { useState } from "react";
import { post, segment, useAction, useAll, useMay } from "../api";
import { Heading, Loading, Status, Table, Trouble } from "../parts/basics";
import { AsJson } from "../parts/Data";
import { Fields } from "../parts/Form";
import { blank } from "../parts/schema";
import { to } from "../place";
import type { EventType, Party, Version } from "../types";

export function Contracts({ chosen }: { chosen?: string }) {
  const { data, error } = useAll<EventType>("/api/contracts", 15);
  const [filter, setFilter] = useState("");
  const may = useMay();
  if (!data) return <Loading problem={error} />;
  const one = chosen === undefined ? data[0] : data.find((known) => known.type === chosen);
  return (
    <>
      <Heading>Contracts</Heading>
      <Trouble problem={error} />
      <div className="beside">
        <nav className="card" aria-label="Event types">
          <input
            type="search"
            aria-label="Filter"
            placeholder="Filter"
            value={filter}
            onChange={(event) => setFilter(event.target.value)}
          />
          {data
            .filter((known) => known.type.toLowerCase().includes(filter.toLowerCase()))
            .map((known) => (
              <a key={known.type} href={to("contracts", known.type)} aria-current={known === one}>
                {known.type} <span className="quiet">v{known.current}</span>
              </a>
            ))}
        </nav>
        {one ? (
          <div key={one.type}>
            <div className="row title">
              <h2>{one.type}</h2>
              <span className="quiet">{one.owner ? `owned by team ${one.owner}` : "no agent produces it"}</span>
            </div>
            {one.versions.toReversed().map((version) => (
              <VersionCard key={version.version} of={one} version={version} />
            ))}
            {may.publish && <TestEvent of={one} />}
          </div>
        ) : (
          <p className="empty">{data.length ? "There is no such event type." : "No event type is registered."}</p>
        )}
      </div>
    </>
  );
}

function names(parties: Party[]): string {
  return parties.map(({ agent, team }) => (team ? `${agent} (team ${team})` : agent)).join(", ") || "nobody";
}

function VersionCard({ of, version }: { of: EventType; version: Version }) {
  const converters = version.converters.map((one) => `${one.agent}, from version ${one.from_version}`);
  const facts = {
    Writers: names(version.writers),
    Readers: names(version.readers),
    "Declared changes": version.changes && (version.changes.join("\n") || "none are needed"),
    "Python converters": converters.join("\n"),
  };
  return (
    <section className="card" aria-label={`Version ${version.version}`}>
      <div className="row">
        <h3>Version {version.version}</h3>
        {version.version === of.current && <Status of="completed">current</Status>}
        {version.sunset && <Status of="waiting">deprecated, until {version.sunset}</Status>}
      </div>
      <dl className="values">
        {Object.entries(facts).map(
          ([name, text]) =>
            text && (
              <div key={name}>
                <dt>{name}</dt>
                <dd className="text">{text}</dd>
              </div>
            ),
        )}
      </dl>
      {version.differences.length > 0 && (
        <Table columns={["Changed field", "Before", "Now"]}>
          {version.differences.map(({ path, before, after }) => (
            <tr key={path}>
              <th scope="row" className="code">
                {path}
              </th>
              <td>{before ? <del>{before}</del> : <span className="quiet">absent</span>}</td>
              <td>{after ? <ins>{after}</ins> : <span className="quiet">absent</span>}</td>
            </tr>
          ))}
        </Table>
      )}
      <Table columns={["Field", "Holds"]}>
        {Object.entries(version.fields).map(([path, holds]) => (
          <tr key={path}>
            <th scope="row" className="code">
              {path}
            </th>
            <td>{holds}</td>
          </tr>
        ))}
      </Table>
      <details>
        <summary>JSON Schema</summary>
        <AsJson value={version.json_schema} />
      </details>
    </section>
  );
}

function TestEvent({ of }: { of: EventType }) {
  const schema = of.versions.find((version) => version.version === of.current)!.json_schema;
  const [value, setValue] = useState(() => blank(schema, schema, true));
  const [started, setStarted] = useState<{ run_id: string; status: string }>();
  const { act, problem } = useAction();
  const may = useMay();
  return (
    <form
      className="card"
      aria-label="Publish a test event"
      onSubmit={(event) => {
        event.preventDefault();
        setStarted(undefined);
        act(async () => setStarted(await post(`/api/events/${segment(of.type)}?version=${of.current}`, value ?? {})));
      }}
    >
      <h3>Publish a test event</h3>
      <p className="quiet">It starts a real run: every agent that reads it acts on it.</p>
      <Fields schema={schema} value={value} onChange={setValue} problem={problem} />
      <Trouble problem={problem} />
      {started && (
        <p className="notice completed" role="status">
          Published as run {may.view ? <a href={to("runs", started.run_id)}>{started.run_id}</a> : started.run_id}.
          {started.status === "unhandled" && " No agent is subscribed to it."}
        </p>
      )}
      <div className="row">
        <button className="primary">Publish</button>
      </div>
    </form>
  );
}
