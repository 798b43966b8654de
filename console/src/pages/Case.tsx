import { useEffect, useRef, useState } from "react";
import { post, Problem, segment, useAction, useMay, useOne } from "../api";
import { isObject } from "../json";
import { AttachmentsOf } from "../parts/Attachment";
import { Heading, Loading, Trouble } from "../parts/basics";
import { Text, Values } from "../parts/Data";
import { Fields } from "../parts/Form";
import { blank, shapeOf } from "../parts/schema";
import { to } from "../place";
import type { Escalation, Json } from "../types";
import { visible, when } from "../words";

type Decided = { by: string; taken_up: boolean };

export function Case({ id }: { id: string }) {
  const [decided, setDecided] = useState<Decided>();
  const { data: one, error } = useOne<Escalation>(decided ? null : `/api/inbox/${segment(id)}`);
  const may = useMay();
  const thanks = useRef<HTMLParagraphElement>(null);
  useEffect(() => thanks.current?.focus(), [decided]);
  const back = (
    <p>
      <a href={to("inbox")}>← Back to the inbox</a>
    </p>
  );
  if (!one || error?.status === 409) {
    return (
      <div className="narrow">
        {back}
        <Heading>{decided ? "Answered" : "Case"}</Heading>
        {decided ? (
          <p className="notice completed" role="status" tabIndex={-1} ref={thanks}>
            Your answer is recorded as that of {decided.by}.
            {decided.taken_up || " It takes effect when the agent is running again."}
          </p>
        ) : (
          <Loading problem={error} />
        )}
      </div>
    );
  }
  const run = visible(one.run_id.slice(0, 100));
  const sections = [
    [one.code === "ANSWER_NEEDED" ? "The facts" : "What the agent found", one.detail],
    [`What it was given: ${one.input_type}`, one.code === "ANSWER_NEEDED" ? null : one.input],
    ...Object.entries(one.gathered).map(([type, events]) => [
      `Also: ${type}`,
      events.length === 1 ? events[0] : events,
    ]),
  ] as [string, Json][];
  return (
    <div className="narrow">
      {back}
      <Heading>{`A question for ${one.to}`}</Heading>
      <p className="notice waiting">
        <Text>{one.question}</Text>
      </p>
      {one.note && <p>Before this: {visible(one.note)}</p>}
      <p className="quiet">
        {one.code} from {one.agent} · run {may.view ? <a href={to("runs", one.run_id)}>{run}</a> : run} · since{" "}
        {when(one.since)}
        {one.expires && ` · answer by ${when(one.expires)}`}
      </p>
      {sections.map(
        ([title, value]) =>
          Object.keys(value ?? {}).length > 0 && (
            <section key={title} className="card" aria-label={title}>
              <h2>{title}</h2>
              <AttachmentsOf value={`/api/inbox/${segment(id)}`}>
                <Values value={value} />
              </AttachmentsOf>
            </section>
          ),
      )}
      {may.approveFor(one.to) ? (
        <Answer one={one} onDecided={setDecided} />
      ) : (
        <p className="quiet">Only an approver for {one.to} can answer this.</p>
      )}
    </div>
  );
}

function Answer({ one, onDecided }: { one: Escalation; onDecided: (decided: Decided) => void }) {
  const types = Object.keys(one.outputs);
  const fresh = (type: string) => (type ? blank(one.outputs[type], one.outputs[type], true) : null);
  const [type, setType] = useState(types[0] ?? "");
  const [result, setResult] = useState(() => fresh(type));
  const [fillings, setFillings] = useState(0);
  const [reason, setReason] = useState("");
  const { act, busy, problem } = useAction();
  const schema = type ? one.outputs[type] : undefined;
  const isToolCall = one.code === "APPROVAL_REQUIRED";
  const fields = Object.keys(schema ? (shapeOf(schema, schema).schema.properties ?? {}) : {});
  const isYesOrNo =
    types.length === 1 &&
    !one.may_return_none &&
    fields.join() === "approved" &&
    schema?.properties?.approved.type === "boolean";
  const found = isYesOrNo ? [] : Object.entries(one.detail).filter(([key]) => fields.includes(key));
  const placed =
    problem?.errors.length && problem.errors.every(({ path }) => fields.some((field) => field === path[0]));

  const decide = (action: string, value = result) =>
    act(async () => {
      if (action === "reject" && !reason.trim()) throw new Problem("Please give a reason for that.");
      const given = action === "result" ? { result: value ?? (type ? {} : null), type: type || undefined } : {};
      onDecided(await post<Decided>(`/api/inbox/${segment(one.id)}/decide`, { action, reason, ...given }));
    });

  function fill(value: Json) {
    setResult(value);
    setFillings(fillings + 1);
  }

  return (
    <form
      className="card"
      aria-label="Your answer"
      aria-busy={busy}
      onSubmit={(event) => {
        event.preventDefault();
        if (!isToolCall && !isYesOrNo) decide("result");
      }}
    >
      <h2>Your answer</h2>
      {types.length + Number(one.may_return_none) > 1 && (
        <label className="field">
          Kind of answer
          <select
            value={type}
            onChange={({ target }) => {
              setType(target.value);
              fill(fresh(target.value));
            }}
          >
            {types.map((name) => (
              <option key={name}>{name}</option>
            ))}
            {one.may_return_none && <option value="">No result: go on without one</option>}
          </select>
        </label>
      )}
      {found.length > 0 && (
        <p>
          <button
            type="button"
            onClick={() => fill({ ...(isObject(result) ? result : {}), ...Object.fromEntries(found) })}
          >
            Fill in what the agent found
          </button>
        </p>
      )}
      {schema && !isYesOrNo && (
        <Fields key={fillings} schema={schema} value={result} onChange={setResult} problem={problem} />
      )}
      <label className="field">
        Reason, for the record
        <textarea rows={1} value={reason} onChange={(event) => setReason(event.target.value)} />
      </label>
      <Trouble problem={placed ? new Problem("It was not sent. Please correct the marked fields.") : problem} />
      <div className="row">
        {isToolCall ? (
          <button type="button" className="primary" onClick={() => decide("approve")}>
            Approve
          </button>
        ) : isYesOrNo ? (
          [true, false].map((approved) => (
            <button
              key={String(approved)}
              type="button"
              className={approved ? "primary" : ""}
              onClick={() => decide("result", { approved })}
            >
              {approved ? "Approve" : "Decline"}
            </button>
          ))
        ) : (
          <button className="primary">{one.is_an_undo ? "I have undone it by hand" : "Send the answer"}</button>
        )}
        {!isToolCall && one.code !== "ANSWER_NEEDED" && (
          <button type="button" onClick={() => decide("retry")}>
            Let the agent try again
          </button>
        )}
        <button type="button" className="danger" onClick={() => decide("reject")}>
          {isToolCall ? "Reject" : one.is_an_undo ? "Leave the work as it is" : "Give no answer, and fail the step"}
        </button>
      </div>
    </form>
  );
}
