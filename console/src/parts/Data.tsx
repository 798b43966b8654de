/** An event's data, always as text: for people as labelled values, and for programmers as JSON. */

import { Fragment, useState } from "react";
import { isReference, type Reference } from "../files";
import { hasParts } from "../json";
import type { Json } from "../types";
import { label, visible } from "../words";
import { Attachment } from "./Attachment";

const MOST_ENTRIES = 100;
const LONGEST_TEXT = 4000;
const DEEPEST = 4;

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

/** Each attachment is a link in the place of its reference. */
export function AsJson({ value }: { value: Json }) {
  const [shown, setShown] = useState(MOST_ENTRIES);
  const found: Reference[] = [];
  const mark = `attachment ${Math.random()}`;
  const text = JSON.stringify(value, (_, part) => (isReference(part) && found.push(part) ? mark : part), 2) ?? "";
  return (
    <pre>
      {text.split(`"${mark}"`, found.length > shown ? shown : undefined).map((piece, index) => (
        <Fragment key={index}>
          <Text>{piece}</Text>
          {found[index] && <Attachment of={found[index]} />}
        </Fragment>
      ))}
      {found.length > shown && (
        <More count={found.length - shown} of="attachments, and the rest" onClick={() => setShown(Infinity)} />
      )}
    </pre>
  );
}

export function Values({ value, depth = 0 }: { value: Json; depth?: number }) {
  const [shown, setShown] = useState(MOST_ENTRIES);
  if (isReference(value)) return <Attachment of={value} />;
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
