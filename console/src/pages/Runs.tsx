import { useState } from "react";
import { Heading, Paged, Status, Table } from "../parts/basics";
import { to } from "../place";
import type { RunSummary } from "../types";
import { duration, visible, when } from "../words";

export function Runs() {
  const [failed, setFailed] = useState(false);
  const [wanted, setWanted] = useState("");
  const path = `/api/runs?failed=${failed}`;
  return (
    <>
      <div className="row title">
        <Heading>Runs</Heading>
        <label>
          <input type="checkbox" checked={failed} onChange={(event) => setFailed(event.target.checked)} /> Only those to
          redrive
        </label>
        <form
          className="row last"
          role="search"
          onSubmit={(event) => {
            event.preventDefault();
            location.hash = to("runs", wanted);
          }}
        >
          <input
            aria-label="A run's id"
            placeholder="A run's id"
            required
            value={wanted}
            onChange={(event) => setWanted(event.target.value)}
          />
          <button>Open</button>
        </form>
      </div>
      <Paged<RunSummary> key={path} path={path} empty={failed ? "No run has a failure." : "There are no runs yet."}>
        {(runs) => (
          <Table columns={["Run", "Event", "Status", "Why", "Started", "Took"]}>
            {runs.map((run) => (
              <tr key={run.run_id}>
                <th scope="row">
                  <a className="code" href={to("runs", run.run_id)}>
                    {visible(run.run_id.slice(0, 100)) || "(empty)"}
                  </a>
                </th>
                <td>{run.type}</td>
                <td>
                  <Status of={run.status} />
                </td>
                <td>{[...run.codes, ...run.waiting_on.map((agent) => `on ${agent}`)].join(", ")}</td>
                <td>{when(run.started)}</td>
                <td>{duration(run.duration)}</td>
              </tr>
            ))}
          </Table>
        )}
      </Paged>
    </>
  );
}
