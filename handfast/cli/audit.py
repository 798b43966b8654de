"""The commands that look back: `audit` and `replay`."""

from __future__ import annotations

import csv
import re
import sys
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Literal

from rich.text import Text

from handfast.cli.output import AsJson, local_time, one_line, plural, print_json, print_table, printable, say, show
from handfast.cli.targets import compiled, load, prints_aside
from handfast.contracts.declarations import spoken
from handfast.contracts.exceptions import Refusal, UsageError, suggestion
from handfast.coordinator.mesh import Mesh
from handfast.coordinator.times import time_from
from handfast.coordinator.views.audit import AuditRow
from handfast.coordinator.views.models import to_json
from handfast.ops.replay import Replay, Replayed
from handfast.resources.shared import SharedResources

# A spreadsheet may skip spaces first, and some take the full-width signs too.
_FORMULA = re.compile("\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]")
_AFTER_A_SEMICOLON = re.compile(f'(?<=;)(?="*{_FORMULA.pattern})')
_MOST_DIFFERENCES_SHOWN = 20


async def audit(
    run: str | None = None,
    /,
    *,
    since: str | None = None,
    until: str | None = None,
    format: Literal["table", "jsonl", "csv"] = "table",
    verify: bool = False,
    data: str | None = None,
    json: AsJson = False,
) -> None:
    """List what each step received and produced, by SHA-256, and who decided: for one run, or over a time.

    Args:
        run: The run's id.
        since: From this time on. It is local unless it has a zone, or is an age such as 24h.
        until: Up to this time. By default, now.
        format: A table shortens the hashes. The others have every column in full.
        verify: Work the hashes out again from the stored data, and exit with 1 if one differs.
        data: Print instead the very bytes that this SHA-256 of the run's was taken of.
    """
    if data is not None:
        if run is None or since or until or verify or json:
            raise UsageError("--data goes with a run's id, and no other option.")
        await _print_stored(run, data)
        return
    if (run is None) == (since is None) or (until and not since):
        raise UsageError("give a run's id, or a time range with --since and, if you like, --until.")
    start, end = time_from(since or "0s", "--since"), time_from(until, "--until") if until else float("inf")
    if start >= end:
        raise UsageError("--since must be earlier than --until.")
    kept: list[AuditRow] = []
    count = wrong = 0
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL)
    async with Mesh() as mesh:
        rows = mesh.audit(start, end, verify=verify) if run is None else _each(await mesh.run(run).audit(verify=verify))
        if format == "csv" and not json:
            writer.writerow(AuditRow.model_fields)
        async for row in rows:
            count, wrong = count + 1, wrong + (row.verified is False)
            if json or format == "table":
                kept.append(row)
            elif format == "csv":
                writer.writerow(map(_cell, vars(row).values()))
            else:
                print(to_json(row))
    if json:
        print_json(kept)
    elif format == "table":
        _print_audit(kept, with_run=run is None)
    if wrong:
        raise Refusal(f"in {wrong} of {plural(count, 'row')}, the stored data does not have its recorded hash.")
    if verify:
        say(f"The stored data of {plural(count, 'row')} has its recorded hashes.")


async def _print_stored(run: str, sha256: str) -> None:
    async with Mesh() as mesh:
        data = await mesh.run(run).stored(sha256)
    if sys.stdout.isatty():
        print(printable(data.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(data)


async def _each(rows: list[AuditRow]) -> AsyncGenerator[AuditRow]:
    for row in rows:
        yield row


def _cell(value: object) -> str:
    """Text that no spreadsheet takes for a formula, not even one that splits its cells at semicolons."""
    value = value.isoformat() if isinstance(value, datetime) else value
    text = " ".join(value) if isinstance(value, list) else "" if value is None else str(value)
    text = _AFTER_A_SEMICOLON.sub("'", printable(text).replace("\n", "\\n"))
    return f"'{text}" if _FORMULA.match(text) else text


def _print_audit(rows: list[AuditRow], *, with_run: bool) -> None:
    columns = ["time", *["run"] * with_run, "step", "agent", "input", "output", "took", "status", "code", "by"]
    has_models = any(row.models for row in rows)
    cells = [
        [
            local_time(row.time),
            *[row.run_id] * with_run,
            row.step[:8] + row.step[24:].removesuffix("-i"),
            " ".join(filter(None, [row.agent, row.node, f"v{row.contract_version}" if row.contract_version else None]))
            or "-",
            (row.input_sha256 or "-")[:12] + (f" +{len(row.gathered_sha256)}" if row.gathered_sha256 else ""),
            (row.output_sha256 or "-")[:12] + (f" +{len(row.emitted_sha256)}" if row.emitted_sha256 else ""),
            "-" if row.duration is None else spoken(row.duration),
            Text(f"{row.status}, HASH DIFFERS", "red") if row.verified is False else row.status,
            row.code or "-",
            row.decided_by or row.published_by or "-",
            *[", ".join(row.models) or "-"] * has_models,
        ]
        for row in rows
    ]
    print_table(columns + ["model"] * has_models, cells, empty="Nothing happened in that time.")


async def replay(
    agent: str,
    target: str,
    /,
    *,
    run: str | None = None,
    limit: int = 50,
    open_resources: bool = False,
    json: AsJson = False,
) -> None:
    """Run new code on an agent's stored inputs, and show how its outputs differ. Nothing is written to the mesh.

    Args:
        agent: The name of a registered agent, join or flow.
        target: The file or module with its new code.
        run: Only this run's steps.
        limit: How many of its latest steps.
        open_resources: Really open the agent's resources. The new code can then write through them.
    """
    with prints_aside():
        results = await _replayed(agent, target, run, limit, open_resources=open_resources)
    if not results:
        raise Refusal(f"{agent} has no ended step {'in that run ' * (run is not None)}to replay.")
    counts = {verdict: sum(one.verdict == verdict for one in results) for verdict in ("same", "differs", "refused")}
    summary = "{same} the same, {differs} different, {refused} refused.".format(**counts)
    if json:
        print_json(results)
    else:
        for one in results:
            _print_replayed(one)
    if counts["same"] < len(results):
        raise Refusal(f"of {plural(len(results), 'step')}: {summary}")
    say(f"Of {plural(len(results), 'step')}: {summary}")


async def _replayed(agent: str, target: str, run: str | None, limit: int, *, open_resources: bool) -> list[Replayed]:
    declared = load([target])
    async with Mesh() as mesh, AsyncExitStack() as cleanup:
        cleanup.push_async_callback((resources := SharedResources()).close)
        catalog = await mesh.registry.refresh()
        agents = {
            name: one for one in compiled({target: declared}, catalog.snapshot())[target] for name in one.contract.names
        }
        if not (agent in agents and catalog.continued_by(agents[agent].contract)):
            catalog.agent(agent)
        if agent not in agents:
            hint = suggestion(agent, agents) or f" It has: {', '.join(agents)}."
            raise UsageError(f"{target} has no agent {agent!r}.{hint}")
        replaying = Replay(mesh.bus, mesh.registry, agents[agent], resources if open_resources else None)
        if run is None:
            return [one async for one in replaying.latest(limit)]
        tree = await mesh.run(run).tree()
        return [await replaying.step(tree, step) for step in replaying.steps_in(tree)]


def _print_replayed(one: Replayed) -> None:
    if one.refused:
        show(one_line(f"run {one.run_id}: refused, since the record does not hold {one.refused}", "yellow"))
    elif one.differences:
        show(one_line(f"run {one.run_id}" + (f" (answered by {one.answered_by})" if one.answered_by else ""), "bold"))
    if one.differences and one.reason:
        show(one_line(f"  it now fails: {one.reason}", "red"))
    for found in one.differences[:_MOST_DIFFERENCES_SHOWN]:
        before, after = (f"{to_json(value, ensure_ascii=False):.200}" for value in (found.before, found.after))
        shown = {"added": f"(absent) → {after}", "removed": f"{before} → (absent)"}.get(found.change)
        show(one_line(f"  {found.path}: {shown or f'{before} → {after}'}"))
    if (hidden := len(one.differences) - _MOST_DIFFERENCES_SHOWN) > 0:
        show(one_line(f"  and {hidden} more, which --json has"))
