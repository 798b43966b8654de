"""Joins that wait for the events that a publisher adds to a run, on a real server."""

import asyncio
import functools
from collections import Counter

import pytest
from pydantic import field_validator

from handfast import AgentError, Context, Escalate, Event, RunFailed, agent, join
from handfast.contracts.exceptions import ContractRefused, DeclarationError, Refusal
from handfast.coordinator.live_gate import LiveGate
from handfast.engine import joins, matcher

from support import settled, step_when, until
from support.events import Answer, Ask, Left, Middle, Right


class Broken(AgentError, code="BROKEN"): ...


class Docs(Event, name="test.documents"):
    text: str = ""


@agent(owner="a", emits=[Ask])
async def split(middle: Middle, ctx: Context) -> None:
    for text in middle.text.split():
        ctx.emit(Ask(text=text))


@agent(owner="b", errors=[Broken])
async def check(docs: Docs) -> Right:
    if docs.text == "blurred":
        raise Broken
    return Right(text=f"checked {docs.text}")


def joining(annotation=Docs, **options):
    def complete(ask: Ask, late: annotation) -> Answer:
        texts = [item.text for item in late] if isinstance(late, list) else late and late.text
        return Answer(text=f"{ask.text} {texts}".strip())

    return join(**{"owner": "c", "deadline": 3600, "external": [Docs]} | options)(complete)


@pytest.fixture(autouse=True, params=[0, 600], ids=["released", "reserved"])
def reservation(request, monkeypatch):
    """No timer comes back in time to make up for a wake that was lost."""
    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", request.param)
    monkeypatch.setattr(joins, "_LONGEST_SLEEP", 600)
    monkeypatch.setattr(joins, "_YOUNG", 0)
    return request.param


once = pytest.mark.parametrize("reservation", [0], indirect=True, ids=["released"])


async def text_of(run):
    return (await run.result(Answer, timeout=20)).text


async def failure_of(run):
    with pytest.raises(RunFailed) as caught:
        await run.result(Answer, timeout=20)
    return caught.value


async def answers(stack, count):
    async def stored():
        return len(facts := await stack.facts(label="test.answer")) >= count and facts

    return sorted(Answer.model_validate_json(fact.data).text for fact in await until(stored, 20))


async def test_a_join_waits_for_the_event_and_says_so(handfast_mesh):
    @agent(owner="d")
    async def elsewhere(ask: Ask) -> None: ...

    async with handfast_mesh(joining()) as mesh:
        await mesh.absent(elsewhere)
        run = await mesh.publish(Ask(text="claim"))
        await mesh.skip(3500)
        view = await run.show()
        assert view.waiting_on == ["complete", "elsewhere"]
        assert (view.steps[-1].wait, view.steps[-1].waits_for) == ("inputs", ["test.documents"])
        turn = await run.publish(Docs(text="scan"), key="scan")
        await mesh.settle()
        assert (await run.show()).waiting_on == ["elsewhere"]
        assert await text_of(run) == await text_of(turn) == "claim scan"


@pytest.mark.parametrize(
    ("annotation", "options", "sent", "at_once", "expected"),
    [
        (Docs, {}, "", False, "DEADLINE_EXCEEDED"),
        (Docs | None, {}, "", False, "None"),
        (Docs | None, {}, "ab", True, "a"),
        (list[Docs], {}, "ab", False, "['a', 'b']"),
        (list[Docs], {"quorum": 2}, "abc", True, "['a', 'b']"),
        (list[Docs], {"quorum": 2}, "a", False, "DEADLINE_EXCEEDED"),
    ],
)
async def test_each_kind_of_input(handfast_mesh, annotation, options, sent, at_once, expected):
    async with handfast_mesh(joining(annotation, **options)) as mesh:
        run = await mesh.publish(Ask())
        for text in sent:
            await run.publish(Docs(text=text), key=text)
        await mesh.settle()
        assert ((await run.show()).status == "completed") == at_once
        await mesh.skip(3601)
        if expected == "DEADLINE_EXCEEDED":
            assert "waited for a publisher to add test.documents" in (await failure_of(run)).reason
        else:
            assert await text_of(run) == expected


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize(("annotation", "expected"), [(Docs, "x"), (Right, "checked x")])
async def test_every_trigger_of_a_run_gets_the_event(stack, mesh, is_early, annotation, expected):
    await stack.register(split)
    for _ in range(2):
        await stack.serve(check, joining(annotation))
    run = await mesh.publish(Middle(text="a b c"))
    if is_early:
        await run.publish(Docs(text="x"), key="x")
        await run.result(Right, timeout=20)
    await stack.serve(split)
    await step_when(run, "split", "completed")
    turn = await run.publish(Docs(text="x"), key="x")
    assert await answers(stack, 3) == [f"{name} {expected}" for name in "abc"]
    assert (await text_of(turn)).endswith(expected)
    assert (await settled(run)).status == "completed"


async def test_the_event_reaches_the_first_trigger_and_a_later_one_and_each_round_gets_its_own(stack, mesh):
    await stack.serve(joining())
    run = await mesh.publish(Ask(text="a"))
    await run.publish(Ask(text="b"), key="b")
    await run.publish(Docs(text="x"), key="x")
    assert await answers(stack, 2) == ["a x", "b x"]
    turn = await run.publish(Ask(text="c"), key="c")
    await run.publish(Docs(text="y"), key="y")
    assert await text_of(turn) == "c y"


@pytest.mark.parametrize("reservation", [600], indirect=True)
async def test_an_event_that_is_there_in_time_costs_no_fact_but_the_outcome(stack, mesh, monkeypatch):
    monkeypatch.setattr(joins, "_LONGEST_UNRECORDED_CHOICE", 600)
    await stack.serve(joining())
    run = await mesh.publish(Ask())
    await text_of(await run.publish(Docs(), key="x"))
    assert [fact.address.label for fact in await stack.facts(agent="complete")] == ["test.answer"]


@pytest.mark.parametrize(("text", "expected"), [("fine", "fine agent"), ("fail", "fail publisher")])
async def test_a_publisher_makes_up_for_an_agent_that_fails(stack, mesh, text, expected):
    @agent(owner="b", errors=[Broken])
    async def fetch(ask: Ask) -> Docs:
        if ask.text == "fail":
            raise Broken
        return Docs(text="agent")

    await stack.serve(fetch, joining())
    run = await mesh.publish(Ask(text=text))
    await step_when(run, "fetch", "failed" if text == "fail" else "completed")
    await run.publish(Docs(text="publisher"), key="x")
    assert await text_of(run) == expected
    assert (await settled(run)).status == "completed"


async def test_a_second_event_makes_up_for_one_that_its_agent_refused(stack, mesh):
    await stack.serve(split, check, joining(Right))
    run = await mesh.publish(Middle(text="a"))
    await run.publish(Docs(text="blurred"), key="1")
    await step_when(run, "check", "failed")
    assert (await step_when(run, "complete", "waiting")).waits_for == ["test.documents"]
    assert await text_of(await run.publish(Docs(text="sharp"), key="2")) == "a checked sharp"
    assert (await settled(run)).status == "completed"


def picky(**options):
    """Return a join whose model has a rule that only Python can apply."""

    class Legible(Event, name="test.documents"):
        text: str = ""

        @field_validator("text")
        @classmethod
        def is_legible(cls, text):
            if text in illegible:
                raise ValueError("it cannot be read")
            return text

    illegible = {"blurred", "torn"}
    made = joining(Legible, **options)
    made.illegible = illegible
    return made


async def add(run, text):
    return await run.publish_json("test.documents", f'{{"text": "{text}"}}'.encode(), key=text)


async def gathers_afresh(run, number):
    return sum(bool(getattr(fact.entry, "refused", "")) for fact in (await run.tree()).facts) == number


@pytest.mark.parametrize("first", [Ask(), Middle(text="a")], ids=["first event", "later trigger"])
async def test_a_redrive_passes_over_the_late_events_that_the_join_has_refused(stack, mesh, first):
    await stack.serve(split, picky())
    run = await mesh.publish(first)
    for number, text in enumerate(("blurred", "torn"), 1):
        await add(run, text)
        failure = await failure_of(run)
        assert (failure.code, "redrive" in failure.reason) == ("INVALID_INPUT", True)
        await mesh.redrive(run.id)
        await until(functools.partial(gathers_afresh, run, number))
    await add(run, "sharp")
    assert (await text_of(run)).endswith("sharp")


async def test_a_redrive_takes_a_refused_late_event_that_has_become_valid(stack, mesh):
    await stack.serve(made := picky())
    run = await mesh.publish(Ask())
    await add(run, "blurred")
    await add(run, "sharp")
    assert (await failure_of(run)).code == "INVALID_INPUT"
    made.illegible.clear()
    await mesh.redrive(run.id)
    assert await text_of(run) == "blurred"


async def test_a_persons_retry_passes_over_every_late_event_that_is_not_valid(stack, mesh):
    await stack.serve(picky(errors={"INVALID_INPUT": Escalate("people")}))
    run = await mesh.publish(Ask())
    await add(run, "blurred")
    await add(run, "torn")
    [case] = await until(mesh.inbox)
    await add(run, "sharp")
    await mesh.decide(case.id, retry=True)
    assert await text_of(run) == "sharp"


@pytest.mark.soak
async def test_a_join_that_was_down_counts_only_what_was_stored_in_time_and_a_redrive_takes_the_rest(stack, mesh):
    await stack.register(made := joining(deadline=3))
    prompt, slow = await mesh.publish(Ask()), await mesh.publish(Ask())
    await prompt.publish(Docs(text="in time"), key="x")
    deadline = (await slow.root()).at + 3.1
    await until(lambda: mesh.bus.log.now() > deadline)
    turn = await slow.publish(Docs(text="late"), key="x")
    await stack.serve(made)
    assert await text_of(prompt) == "in time"
    assert (await failure_of(slow)).code == (await failure_of(turn)).code == "DEADLINE_EXCEEDED"
    await mesh.redrive(slow.id)
    assert await text_of(slow) == await text_of(turn) == "late"


async def test_a_redriven_join_waits_again(handfast_mesh):
    async with handfast_mesh(split, joining()) as mesh:
        run = await mesh.publish(Middle(text="a"))
        await mesh.skip(3601)
        assert (await failure_of(run)).code == "DEADLINE_EXCEEDED"
        await mesh.redrive(run.id)
        await mesh.settle()
        assert await text_of(await run.publish(Docs(text="x"), key="x")) == "a x"


@pytest.mark.parametrize(("annotation", "expected"), [(list[Docs], "['a', 'b']"), (Left | None, "None")])
async def test_a_join_that_has_waited_for_publishers_does_not_wait_again_when_redriven(
    stack, mesh, annotation, expected
):
    def deploy(deadline):
        def complete(ask: Ask, late: annotation) -> Answer:
            if deadline == 1:
                raise Broken
            return Answer(text=str(late and [docs.text for docs in late]))

        external = [Docs if annotation == list[Docs] else Left]
        return join(owner="c", deadline=deadline, external=external, errors=[Broken])(complete)

    async with stack.service(deploy(1)):
        run = await mesh.publish(Ask())
        await run.publish(Docs(text="a"), key="a")
        assert (await failure_of(run)).code == "BROKEN"
    await run.publish(Docs(text="b"), key="b")
    await stack.serve(deploy(3600))
    await mesh.redrive(run.id)
    assert await text_of(run) == expected


async def test_a_cancelled_run_waits_no_more(stack, mesh):
    await stack.serve(joining())
    run = await mesh.publish(Ask())
    assert await mesh.cancel(run.id) == 1
    assert (await failure_of(run)).code == "CANCELLED"
    with pytest.raises(Refusal, match="cancelled"):
        await run.publish(Docs(), key="x")


@once
async def test_a_join_with_no_producer_names_the_option_and_a_deploy_that_adds_it_mends_the_run(stack, mesh):
    async with stack.service(joining(external=[])):
        failure = await failure_of(run := await mesh.publish(Ask()))
    assert (failure.code, "external=" in failure.reason) == ("INPUT_FAILED", True)
    await stack.serve(joining())
    await mesh.redrive(run.id)
    assert await text_of(await run.publish(Docs(text="x"), key="x")) == "x"


async def test_an_old_replica_waits_once_a_deploy_has_added_the_option(stack, mesh):
    old = await stack.serve(joining(Docs | None, external=[]))
    await stack.register(joining(Docs | None))
    run = await mesh.publish(Ask())
    await until(lambda: old._workers[0].decider._matcher._runs)
    assert await text_of(await run.publish(Docs(text="x"), key="x")) == "x"


async def test_a_deploy_that_removes_the_option_leaves_the_waiting_triggers_waiting(stack, mesh):
    async with stack.service(joining(Docs | None)):
        run = await mesh.publish(Ask())
    with pytest.raises(ContractRefused, match="any more"):
        await stack.register(joining(Docs | None, external=[]))
    await stack.serve(joining(Docs | None, external=[]), accept={"no-producer:test.documents:complete": "meant"})
    assert await text_of(await mesh.publish(Ask())) == "None"
    assert await text_of(await run.publish(Docs(text="x"), key="x")) == "x"


@pytest.mark.soak
async def test_triggers_and_events_that_race_on_three_replicas_fire_once(stack, mesh, monkeypatch, reservation):
    monkeypatch.setattr(matcher, "_LONGEST_RESERVATION", reservation or 0.01)
    await stack.serve(split, check)
    for _ in range(3):
        await stack.serve(joining(Right))

    async def lane(number):
        for turn in range(10):
            run = await mesh.publish(Middle(text=f"{number}-{turn}-a {number}-{turn}-b"))
            await text_of(await run.publish(Docs(), key="x"))

    await asyncio.gather(*map(lane, range(8)))
    assert Counter(Counter(await answers(stack, 160)).values()) == {1: 160}


async def findings(mesh, *agents):
    return {one.id: one for one in (await LiveGate(mesh.bus, mesh.registry, agents).check()).findings}


@once
async def test_what_the_gate_says(stack, mesh):
    class Misspelt(Event, name="test.documnets"):
        text: str = ""

    @agent(owner="a")
    async def left(ask: Ask) -> Left:
        return Left()

    await stack.register(left, check)
    assert await findings(mesh, joining()) == await findings(mesh, joining(Right)) == {}
    assert await findings(mesh, joining(list[Right], quorum=5)) == {}
    assert "external=" in (await findings(mesh, joining(external=[])))["no-producer:test.documents:complete"].fix
    found = await findings(mesh, joining(external=[Misspelt]))
    assert "Did you mean 'test.documents'?" in found["external:test.documnets:complete"].message
    assert "no-producer:test.documents:complete" in found
    assert list(await findings(mesh, joining(Left))) == ["external:test.documents:complete"]
    await mesh.publish(Docs())
    [finding] = (await findings(mesh, joining(Misspelt, external=[Misspelt]))).values()
    assert "A publisher sends test.documents" in finding.message


@once
async def test_an_agent_may_leave_an_external_type_to_publishers(stack):
    def fetching(returns):
        def fetch(ask: Ask) -> returns: ...

        return agent(owner="b")(fetch)

    await stack.register(fetching(Docs), joining())
    await stack.register(fetching(None))
    assert (await stack.agent("fetch")).outputs == []


@once
async def test_a_publishers_model_is_checked_against_the_join(stack, mesh):
    class Theirs(Event, name="test.documents"):
        text: int

    await stack.register(joining())
    run = await mesh.publish(Ask())
    with pytest.raises(ContractRefused, match="complete"):
        await run.publish(Theirs(text=1), key="x")


@once
@pytest.mark.parametrize(
    ("external", "message"),
    [(Docs, r"Write external=\[Docs\]"), (["test.documents"], "not an event type"), ([Ask], "which is the trigger")],
)
def test_mistakes_in_a_declaration(external, message):
    with pytest.raises(DeclarationError, match=message):
        joining(external=external)


APP = """
from handfast import *
class Claim(Event, name="claim"): pass
class Docs(Event, name="docs"): scan: Blob
class Done(Event, name="done"): size: int
@join(owner="a", deadline=3600, external=[Docs])
def complete(claim: Claim, docs: Docs) -> Done: return Done(size=docs.scan.size)
"""


@once
@pytest.mark.soak
async def test_the_command_adds_an_event_to_a_run_whose_join_was_killed(stack, mesh):
    (stack.folder / "app.py").write_text(APP)
    (stack.folder / "scan.txt").write_text("12345")
    replica = await stack.spawn(str(stack.folder / "app.py"), ack_wait=1)
    await mesh.publish_json("claim", b"{}", run_id="r")
    replica.kill()
    assert "complete waits for docs" in (await stack.cli("show", "r")).out
    add = ("publish", "docs", "--attach", "scan=scan.txt", "--version", "1", "--to-run", "r")
    assert (await stack.cli(*add, "--key", "k", "--json")).json == {"run_id": "r", "unhandled": False}
    await stack.spawn(str(stack.folder / "app.py"), ack_wait=1)
    assert (await stack.cli(*add, "--key", "k", "--wait", "done")).json == {"size": 5}
    assert await stack.cli(*add, "--key", "k") == (0, "r\n", "")
    assert (await stack.cli(*add, "--key", "another", "--json")).json["unhandled"]
    assert "NO_RESULT" in (await stack.cli(*add, "--key", "another", "--wait", "done")).err
    assert "there is no run 'x'" in (await stack.cli(*add[:-1], "x", "--key", "k")).err
    for wrong, message in (
        (add, "needs --key"),
        ((*add[:-2], "--key", "k"), "goes with --to-run"),
        ((*add, "--key", "k", "--run-id", "r"), "only one of them"),
        ((*add, "--key", "k", "--token-budget", "5"), "handfast budget"),
    ):
        done = await stack.cli(*wrong)
        assert (done.status, message in done.err) == (2, True), done.err


async def test_the_result_of_a_late_event_waits_for_a_trigger_that_is_still_to_come(stack, mesh):
    await stack.register(split)
    await stack.serve(joining())
    run = await mesh.publish(Middle(text="claim"))
    added = await run.publish(Docs(text="photos"), key="photos")
    with pytest.raises(TimeoutError):
        await added.result(Answer, timeout=0)
    await stack.serve(split)
    assert await added.result(Answer, timeout=20) == Answer(text="claim photos")
