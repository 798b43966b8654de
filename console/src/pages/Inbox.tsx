import { Heading, Paged } from "../parts/basics";
import { to } from "../place";
import type { Escalation } from "../types";
import { visible, when } from "../words";

export function Inbox() {
  return (
    <div className="narrow">
      <Heading>Inbox</Heading>
      <Paged<Escalation> path="/api/inbox" empty="Nothing is waiting for an answer.">
        {(cases) => (
          <ul className="cases">
            {cases.map((one) => (
              <li key={one.id}>
                <a className="card" href={to("inbox", one.id)}>
                  <small className="quiet">
                    {one.agent} asks {one.to} · run {visible(one.run_id.slice(0, 60))}
                  </small>
                  <strong>{visible(one.question.slice(0, 300))}</strong>
                  <small className="quiet">
                    Since {when(one.since)}
                    {one.expires && ` · answer by ${when(one.expires)}`}
                  </small>
                </a>
              </li>
            ))}
          </ul>
        )}
      </Paged>
    </div>
  );
}
