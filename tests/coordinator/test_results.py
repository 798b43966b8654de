"""A client that keeps asking for results listens to less of each run, and must still hear of each way one ends."""

import asyncio

import pytest

from handfast import AgentError, Context, RunFailed, agent
from handfast.coordinator import run as run_module

from support import until
from support.events import Answer, Ask, Left, Right


class Declined(AgentError, code="DECLINED"): ...


@agent(owner="a", subscribe=False)
async def echo(left: Left) -> Right:
    return Right(text=left.text)


@pytest.mark.parametrize(
    ("text", "code"), [("decline", "DECLINED"), ("nothing", "NO_RESULT"), ("hang", "CANCELLED"), ("fine", None)]
)
async def test_a_later_run_ends_its_wait_at_once(stack, mesh, monkeypatch, text, code):
    monkeypatch.setattr(run_module, "_LONGEST_QUIET", 600)
    hanging = []

    @agent(owner="a", errors=[Declined])
    async def answer(ask: Ask, ctx: Context) -> Answer | None:
        if (echoed := (await ctx.call(echo, Left(text=ask.text))).text) == "decline":
            raise Declined
        if echoed == "hang":
            hanging.append(ctx.run_id)
            await asyncio.Event().wait()
        return None if echoed == "nothing" else Answer(text=echoed)

    await stack.serve(echo, answer)
    await (await mesh.publish(Ask(text="first"))).result(Answer, timeout=30)
    run = await mesh.publish(Ask(text=text))
    result = asyncio.create_task(run.result(Answer, timeout=30))
    if text == "hang":
        await until(lambda: hanging)
        await mesh.cancel(run.id)
    if code is None:
        assert (await result).text == "fine"
    else:
        with pytest.raises(RunFailed) as failed:
            await result
        assert failed.value.code == code


@agent(owner="a", errors=[Declined])
async def first(ask: Ask) -> Left:
    if ask.text == "decline first":
        raise Declined
    return Left(text=ask.text)


@agent(owner="a", errors=[Declined])
async def second(left: Left) -> Answer:
    if left.text == "decline second":
        raise Declined
    return Answer(text=left.text)


async def test_a_client_that_listens_only_for_its_usual_result_hears_of_failures_and_gets_other_results(
    stack, mesh, monkeypatch
):
    monkeypatch.setattr(run_module, "_LONGEST_QUIET", 600)
    await stack.serve(first, second)

    async def result(model, text):
        return (await (await mesh.publish(Ask(text=text))).result(model, timeout=30)).text

    for number, model in enumerate([Answer, Answer, Left, Left, Answer, Answer]):
        assert await result(model, str(number)) == str(number)
    for text in ("decline first", "decline second"):
        with pytest.raises(RunFailed) as failed:
            await result(Answer, text)
        assert (failed.value.code, failed.value.agent) == ("DECLINED", text.split()[1])


@pytest.mark.parametrize("size", [10, 100_000, 300_000])
async def test_a_result_that_fits_in_one_message_comes_with_its_notification(stack, mesh, monkeypatch, size):
    await stack.serve(first, second)
    await (await mesh.publish(Ask())).result(Answer, timeout=30)
    stream, reads = mesh.bus.log.stream, []
    monkeypatch.setattr(stream, "get", lambda get=stream.get, **request: reads.append(request) or get(**request))
    run = await mesh.publish(Ask(text="x" * size))
    assert ((await run.result(Answer, timeout=30)).text, reads) == ("x" * size, [])


async def test_a_client_that_waits_hears_of_an_ending_that_a_deploy_has_made_possible(stack, mesh, monkeypatch):
    monkeypatch.setattr(run_module, "_LONGEST_QUIET", 600)

    @agent(owner="a", name="second")
    async def silent(left: Left) -> Answer | None: ...

    await stack.serve(first)
    async with stack.service(second):
        await (await mesh.publish(Ask())).result(Answer, timeout=30)
    result = asyncio.create_task((await mesh.publish(Ask())).result(Answer, timeout=30))
    await stack.serve(silent)
    with pytest.raises(RunFailed, match="NO_RESULT"):
        await result
