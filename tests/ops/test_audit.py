"""The audit trail, and replaying new code on stored inputs."""

import csv
import hashlib
import io
import json
import time
from typing import Annotated

import pytest
from pydantic import AfterValidator

from handfast import AgentError, Context, Escalate, Event, Fallback, Flow, agent, join
from handfast.contracts.exceptions import InvalidEvent
from handfast.core.encoding import draft
from handfast.core.entries import Output
from handfast.core.facts import LATER, OUT, Address
from handfast.llm import Tool
from handfast.ops.replay import Replay

from support import settled, until
from support.events import Answer, Ask, Left, Middle, Right
from support.openai_server import calls, says, serving


class Down(AgentError, code="DOWN"): ...


def sha(event):
    return hashlib.sha256(event.model_dump_json().encode()).hexdigest()


@agent(owner="a", emits=[Middle], errors={Down: [Fallback("spare"), Escalate("people")]})
async def left(ask: Ask, ctx: Context) -> Left:
    if ask.text == "down":
        raise Down
    ctx.emit(Middle(text="m"))
    return Left(text=ask.text)


@agent(owner="a", subscribe=False, errors=[Down])
async def spare(ask: Ask) -> Left:
    raise Down


@join(owner="b", deadline=60)
def both(ask: Ask, left: Left) -> Answer:
    return Answer(text=left.text)


async def test_a_runs_audit_has_each_step_with_its_hashes_and_who_decided(stack, mesh):
    await stack.serve(left, spare, both)
    run = await mesh.publish(Ask(text="down"))
    [case] = await until(mesh.inbox)
    assert "waiting" not in [row.status async for row in mesh.audit(0, time.time() + 60)]
    await mesh.decide(case.id, result=Left(text="by hand"), by="person")
    await settled(run)
    root, fallback, own, joined = await run.audit(verify=True)
    assert (root.kind, root.output_sha256, root.published_by) == ("event", sha(Ask(text="down")), "publisher")
    assert (fallback.kind, fallback.agent, fallback.status, fallback.code) == ("fallback", "spare", "failed", "DOWN")
    assert (own.input_sha256, own.output_sha256) == (root.output_sha256, sha(Left(text="by hand")))
    assert (own.decided_by, own.decision, own.contract_version, own.contract) == (
        "person",
        "result",
        1,
        left.contract.digest,
    )
    assert (joined.gathered_sha256, joined.output) == ([own.output_sha256], "test.answer v1")
    assert all(row.verified for row in (root, fallback, own, joined))


async def test_an_answer_that_the_model_refused_is_no_decision(stack, mesh):
    class Checked(Event, name="checked"):
        text: Annotated[str, AfterValidator(lambda text: str(int(text)))]

    @agent(owner="a", errors={Down: Escalate("people")})
    async def checker(ask: Ask) -> Checked:
        raise Down

    await stack.serve(checker)
    run = await mesh.publish(Ask())
    [case] = await until(mesh.inbox)
    with pytest.raises(InvalidEvent):
        await mesh.decide(case.id, result={"text": "no number"}, by="first")
    await mesh.decide(case.id, reject="no", by="second")
    await settled(run)
    assert [(row.decided_by, row.decision) for row in await run.audit()][-1] == ("second", "reject")


async def test_an_approval_names_its_tool_and_its_hash_leads_to_the_arguments(stack, mesh, provider):
    def refund(cents: int) -> str:
        """Pays money back."""
        return "done"

    @agent(owner="a")
    async def helpdesk(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask("Help.", tools=[Tool(refund, approval=Escalate("people"))]))

    answers = iter([calls("refund", {"cents": 3000}), says("paid")])
    provider.answer = lambda _: next(answers)
    await stack.serve(helpdesk)
    run = await mesh.publish_json("test.ask", b'{"text":  "as it came"}', run_id="r")
    await mesh.decide((await until(mesh.inbox))[0].id, approve=True, by="person")
    await settled(run)
    root, approval, _ = await run.audit(verify=True)
    assert (approval.input, approval.decided_by, approval.verified) == ("tool refund", "person", True)
    assert hashlib.sha256(asked := await run.stored(approval.input_sha256)).hexdigest() == approval.input_sha256
    assert json.loads(asked)["asked"]["detail"]["arguments"] == {"cents": 3000}
    assert (await stack.cli("audit", "r", "--data", root.output_sha256[:12])).out == '{"text":  "as it came"}'


async def test_a_time_range_has_only_its_own_rows(stack, mesh):
    await stack.serve(left, spare)
    runs = []
    for text in "abc":
        await settled(run := await mesh.publish(Ask(text=text)))
        runs.append(await run.audit())
    since, before = runs[0][1].time.timestamp(), runs[2][0].time.timestamp()
    assert [row async for row in mesh.audit(since - 1e-6, before - 1e-6)] == [runs[0][1], *runs[1]]
    assert runs[0][1].emitted_sha256 == [sha(Middle(text="m"))]
    assert [row async for row in mesh.audit(time.time() + 60, time.time() + 120)] == []


async def test_the_command_verifies_and_writes_no_formula(stack, mesh):
    hostile = '=cmd|" /C calc"!A0;+1\n@x'
    await stack.serve(left, spare)
    run = await mesh.publish(Ask(text="down"), run_id=hostile)
    [case] = await until(mesh.inbox)
    await mesh.decide(case.id, reject="no", by=" -2+3")
    await settled(run)
    done = await stack.cli("audit", "--since", "1h", "--format", "csv", "--verify")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert (done.status, rows[-1]["decided_by"], rows[-1]["code"]) == (0, "' -2+3", "REJECTED")
    assert {row["run_id"] for row in rows} == {"'=cmd|\" /C calc\"!A0;'+1\\n@x"}
    root = (await run.tree()).root
    forged = draft(Address(root.address.run, OUT, LATER, "f", "test.right"), Output(), b"{}", root.child_attributes())
    forged.data = b'{"text": "changed"}'
    await mesh.bus.log.append(forged)
    done = await stack.cli("audit", hostile, "--format", "jsonl", "--verify")
    verdicts = [json.loads(line)["verified"] for line in done.out.splitlines()]
    assert (done.status, verdicts, "in 1 of 4 rows" in done.err) == (1, [True, True, True, False], True)


async def replayed(stack, new):
    async def stored():
        """The services write the index of runs whenever they like, so it is left out."""
        table, streams = stack.mesh.bus.table, stack.mesh.bus.lasting_streams
        rows = [row async for row in table.stream.walk(">") if not row.subject.startswith(table.subject("index."))]
        return rows, [await stream.bounds() for stream in streams if stream is not table.stream]

    await stack.mesh.registry.refresh()
    before = await stored()
    results = [one async for one in Replay(stack.mesh.bus, stack.mesh.registry, new).latest(10)]
    assert await stored() == before
    return results


async def test_replay_shows_what_differs(stack, mesh):
    @agent(owner="a", name="left", emits=[Middle])
    async def new(ask: Ask, ctx: Context) -> Left:
        ctx.emit(Middle(text="m"))
        return Left(text=ask.text.upper())

    await stack.serve(left, spare, both)
    for text in ("1", "a"):
        await settled(await mesh.publish(Ask(text=text)))
    run = await mesh.publish(Ask(text="down"))
    await mesh.decide((await until(mesh.inbox))[0].id, result=Left(), by="person")
    await settled(run)
    await stack.caught_up("left", "both")
    for same in (left, both):
        assert [one.verdict for one in await replayed(stack, same)] == ["same"] * 3
    mended, changed, same = await replayed(stack, new)
    assert [tuple(dict(one).values()) for one in changed.differences] == [("output.data.text", "a", "A", "changed")]
    assert (same.verdict, mended.answered_by, mended.differences[0].before) == ("same", "person", "DOWN")


@pytest.mark.soak
async def test_the_replay_command_tells_failures_apart_and_prints_only_its_report(stack, mesh):
    @agent(owner="a")
    async def worker(ask: Ask) -> Answer:
        raise KeyError("old")

    async def replay(raised, *options):
        (path := stack.folder / "new.py").write_text(
            "from handfast import agent\nfrom support.events import Answer, Ask\nprint('importing')\n"
            f"@agent(owner='a')\ndef worker(ask: Ask) -> Answer:\n    print('working')\n    raise {raised}\n"
        )
        return await stack.cli("replay", "worker", path, *options)

    await stack.serve(worker)
    await settled(await mesh.publish(Ask(), run_id="r"))
    assert [one["verdict"] for one in json.loads((await replay("KeyError('old')", "--json")).out)] == ["same"]
    assert (await replay("ValueError('a typo')")).out.splitlines() == [
        "run r",
        "  it now fails: ValueError: a typo (at new.py:7)",
        '  exception: "KeyError" → "ValueError"',
    ]


async def test_replay_answers_from_the_record_or_refuses(stack, mesh, provider):
    effects = []

    def worker(**changes):
        @agent(owner="a", name="worker")
        async def worker(ask: Ask, ctx: Context) -> Answer:
            try:
                paid = await ctx.once(changes.get("key", "pay"), lambda: effects.append(1) or "paid")
                called = await ctx.call("helper", Left(text=changes.get("text", "x")), returns=Right)
                said = await ctx.llm.ask(changes.get("prompt", "hello"))
                if "url" in changes:
                    await ctx.http.post(changes["url"])
            except AgentError:
                return Answer(text="swallowed")
            return Answer(text=f"{paid} {called.text} {said} {len(await ctx.all(Answer))}")

        return worker

    @agent(owner="b", subscribe=False)
    async def helper(left: Left) -> Right:
        effects.append(2)
        return Right(text="helped")

    provider.answer = lambda _: says("said")
    await stack.serve(worker(), helper)
    assert (await (await mesh.publish(Ask())).result(Answer)).text == "paid helped said 0"
    async with serving() as outside:
        assert [one.verdict for one in await replayed(stack, worker())] == ["same"]
        refusals = {"key": "ctx.once('new')", "text": "a call of helper", "prompt": "a model", "url": "ctx.http"}
        for change, words in refusals.items():
            [one] = await replayed(stack, worker(**{change: outside.url if change == "url" else "new"}))
            assert (one.verdict, words in one.refused) == ("refused", True)
        assert (effects, len(provider.requests), outside.requests) == ([1, 2], 1, [])


async def test_a_sets_order_is_no_difference(stack, mesh):
    class Tags(Event, name="tags"):
        tags: set[int]

    def worker(*tags):
        @agent(owner="a", name="worker")
        async def worker(ask: Ask, ctx: Context) -> Tags:
            await ctx.call("helper", Tags(tags=tags))
            return Tags(tags=tags)

        return worker

    @agent(owner="b", subscribe=False)
    async def helper(tags: Tags) -> None: ...

    assert Tags(tags=[0, 64]).model_dump_json() != Tags(tags=[64, 0]).model_dump_json()
    await stack.serve(worker(0, 64), helper)
    await settled(await mesh.publish(Ask()))
    assert [one.verdict for one in await replayed(stack, worker(64, 0))] == ["same"]


async def test_the_replay_command_takes_a_flow(stack, mesh):
    @agent(owner="b", subscribe=False)
    async def helper(left: Left) -> Right:
        return Right(text=left.text * 2)

    text = """
version: 1
id: route
owner: a
input: test.left
output: test.right
nodes:
  - {id: help, type: agent, params: {agent: helper, input: {text: "{{input.text}}"}}}
  - {id: end, type: output, params: {value: {text: "{{help.output.text}}!"}}}
edges: [{from: help, to: end}]
"""
    (path := stack.folder / "route.yaml").write_text(text)
    await stack.serve(helper, Flow.load(path))
    await settled(await mesh.publish(Left(text="a"), run_id="r"))
    assert (await stack.cli("replay", "route", path)).status == 0
    path.write_text(text.replace("!", "?"))
    done = await stack.cli("replay", "route", path, "--run", "r")
    assert (done.status, done.out) == (1, 'run r\n  output.data.text: "aa!" → "aa?"\n')
