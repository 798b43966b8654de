import { type ReactNode, useEffect, useRef, useState } from "react";
import { type Problem, usePage } from "../api";

export function Heading({ children }: { children: string }) {
  return (
    <>
      <title>{`${children.slice(0, 80)} · handfast`}</title>
      <h1>{children}</h1>
    </>
  );
}

export function Status({ of, children }: { of: string; children?: ReactNode }) {
  return <span className={`status ${of}`}>{children ?? of}</span>;
}

export function Trouble({ problem }: { problem?: Problem }) {
  return (
    problem && (
      <p className="notice failed" role="alert">
        {problem.message}
      </p>
    )
  );
}

export function Loading({ problem }: { problem?: Problem }) {
  return problem ? <Trouble problem={problem} /> : <p className="quiet">Loading…</p>;
}

export function Table({ columns, children }: { columns: string[]; children: ReactNode }) {
  return (
    <div className="scrolls">
      <table>
        <thead>
          <tr>
            {columns.map((column) => (
              <th key={column}>{column}</th>
            ))}
          </tr>
        </thead>
        <tbody>{children}</tbody>
      </table>
    </div>
  );
}

/** A list from the gateway, a page at a time, kept up to date. */
export function Paged<T>(props: { path: string; empty: string; children: (items: T[]) => ReactNode }) {
  const [paths, setPaths] = useState([props.path]);
  const { data, error } = usePage<T>(paths.at(-1)!, 2);
  if (!data && paths.length === 1) return <Loading problem={error} />;
  return (
    <>
      <Trouble problem={error} />
      {data && (data.items.length ? props.children(data.items) : <p className="empty">{props.empty}</p>)}
      <div className="row">
        {paths.length > 1 && <button onClick={() => setPaths(paths.slice(0, -1))}>Previous page</button>}
        {data?.next && <button onClick={() => setPaths([...paths, data.next!])}>Next page</button>}
      </div>
    </>
  );
}

/** Asks before an action, and for the reason to record with it. */
export function Confirm(props: {
  question: string;
  verb: string;
  problem?: Problem;
  onConfirm: (reason: string) => void;
  onClose: () => void;
}) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [reason, setReason] = useState("");
  useEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} onClose={props.onClose} aria-label={props.verb}>
      <form
        onSubmit={(event) => {
          event.preventDefault();
          props.onConfirm(reason);
        }}
      >
        <p>{props.question}</p>
        <label className="field">
          Reason, for the record
          <input value={reason} onChange={(event) => setReason(event.target.value)} />
        </label>
        <Trouble problem={props.problem} />
        <div className="row">
          <button className="primary">{props.verb}</button>
          <button type="button" onClick={() => dialog.current?.close()}>
            Go back
          </button>
        </div>
      </form>
    </dialog>
  );
}
