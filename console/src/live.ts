/** A run as it happens. EventSource cannot send a token in a header, so this reads the stream itself. */

import { useEffect, useState } from "react";
import { Problem, request, segment } from "./api";
import { parse } from "./json";
import type { Run, Spoken } from "./types";

const LATEST_TEXT = 20_000;
const PAUSE = { broken: 1000, ended: 3000 };

async function* messages(response: Response): AsyncGenerator<[string, any]> {
  const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const whole = (unread + chunk.value).split("\n\n");
    unread = whole.pop()!;
    for (const message of whole) {
      yield [message.match(/^event: (.*)/m)?.[1] ?? "", parse(message.match(/^data: (.*)/m)?.[1] ?? "null")];
    }
  }
}

export function useLiveRun(id: string) {
  const [run, setRun] = useState<Run>();
  const [said, setSaid] = useState<Record<string, string>>({});
  const [problem, setProblem] = useState<Problem>();
  const [round, setRound] = useState(0);
  const again = () => setRound((count) => count + 1);

  useEffect(() => {
    const stop = new AbortController();
    let timer: ReturnType<typeof setTimeout>;

    /** A run that has ended is looked at again too, since somebody may redrive it or add an event. */
    async function follow(): Promise<number | undefined> {
      try {
        const response = await request(`/api/runs/${segment(id)}/events?data=false`, { signal: stop.signal });
        for await (const [kind, data] of messages(response)) {
          setProblem(kind === "trouble" ? new Problem(data.detail) : undefined);
          if (kind === "run") setRun(data);
          if (kind === "text") {
            const { step, text } = data as Spoken;
            setSaid((old) => ({ ...old, [step]: ((old[step] ?? "") + text).slice(-LATEST_TEXT) }));
          }
          if (kind === "end") return PAUSE.ended;
        }
      } catch (error) {
        if (stop.signal.aborted) return;
        const found = error instanceof Problem ? error : new Problem("the gateway cannot be reached.");
        setProblem(found);
        if (found.status >= 400 && found.status < 500) return;
      }
      return PAUSE.broken;
    }

    follow().then((pause) => {
      if (pause && !stop.signal.aborted) timer = setTimeout(again, pause);
    });
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [id, round]);

  return { run, said, problem, again };
}
