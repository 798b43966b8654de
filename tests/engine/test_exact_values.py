"""Values of random models arrive equal or are refused, through an event, a call, a stored result and a flow."""

import asyncio
import random
from collections import Counter

import pytest
from pydantic import ValidationError

from handfast import Context, Event, Flow, Retry, RunFailed, agent
from handfast.contracts.exceptions import DeclarationError, InvalidEvent

from support.random_models import SETTINGS, event_of, random_type, spelled_out


class Send(Event, name="random.send"):
    case: int
    value: int
    way: str


class Sent(Event, name="random.sent"): ...


def random_cases(chance, count):
    """Yield a type, two event models that hold it, and some events."""
    while count:
        (kind, make), settings = random_type(chance), chance.choice(SETTINGS)
        try:
            given, result = (
                event_of(f"{name}.n{chance.getrandbits(64):x}", kind, settings) for name in ("given", "result")
            )
            events = [given(the_value=make()) for _ in range(3)]
        except (DeclarationError, ValidationError):
            continue
        count -= 1
        yield kind, given, result, events


def echo_and_flow(number, given, result):
    """The flow stores the value as a transform's output, and then passes it to the agent and on to its own output."""

    def echo(event):
        return result.model_construct(the_value=event.the_value)

    echo.__annotations__ = {"event": given, "return": result}
    key = given.model_fields["the_value"].alias or "the_value"
    flow = Flow(f"flow{number}", owner="a", input=given, output=result)
    kept = flow.transform("kept", {key: f"{{{{[input.{key}][0]}}}}"})
    called = flow.agent("called", f"echo{number}", "{{kept.output}}")
    flow.edge(kept, called)
    flow.edge(called, flow.output("end", "{{called.output}}"))
    return agent(owner="a", name=f"echo{number}", subscribe=False)(echo), flow


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 6))])
async def test_a_random_value_arrives_equal_or_is_refused(stack, mesh, seed):
    cases, arrived, outcomes = list(random_cases(random.Random(seed), 25)), {}, Counter()

    @agent(owner="a", errors={"UNHANDLED_EXCEPTION": Retry(2, delay=0)})
    async def sender(send: Send, ctx: Context) -> Sent:
        kind, _, result, events = cases[send.case]
        event = events[send.value]
        if send.way == "call":
            got = (await ctx.call(f"echo{send.case}", event, returns=result)).the_value
        else:
            got = await ctx.once("value", lambda: event.the_value, returns=kind)
        if ctx.attempt == 1:
            raise ConnectionError("the second attempt reads it from the log")
        arrived[send.case, send.value, send.way] = got
        return Sent()

    async def check(case, value, way):
        _, _, result, events = cases[case]
        try:
            if way in ("call", "once"):
                await (await mesh.publish(Send(case=case, value=value, way=way))).result(Sent, timeout=60)
                got = arrived[case, value, way]
            else:
                run = await (mesh.publish(events[value]) if way == "flow" else mesh.call(f"echo{case}", events[value]))
                got = (await run.result(result, timeout=60)).the_value
        except InvalidEvent as refusal:
            outcomes[way, "refused" if refusal.problems else str(refusal)] += 1
        except RunFailed as failure:
            outcomes[way, "refused" if failure.code == "INVALID_OUTPUT" and way != "flow" else str(failure)] += 1
        else:
            assert spelled_out(got) == spelled_out(events[value].the_value), (case, value, way)
            outcomes[way, "arrived"] += 1

    pairs = [echo_and_flow(number, given, result) for number, (_, given, result, _) in enumerate(cases)]
    await stack.serve(sender, *(one for pair in pairs for one in pair))
    ways = ("event", "call", "once", "flow")
    await asyncio.gather(*(check(case, value, way) for case in range(len(cases)) for value in range(3) for way in ways))
    assert set(outcomes) == {(way, outcome) for way in ways for outcome in ("arrived", "refused")}
    assert all(outcomes[way, "arrived"] > 40 for way in ways)
