import { useState } from "react";
import { useAll } from "../api";
import { Heading, Loading, Status, Table, Trouble } from "../parts/basics";
import { type Arrow, type Box, Graph } from "../parts/Graph";
import { to } from "../place";
import type { Agent } from "../types";
import { plural, when } from "../words";

function health(agent: Agent): [string, string] {
  if (!agent.replicas) return ["failed", "no replica alive"];
  if (agent.breaker === "open") return ["failed", "breaker open"];
  return [agent.retired ? "cancelled" : "completed", agent.retired ? "retired" : plural(agent.replicas, "replica")];
}

function map(agents: Agent[]): { boxes: Box[]; arrows: Arrow[] } {
  const arrows = agents.flatMap((agent): Arrow[] => {
    const from = `agent ${agent.name}`;
    const reads = agent.subscribed ? [agent.input, ...agent.gathers] : [];
    return [
      ...reads.map((type) => ({ from: `event ${type}`, to: from })),
      ...(agent.subscribed ? agent.outputs : agent.emits).map((type) => ({ from, to: `event ${type}` })),
      ...agent.fallbacks.map((name) => ({ from, to: `agent ${name}`, label: "fallback", dashed: true })),
      ...agent.calls.map((name) => ({ from, to: `agent ${name}`, label: "calls", dashed: true })),
    ];
  });
  const events = new Set(arrows.flatMap((arrow) => [arrow.from, arrow.to]).filter((id) => id.startsWith("event ")));
  const boxes = agents.map((agent): Box => {
    const [status, words] = health(agent);
    const above = `team ${agent.owner}${agent.kind === "agent" ? "" : ` · ${agent.kind}`}`;
    const below = words + (agent.backlog ? ` · backlog ${agent.backlog.toLocaleString()}` : "");
    return { id: `agent ${agent.name}`, title: agent.name, status, above, below };
  });
  const pills = [...events].map((id) => ({ id, title: id.slice(6), href: to("contracts", id.slice(6)) }));
  return { boxes: [...pills, ...boxes], arrows };
}

export function Mesh() {
  const { data, error } = useAll<Agent>("/api/agents", 2);
  const [team, setTeam] = useState("");
  if (!data) return <Loading problem={error} />;
  const teams = [...new Set(data.map((agent) => agent.owner))].sort();
  const agents = data.filter((agent) => !team || agent.owner === team).sort((a, b) => a.owner.localeCompare(b.owner));
  const unwell = data.filter((agent) => health(agent)[0] === "failed");
  return (
    <>
      <div className="row title">
        <Heading>Mesh</Heading>
        <span className="quiet">
          {plural(teams.length, "team")}, {plural(data.length, "agent")}
        </span>
        <select className="last" aria-label="Team" value={team} onChange={(event) => setTeam(event.target.value)}>
          <option value="">Every team</option>
          {teams.map((name) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </div>
      <Trouble problem={error} />
      {unwell.length > 0 && (
        <p className="notice failed" role="status">
          {unwell.slice(0, 10).map((agent) => `${agent.name}: ${health(agent)[1]}. `)}
          {unwell.length > 10 && `And ${unwell.length - 10} more.`}
        </p>
      )}
      {!data.length ? (
        <p className="empty">No agent is registered. Start some with handfast serve.</p>
      ) : (
        <>
          <Graph name="Map of the mesh" {...map(agents)} />
          <Table columns={["Team", "Agent", "Health", "Backlog", "Breaker", "Does"]}>
            {agents.map((agent) => (
              <tr key={agent.name}>
                <td>{agent.owner}</td>
                <th scope="row">{agent.name}</th>
                <td>
                  <Status of={health(agent)[0]}>{health(agent)[1]}</Status>
                </td>
                <td>{agent.backlog.toLocaleString()}</td>
                <td>{agent.next_trial ? `open, next trial ${when(agent.next_trial)}` : (agent.breaker ?? "")}</td>
                <td className="quiet">{agent.description.split("\n")[0]}</td>
              </tr>
            ))}
          </Table>
        </>
      )}
    </>
  );
}
