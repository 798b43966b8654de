/** An attachment as a link with its name and size. Its bytes are fetched only when the link is followed. */

import { createContext, useContext } from "react";
import { request, useAction } from "../api";
import type { Reference } from "../files";
import { bytes, visible } from "../words";

/** The path of the run or the escalation whose attachments the page shows. */
export const AttachmentsOf = createContext<string | undefined>(undefined);

const TIME_TO_START_SAVING = 60_000;

export function Attachment({ of }: { of: Reference }) {
  const home = useContext(AttachmentsOf);
  const { act, busy, problem } = useAction();
  const words = `${visible(of.name.slice(0, 255))} (${bytes(of.size)})`;
  if (!home) return <span className="text">{words}</span>;
  const path = `${home}/attachments/${of.sha256}`;

  // A plain link would send no token.
  async function save() {
    const response = await request(path);
    const link = document.createElement("a");
    // With its own type, a sender's HTML could be opened as a page of this origin.
    link.href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
    link.download = visible(of.name).split(/[/\\]/).pop() || "attachment";
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), TIME_TO_START_SAVING);
  }

  return (
    <>
      <a
        href={location.hash}
        className="text"
        title={`Download this ${visible(of.content_type)}, whose SHA-256 is ${of.sha256}`}
        aria-busy={busy}
        onClick={(event) => {
          event.preventDefault();
          act(save);
        }}
      >
        {words}
      </a>
      {problem && (
        <span className="error" role="alert">
          {" "}
          {problem.message}
        </span>
      )}
    </>
  );
}
