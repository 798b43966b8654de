"""The commands with which people unblock runs: `inbox`, `decide`, `redrive` and `cancel`."""

from __future__ import annotations

from typing import Any

from handfast.cli.files import Attached, File, read_attachments, read_json
from handfast.cli.output import AsJson, local_time, one_line, plural, print_json, print_table, printable, say, show
from handfast.contracts.errors import ApprovalRequired
from handfast.contracts.exceptions import Refusal, UsageError
from handfast.contracts.fields import with_fields
from handfast.coordinator.inbox import Escalation
from handfast.coordinator.mesh import Mesh
from handfast.core.bodies import Ruling
from handfast.settings import Settings


async def inbox(
    id: str | None = None,
    /,
    *,
    to: str | None = None,
    run: str | None = None,
    agent: str | None = None,
    limit: int = 100,
    json: AsJson = False,
) -> None:
    """List the steps that wait for a person, oldest first, or show one in full.

    Args:
        id: Show this escalation: its input, its error, and the result that it takes.
        to: List only this group's.
        run: List only this run's.
        agent: List only this agent's.
        limit: How many to list.
    """
    async with Mesh() as mesh:
        if id is not None:
            escalation = await mesh.escalation(id)
            return print_json(escalation) if json else _show_one(escalation)
        found = await mesh.inbox(limit, to=to, run_id=run, agent=agent)
        total = await mesh.inbox_size(to=to, run_id=run, agent=agent) if len(found) == limit else 0
    if json:
        print_json(found)
    else:
        rows = [
            [one.id, one.to, one.agent, one.code, local_time(one.expires) if one.expires else "never", one.reason]
            for one in found
        ]
        print_table(["id", "to", "agent", "code", "expires", "reason"], rows, empty="The inbox is empty.")
    if total > limit:
        say(f"These are the oldest {limit} of {total}. Narrow them with --to or --agent, or raise --limit.")
    return None


def _show_one(escalation: Escalation) -> None:
    expires = local_time(escalation.expires) if escalation.expires else "never"
    show(one_line(f"{escalation.agent} asks {escalation.to} about run {escalation.run_id}", "bold"))
    show(one_line(f"Since {local_time(escalation.since)}; expires {expires}"))
    show(one_line(f"{escalation.code}: {escalation.reason}", "red"))
    if escalation.note:
        show(one_line(f"Then {escalation.note}"))
    sections = {"Detail": escalation.detail, f"Input ({escalation.input_type})": escalation.input}
    sections |= {f"Gathered ({name})": events for name, events in escalation.gathered.items()}
    sections |= {f"The schema of a result ({name})": schema for name, schema in escalation.outputs.items()}
    for title, value in sections.items():
        if value:
            show("")
            show(one_line(f"{title}:", "bold"))
            print_json(value)
    show("")
    if escalation.is_an_undo:
        show("This step undoes another. The result null says that you have taken the work back by hand.")
    choices = "--approve" if escalation.code == ApprovalRequired.code else "--result FILE, --retry"
    show(one_line(f"Answer with: handfast decide {escalation.id} {choices} or --reject REASON"))


async def decide(
    id: str,
    /,
    *,
    result: File | None = None,
    attach: Attached = None,
    retry: bool = False,
    approve: bool = False,
    reject: str | None = None,
    type: str | None = None,
    reason: str = "",
    by: str | None = None,
) -> None:
    """Answer an escalation.

    Args:
        id: The escalation's id, from `handfast inbox`.
        result: A JSON file with the step's result. - is standard input.
        retry: Run the handler again.
        approve: Let a tool call go ahead, with the arguments shown.
        reject: Fail the step, for this reason.
        type: The result's event type, if the agent can return several.
        reason: Why, for the log.
        by: Who decided, for the log. By default, your user name.
    """
    if [result is not None, retry, approve, reject is not None].count(True) != 1:
        raise UsageError("give exactly one of --result FILE, --retry, --approve and --reject REASON.")
    if attach and result is None:
        raise UsageError("--attach adds a file to a result, so it goes with --result FILE.")
    files = read_attachments(attach, limit := Settings.load().max_event_bytes)
    answer: dict[str, Any] = {"retry": retry, "approve": approve, "reject": reject}
    if result is not None:
        answer = {"result": read_json(result, limit), "event_type": type}
    async with Mesh() as mesh:
        if files:
            schemas = (await mesh.escalation(id)).outputs
            schema = schemas.get(type or next(iter(schemas), ""), {})
            answer["result"] = with_fields(answer["result"], files, schema)
        taken_up = await mesh.decide(id, **answer, reason=reason, by=by)
    print(printable(f"{id} is decided." + ("" if taken_up else " The agent takes that up when a replica is running.")))


async def redrive(
    run: str | None = None,
    /,
    *,
    agent: str | None = None,
    code: str | None = None,
    effects: Ruling | None = None,
    reason: str = "",
    by: str | None = None,
    json: AsJson = False,
) -> None:
    """Reopen failed steps: one run's, or all of an agent's or a code's. Finished steps do not run again.

    Args:
        run: The run's id.
        agent: Only this agent's failures.
        code: Only failures with this code.
        effects: After EFFECT_MISMATCH, whether the effect is the same as the earlier one, or a new one.
        reason: Why, for the log.
        by: Who asked, for the log. By default, your user name.
    """
    async with Mesh() as mesh:
        reopened = await mesh.redrive(run, agent=agent, code=code, effects=effects, reason=reason, by=by)
    if run is not None and not reopened:
        raise Refusal(f"run {run!r:.200} has no such failed step of an agent that is registered. See `handfast show`.")
    if json:
        print_json(reopened)
    else:
        runs = len({step.run_id for step in reopened})
        print(f"Reopened {plural(len(reopened), 'step')} in {plural(runs, 'run')}.")


async def cancel(run: str, /, *, reason: str = "", by: str | None = None) -> None:
    """Stop a run: its running handlers, its waiting steps and its escalations.

    Args:
        run: The run's id.
        reason: Why, for the log.
        by: Who asked, for the log. By default, your user name.
    """
    async with Mesh() as mesh:
        stopped = await mesh.cancel(run, reason=reason, by=by)
    print(f"The run is cancelled, and {plural(stopped, 'open step')} stopped.")


async def budget(run: str, /, *, add: int) -> None:
    """Raise a run's token budget. Then retry or redrive the steps that it stopped.

    Args:
        run: The run's id.
        add: How many more tokens it may use.
    """
    async with Mesh() as mesh:
        await mesh.run(run).add_tokens(add)
        print(f"The run's budget is now {(await mesh.run(run).show(data=False)).token_budget:,} tokens.")
