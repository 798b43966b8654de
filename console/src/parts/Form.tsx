/** Fields made from a JSON Schema. The gateway checks what they hold, and each of its complaints goes beside its field. */

import { createContext, type ReactNode, useContext, useEffect, useId, useRef, useState } from "react";
import type { Problem } from "../api";
import { choose, chosenIn, isReference } from "../files";
import { exactNumber, hasParts, isObject, NUMBER, parse, same } from "../json";
import type { Json, Path, Schema } from "../types";
import { bytes, complaint, label, visible } from "../words";
import { blank, hint, memberOf, type Shape, shapeOf } from "./schema";

const FormContext = createContext<{ root: Schema; errors: Problem["errors"] }>({ root: {}, errors: [] });

interface Props {
  schema: Schema;
  name: string;
  path: Path;
  required: boolean;
  value: Json;
  onChange: (value: Json) => void;
}

type Control = Props & { shape: Shape; empty: Json; shared: Record<string, unknown> };

export function Fields(props: { schema: Schema; value: Json; onChange: (value: Json) => void; problem?: Problem }) {
  const [asJson, setAsJson] = useState(false);
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => box.current?.querySelector<HTMLElement>("[aria-invalid=true]")?.focus(), [props.problem]);
  const whole = { ...props, name: "Data", path: [], required: true };
  const shape = shapeOf(props.schema, props.schema);
  return (
    <div ref={box}>
      <FormContext value={{ root: props.schema, errors: props.problem?.errors ?? [] }}>
        {asJson || shape.kind !== "object" ? <Field {...whole} schema={{}} /> : <Properties {...whole} shape={shape} />}
      </FormContext>
      <button type="button" className="link" onClick={() => setAsJson(!asJson)}>
        {asJson ? "Use the form" : "Edit as JSON"}
      </button>
    </div>
  );
}

function Field(props: Props) {
  const { root, errors } = useContext(FormContext);
  const id = useId();
  const shape = shapeOf(props.schema, root);
  const isGroup = ["object", "list", "union"].includes(shape.kind);
  const own = errors.flatMap((problem) => {
    if (!props.path.every((part, index) => part === problem.path[index])) return [];
    if (problem.path.length === props.path.length) return [complaint(problem)];
    // A group leaves the problems of its parts to their own fields.
    return isGroup ? [] : [`${problem.path.join(".")}: ${problem.message}`];
  });
  const optional = (!props.required || shape.nullable) && <span className="quiet"> (optional)</span>;
  const notes = (
    <div id={`${id}-notes`}>
      {hint(shape.schema) && <small className="quiet">{hint(shape.schema)}</small>}
      {own.map((message) => (
        <p key={message} className="error">
          {message}
        </p>
      ))}
    </div>
  );
  const shared = { id, "aria-describedby": `${id}-notes`, "aria-invalid": own.length > 0 };
  const hasHint = !props.required && shape.schema.default !== null && !hasParts(shape.schema.default) && !isGroup;
  const Input = CONTROLS[shape.kind];
  const input = (
    <Input {...props} shape={shape} shared={shared} empty={shape.nullable && !hasHint ? null : undefined} />
  );
  return isGroup ? (
    <fieldset aria-describedby={`${id}-notes`}>
      <legend>
        {props.name}
        {optional}
      </legend>
      {notes}
      {input}
    </fieldset>
  ) : (
    <div className="field">
      <label htmlFor={id}>
        {props.name}
        {optional}
      </label>
      {input}
      {notes}
    </div>
  );
}

function Properties({ shape, path, value, onChange }: Props & { shape: Shape }) {
  const held = isObject(value) ? value : {};
  return Object.entries(shape.schema.properties ?? {}).map(([key, field]) => (
    <Field
      key={key}
      schema={field}
      name={field.title ?? label(key)}
      path={[...path, key]}
      required={shape.schema.required?.includes(key) ?? false}
      value={Object.hasOwn(held, key) ? held[key] : undefined}
      onChange={(item) => onChange({ ...held, [key]: item })}
    />
  ));
}

function Group(props: Control) {
  const { root } = useContext(FormContext);
  if (!isObject(props.value)) {
    return (
      <button type="button" onClick={() => props.onChange(blank(props.shape.schema, root, true))}>
        Fill in
      </button>
    );
  }
  return (
    <>
      <Properties {...props} />
      {(props.shape.nullable || !(props.required || props.shape.schema.default)) && (
        <button type="button" onClick={() => props.onChange(props.empty)}>
          Leave out
        </button>
      )}
    </>
  );
}

function List({ shape, name, path, value, onChange }: Control) {
  const { root } = useContext(FormContext);
  const [removals, setRemovals] = useState(0);
  const items = Array.isArray(value) ? value : [];
  const schema = shape.schema.items as Schema;
  function remove(index: number) {
    setRemovals(removals + 1); // The fields keep what was typed, and must not keep it for the next item.
    onChange(items.toSpliced(index, 1));
  }
  return (
    <>
      {value === undefined && (
        <p className="quiet">
          Left alone, this gets the agent's own default.{" "}
          <button type="button" className="link" onClick={() => onChange([])}>
            Make it empty
          </button>
        </p>
      )}
      {items.map((item, index) => (
        <div className="item" key={`${removals}.${index}`}>
          <Field
            schema={schema}
            name={`${name} ${index + 1}`}
            path={[...path, index]}
            required
            value={item}
            onChange={(changed) => onChange(items.with(index, changed))}
          />
          <button type="button" aria-label={`Remove ${name} ${index + 1}`} onClick={() => remove(index)}>
            Remove
          </button>
        </div>
      ))}
      <button
        type="button"
        aria-label={`Add to ${name}`}
        onClick={() => onChange([...items, blank(schema, root, true)])}
      >
        Add
      </button>
    </>
  );
}

function Union(props: Control) {
  const { root } = useContext(FormContext);
  const { members } = props.shape;
  const [chosen, setChosen] = useState(() => String(memberOf(props.value, members, root)).replace("-1", ""));
  const [fitsNone] = useState(!chosen && props.value != null);
  if (fitsNone) return <JsonInput {...props} />;
  const member = chosen ? members[Number(chosen)] : undefined;
  function choose(index: string) {
    setChosen(index);
    props.onChange(index ? blank(members[Number(index)], root, true) : props.empty);
  }
  return (
    <>
      <select aria-label={`Kind of ${props.name}`} value={chosen} onChange={(event) => choose(event.target.value)}>
        <option value="">Choose…</option>
        {members.map((one, index) => (
          <option key={index} value={index}>
            {one.title ?? Object.keys(one.properties!).map(label).join(", ")}
          </option>
        ))}
      </select>
      {member && <Properties key={chosen} {...props} shape={shapeOf(member, root)} />}
    </>
  );
}

function Choice({ shape: { choices }, shared, value, empty, onChange }: Control) {
  const index = choices.findIndex((choice) => same(choice, value));
  const word = (choice: Json) =>
    typeof choice === "string" ? choice : choice === true ? "Yes" : choice === false ? "No" : JSON.stringify(choice);
  return (
    <select
      {...shared}
      value={index}
      onChange={({ target }) => onChange(target.value === "-1" ? empty : choices[Number(target.value)])}
    >
      <option value={-1}>Choose…</option>
      {choices.map((choice, position) => (
        <option key={position} value={position}>
          {word(choice)}
        </option>
      ))}
    </select>
  );
}

function TextInput({ shape, shared, value, empty, onChange }: Control) {
  const text = typeof value === "string" ? value : value == null ? "" : JSON.stringify(value);
  const { format } = shape.schema;
  if (format === "date-time") {
    const time = new Date(text);
    const local = isNaN(+time) ? "" : new Date(+time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
    const isNaive = shape.schema["x-core"]?.tz_constraint === "naive";
    const changed = (typed: string) =>
      onChange(isNaN(+new Date(typed)) ? empty : isNaive ? typed : new Date(typed).toISOString());
    return (
      <input {...shared} type="datetime-local" defaultValue={local} onChange={({ target }) => changed(target.value)} />
    );
  }
  const change = (event: { target: { value: string } }) => onChange(event.target.value || empty);
  if (format)
    return (
      <input
        {...shared}
        type={format === "date" || format === "time" ? format : "text"}
        value={text}
        onChange={change}
      />
    );
  return <textarea {...shared} rows={1} value={text} onChange={change} />;
}

/** What is not a number is sent as the text that it is, and so is refused beside its field instead of being dropped. */
function NumberInput({ shape, shared, value, empty, onChange }: Control) {
  const [text, setText] = useState(value == null ? "" : typeof value === "string" ? value : JSON.stringify(value));
  function change(typed: string) {
    setText(typed);
    const number = typed
      .trim()
      .replace(/^\+(?=[\d.])/, "")
      .replace(/^(-?)\.(?=\d)/, (_, sign) => `${sign}0.`);
    const fits = shape.schema.type === "integer" || isFinite(Number(number));
    onChange(NUMBER.test(number) && fits ? exactNumber(number) : number || empty);
  }
  return <input {...shared} value={text} onChange={({ target }) => change(target.value)} />;
}

function FileInput({ shared, name, value, empty, onChange }: Control) {
  const input = useRef<HTMLInputElement>(null);
  const held = isReference(value) ? value : chosenIn(value);
  function remove() {
    input.current!.value = "";
    onChange(empty);
  }
  return (
    <>
      <input
        {...shared}
        ref={input}
        type="file"
        onChange={({ target }) => onChange(target.files?.[0] ? choose(target.files[0]) : empty)}
      />
      {held && (
        <small>
          {visible(held.name)} ({bytes(held.size)}){" "}
          <button type="button" className="link" aria-label={`Take the file out of ${name}`} onClick={remove}>
            Take it out
          </button>
        </small>
      )}
    </>
  );
}

function JsonInput({ shape, shared, value, empty, onChange }: Control) {
  function change(area: HTMLTextAreaElement) {
    const typed = area.value.trim();
    area.setCustomValidity("");
    try {
      onChange(typed ? parse(typed) : empty);
    } catch (error) {
      if (shape.members.some((member) => member.type === "string") && !/^["[{]/.test(typed)) onChange(typed);
      else area.setCustomValidity(`This must be JSON. ${(error as Error).message}`);
    }
  }
  const text = JSON.stringify(value, null, 2);
  return (
    <textarea
      {...shared}
      className="code"
      rows={4}
      placeholder="JSON"
      defaultValue={text}
      onChange={({ target }) => change(target)}
    />
  );
}

const CONTROLS: Record<Shape["kind"], (props: Control) => ReactNode> = {
  object: Group,
  list: List,
  union: Union,
  choice: Choice,
  text: TextInput,
  number: NumberInput,
  file: FileInput,
  json: JsonInput,
};
