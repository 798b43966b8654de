import { useState } from "react";
import { post, segment, useAction, useMay } from "../api";
import { useLiveRun } from "../live";
import { AttachmentsOf } from "../parts/Attachment";
import { Confirm, Heading, Loading, Status, Trouble } from "../parts/basics";
import { AsJson } from "../parts/Data";
import { type Arrow, type Box, Graph } from "../parts/Graph";
import { to } from "../place";
import type { Run, Step } from "../types";
import { duration, nameOf, outcome, tokens, told, visible, waitsFor, when } from "../words";
import { StepPanel } from "./Step";

const MOST_ROWS = 200;

export function RunPage({ id, chosen }: { id: string; chosen?: string }) {
  const { run, said, problem, again } = useLiveRun(id);
  const heading = <Heading>{`Run ${visible(id.slice(0, 200))}`}</Heading>;
  if (!run) {
    return (
      <>
        {heading}
        <Loading problem={problem} />
      </>
    );
  }
  const step = run.steps.find((one) => one.id === chosen) ?? inTheWay(run)[0] ?? run.steps.at(-1);
  const facts = [
    `${run.type}, ${when(run.started)}`,
    duration(run.duration),
    run.published_by && `by ${run.published_by}`,
    run.usage && tokens(run.usage),
    run.trace_id && `trace ${run.trace_id}`,
  ];
  return (
    <>
      <div className="row title">
        {heading}
        <span role="status" aria-label="The run's status">
          <Status of={run.status} />
        </span>
        <Actions run={run} onDone={again} />
      </div>
      <p className="quiet">{facts.filter(Boolean).join(" · ")}</p>
      <Trouble problem={problem} />
      <Why run={run} />
      <Graph name="Graph of the run" {...graphOf(run, step)} />
      <div className="halves">
        <div>
          <Timeline run={run} chosen={step} />
          {Object.keys(run.metadata).length > 0 && (
            <details className="card">
              <summary>Metadata</summary>
              <AsJson value={run.metadata} />
            </details>
          )}
        </div>
        <AttachmentsOf value={`/api/runs/${segment(id)}`}>
          {step && <StepPanel key={step.id} run={run} step={step} saying={said[step.id]} />}
        </AttachmentsOf>
      </div>
    </>
  );
}

/** The steps that explain why the run is not complete, the first cause first. */
function inTheWay(run: Run): Step[] {
  const counts = (step: Step) => !step.absorbed && (run.status !== "cancelled" || step.undoes !== null);
  const failed = run.steps.filter((step) => step.status === "failed" && counts(step));
  return [...failed, ...run.steps.filter((step) => step.status === "waiting" && run.waiting_on.includes(step.agent))];
}

function Why({ run }: { run: Run }) {
  if (run.status === "unhandled") return <p className="notice waiting">No agent was subscribed to {run.type}.</p>;
  const steps = inTheWay(run);
  return (
    <div aria-live="polite">
      {run.cancellation && <p className="notice">{visible(told(run.cancellation))}</p>}
      {steps.slice(0, 5).map((step) => {
        const open = [step, ...step.calls].filter((one) => one.status === "waiting");
        const asked = open.map((one) => one.history.at(-1)?.escalation).find(Boolean);
        const isDown = step.status === "waiting" && !step.replicas;
        return (
          <p key={step.id} className={`notice ${isDown ? "failed" : step.status}`}>
            <a href={to("runs", run.run_id, step.id)}>{nameOf(step)}</a>{" "}
            {step.status === "failed" ? `failed with ${step.code}: ${visible(step.reason ?? "")}` : waitsFor(step)}
            {step.deadline && ` until ${when(step.deadline)}`}
            {step.status === "waiting" && ". "}
            {isDown && <strong>None of its replicas is alive. </strong>}
            {asked && <a href={to("inbox", asked)}>Open the case</a>}
            {step.behind && <a href={to("runs", step.behind)}>Open that run</a>}
          </p>
        );
      })}
      {steps.length > 5 && <p className="quiet">And {steps.length - 5} more steps.</p>}
    </div>
  );
}

function graphOf(run: Run, chosen?: Step): { boxes: Box[]; arrows: Arrow[] } {
  const read = new Set(run.steps.map((step) => step.input));
  const events = run.events
    .filter((event) => event.type !== "handfast.escalated" || read.has(event.id))
    .map((event) => ({ id: `event ${event.id}`, title: event.type }));
  const steps = run.steps.map((step) => ({
    id: step.id,
    title: nameOf(step),
    status: step.status,
    below: outcome(step),
    href: to("runs", run.run_id, step.id),
    chosen: step === chosen,
  }));
  const arrows = run.steps.flatMap((step): Arrow[] => [
    ...[step.input, ...step.gathered].map((event) => ({ from: `event ${event}`, to: step.id })),
    ...step.events.map((event) => ({ from: step.id, to: `event ${event}` })),
    ...run.steps
      .filter((other) => step.wait === "inputs" && other.status === "waiting" && step.waits_for.includes(other.agent))
      .map((other) => ({ from: other.id, to: step.id, dashed: true })),
  ]);
  return { boxes: [...events, ...steps], arrows };
}

function Timeline({ run, chosen }: { run: Run; chosen?: Step }) {
  const [shown, setShown] = useState(MOST_ROWS);
  const share = (seconds: number) => `${Math.min((100 * seconds) / (Number(run.duration) || 1), 100)}%`;
  const since = (time: string) => (Date.parse(time) - Date.parse(run.started)) / 1000;
  return (
    <section className="card" aria-label="Timeline">
      <h2>Timeline</h2>
      <ol className="timeline">
        {run.steps.slice(0, shown).map((step) => (
          <li key={step.id}>
            <a
              href={to("runs", run.run_id, step.id)}
              aria-current={step === chosen}
              aria-label={`${nameOf(step)}, ${step.status}`}
            >
              <strong>{nameOf(step)}</strong>
              <span className="track">
                <span
                  className={`bar ${step.status}`}
                  style={{ left: share(since(step.started)), width: share(step.duration) }}
                />
                {step.history.map((moment, index) => (
                  <span key={index} className="mark" title={moment.what} style={{ left: share(since(moment.time)) }} />
                ))}
              </span>
              <span className="quiet">{duration(step.duration)}</span>
            </a>
          </li>
        ))}
      </ol>
      {run.steps.length > shown && (
        <button onClick={() => setShown(Infinity)}>Show all {run.steps.length} steps</button>
      )}
    </section>
  );
}

const ACTIONS = {
  redrive: { verb: "Redrive", question: "Run the failed steps again? Finished steps do not run again." },
  cancel: { verb: "Cancel the run", question: "Stop this run for good, with its open steps and escalations?" },
};

function Actions({ run, onDone }: { run: Run; onDone: () => void }) {
  const [asked, setAsked] = useState<keyof typeof ACTIONS>();
  const { act, problem } = useAction();
  if (!useMay().operate) return null;
  const confirm = (reason: string) =>
    act(async () => {
      await post(`/api/runs/${segment(run.run_id)}/${asked}`, { reason });
      setAsked(undefined);
      onDone();
    });
  return (
    <div className="row last">
      {run.codes.length > 0 && (
        <button className="primary" onClick={() => setAsked("redrive")}>
          Redrive…
        </button>
      )}
      {["waiting", "failed"].includes(run.status) && <button onClick={() => setAsked("cancel")}>Cancel…</button>}
      {asked && (
        <Confirm {...ACTIONS[asked]} problem={problem} onConfirm={confirm} onClose={() => setAsked(undefined)} />
      )}
    </div>
  );
}
