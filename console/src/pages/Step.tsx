import { useEffect, useState } from "react";
import { segment, useOne } from "../api";
import { Loading, Status } from "../parts/basics";
import { AsJson, Text } from "../parts/Data";
import { type Arrow, type Box, Graph } from "../parts/Graph";
import type { Run, RunEvent, Step, StepDetail } from "../types";
import { duration, nameOf, outcome, plural, tokens, told, visible, when } from "../words";

export function StepPanel({ run, step, saying }: { run: Run; step: Step; saying?: string }) {
  const { data, error, mutate } = useOne<StepDetail>(`/api/runs/${segment(run.run_id)}/steps/${step.id}`);
  const progress = JSON.stringify([
    step.status,
    step.events,
    step.gathered,
    step.usage,
    step.calls,
    step.history.length,
  ]);
  useEffect(() => void mutate(), [progress]);
  const history = [step, ...step.calls].flatMap((one) => one.history).sort((a, b) => a.time.localeCompare(b.time));
  const facts = [
    step.status !== outcome(step) && outcome(step),
    plural(step.attempts, "attempt"),
    duration(step.duration),
    step.usage && tokens(step.usage),
  ];
  const [own, ...others] = data?.parts ?? [];
  const said = step.status === "waiting" && saying ? [saying] : (data?.said.map((one) => one.text) ?? []);
  return (
    <section className="card" aria-label="Step">
      <div className="row">
        <h2>{nameOf(step)}</h2>
        <Status of={step.status} />
      </div>
      <p className="quiet">{facts.filter(Boolean).join(" · ")}</p>
      {step.code && (
        <p className="notice failed">
          {step.code}: <Text>{step.reason ?? ""}</Text>
        </p>
      )}
      {Object.keys(step.detail ?? {}).length > 0 && <AsJson value={step.detail} />}
      <Path step={step} />
      {history.length > 0 && <h3>What happened</h3>}
      <ol className="history">
        {history.map((moment, index) => (
          <li key={index}>
            <time title={when(moment.time)}>{new Date(moment.time).toLocaleTimeString()}</time>
            <span>{visible(told(moment))}</span>
          </li>
        ))}
      </ol>
      {said.length > 0 && <h3>The model said</h3>}
      {said.map((text, index) => (
        <pre key={index}>
          <Text>{text}</Text>
        </pre>
      ))}
      {step.tool_calls.map(({ tool, ...call }, index) => (
        <Folded key={index} title={`Tool ${visible(tool)}`}>
          <AsJson value={call} />
        </Folded>
      ))}
      {own ? <InAndOut {...own} /> : <Loading problem={error} />}
      {others.map((part) => (
        <Folded key={part.id} title={`${part.kind} ${part.node ?? part.agent}${place(part)}: ${part.status}`}>
          <InAndOut {...part} />
        </Folded>
      ))}
    </section>
  );
}

/** Says which round of a cycle, and which item of a loop, a node's part belongs to. */
function place({ round, index }: { round: number | null; index: number | null }) {
  return (round && round > 1 ? `, round ${round}` : "") + (index === null ? "" : `, item ${index}`);
}

/** What is inside is only drawn once it is opened: a flow may have thousands. */
function Folded({ title, children }: { title: string; children: React.ReactNode }) {
  const [open, setOpen] = useState(false);
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>{title}</summary>
      {open && children}
    </details>
  );
}

function InAndOut({ inputs, outputs }: { inputs: RunEvent[]; outputs: RunEvent[] }) {
  return Object.entries({ Input: inputs, Output: outputs }).flatMap(([side, events]) =>
    events.map((event, index) => {
      const title = `${side}: ${event.type} v${event.version}`;
      return index < 5 ? (
        <div key={side + event.id}>
          <h3>{title}</h3>
          <AsJson value={event.data} />
        </div>
      ) : (
        <Folded key={side + event.id} title={title}>
          <AsJson value={event.data} />
        </Folded>
      );
    }),
  );
}

/** Draws the nodes that a flow has visited so far, and the edges that it has decided. */
function Path({ step }: { step: Step }) {
  const boxes = new Map<string, Box>();
  const arrows = new Map<string, Arrow>();
  const add = (node: string, status: string, below: string) =>
    boxes.set(node, { id: `node ${node}`, title: node, status, below });
  for (const visit of step.path) {
    add(visit.node, visit.status, visit.code ?? visit.status);
    for (const edge of visit.edges) {
      if (!boxes.has(edge.to)) add(edge.to, "skipped", "not reached");
      const key = `${visit.node} ${edge.to}`;
      const dashed = !edge.taken && arrows.get(key)?.dashed !== false;
      arrows.set(key, { from: `node ${visit.node}`, to: `node ${edge.to}`, dashed });
    }
  }
  for (const call of step.status === "waiting" ? step.calls : []) {
    // A flow that 0.2.0 is running has a path only as far as where it last parked.
    if (call.node && call.round === null) add(call.node, call.status, call.code ?? call.status);
  }
  const choices = step.path.flatMap((visit) =>
    visit.edges.length > 1 ? visit.edges.map((edge) => ({ ...edge, visit })) : [],
  );
  return (
    boxes.size > 0 && (
      <>
        <h3>Path taken</h3>
        <Graph name="Path of the flow" direction="TB" boxes={[...boxes.values()]} arrows={[...arrows.values()]} />
        <ul className="values">
          {choices.slice(-50).map(({ visit, to, taken, why }, index) => (
            <li key={index} className={taken ? "" : "quiet"}>
              {visit.node}
              {place({ round: visit.round, index: null })} {taken ? "to" : "not to"} {to}: {why}
            </li>
          ))}
        </ul>
      </>
    )
  );
}
