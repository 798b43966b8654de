/** An event's data, always as text: for people as labelled values, and for programmers as JSON. */

import { useState } from "react";
import { hasParts } from "../json";
import type { Json } from "../types";
import { label } from "../words";

const MOST_ENTRIES = 100;
const LONGEST_TEXT = 4000;
const DEEPEST = 4;
/** Controls, and the marks that reorder or hide text. What an approver reads must be what is there. */
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069]/g;

export function visible(text: string): string {
  const escape = (mark: string) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\r\n", "\n").replace(UNSEEN, escape);
}

export function Text({ children }: { children: string }) {
  const [whole, setWhole] = useState(false);
  const cut = !whole && children.length > LONGEST_TEXT;
  return (
    <>
      <span className="text">{visible(cut ? children.slice(0, LONGEST_TEXT) : children)}</span>
      {cut && <More count={children.length - LONGEST_TEXT} of="characters" onClick={() => setWhole(true)} />}
    </>
  );
}

function More({ count, of, onClick }: { count: number; of: string; onClick: () => void }) {
  return (
    <button type="button" className="link" onClick={onClick}>
      Show {count.toLocaleString()} more {of}
    </button>
  );
}

export function AsJson({ value }: { value: Json }) {
  return (
    <pre>
      <Text>{JSON.stringify(value, null, 2)}</Text>
    </pre>
  );
}

export function Values({ value, depth = 0 }: { value: Json; depth?: number }) {
  const [shown, setShown] = useState(MOST_ENTRIES);
  if (!hasParts(value)) {
    if (value === null || value === "") return <span className="quiet">{value === null ? "none" : "empty"}</span>;
    return <Text>{value === true ? "Yes" : value === false ? "No" : String(value)}</Text>;
  }
  const entries = Object.entries(value);
  if (!entries.length) return <span className="quiet">none</span>;
  if (depth > DEEPEST) return <AsJson value={value} />;
  const some = entries.slice(0, shown);
  return (
    <>
      {Array.isArray(value) ? (
        <ul className="values">
          {some.map(([key, item]) => (
            <li key={key}>
              <Values value={item} depth={depth + 1} />
            </li>
          ))}
        </ul>
      ) : (
        <dl className="values">
          {some.map(([key, item]) => (
            <div key={key}>
              <dt>{visible(label(key))}</dt>
              <dd>
                <Values value={item} depth={depth + 1} />
              </dd>
            </div>
          ))}
        </dl>
      )}
      {entries.length > shown && (
        <More count={entries.length - shown} of="entries" onClick={() => setShown(Infinity)} />
      )}
    </>
  );
}
