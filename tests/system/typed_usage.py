"""test_types.py gives this file to the type checkers, which must refuse just the marked lines. It is never run."""

from typing import Any, Literal, assert_type

from handfast import Blob, Context, Event, Mesh, agent, prompt
from handfast.a2a import remote
from handfast.llm import File, Image


class Question(Event, name="question"):
    text: str
    scan: Blob


class Reply(Event, name="reply"):
    text: str


@prompt("{text}", owner="support")
def answer(question: Question) -> Reply:
    raise NotImplementedError


# mypy judges an empty body before it looks at the decorators, so no annotation of `prompt` can allow this one.
@prompt("{text}", owner="support")
def answer_with_no_body(question: Question) -> Reply: ...  # refused by mypy


@prompt("{text}", owner="support")  # refused
def answer_with_no_event(question: Question) -> str:
    raise NotImplementedError


@agent(owner="support")
def echo(question: Question) -> Reply:
    return Reply(text=question.text)


far = remote("https://example.com", name="far", owner="support", input=Question, output=Reply, text=lambda q: q.text)


async def an_agent_keeps_its_types(question: Question, reply: Reply, ctx: Context) -> None:
    assert_type(echo(question), Reply)
    assert_type(await answer(question, ctx), Reply)
    assert_type(await answer_with_no_body(question, ctx), Reply)
    assert_type(await far(question, ctx), Reply)
    assert_type(await ctx.call(answer, question), Reply)
    assert_type(await ctx.call(far, question), Reply)
    echo(reply)  # refused
    await answer(reply, ctx)  # refused
    await far(reply, ctx)  # refused


async def a_language_model_takes_each_form_of_prompt(question: Question, ctx: Context) -> None:
    assert_type(await ctx.llm.ask(question.text), str)
    assert_type(await ctx.llm.ask([question.text, Image(b"")], output=Reply), Reply)
    assert_type(await ctx.llm.ask([question.text, File(question.scan)], output=list[Reply]), list[Reply])
    assert_type(await ctx.llm.ask([{"role": "user", "content": [question.text, Image(b"")]}]), str)
    await ctx.llm.ask([question.text, question.scan])  # refused
    await ctx.llm.ask(question.text, sistem="Be brief.")  # refused


async def an_output_need_not_be_a_class(ctx: Context) -> list[Any]:
    return [await ctx.llm.ask("Is it?", output=Literal["yes", "no"]), await ctx.llm.ask("Who?", output=Reply | None)]


async def a_result_has_the_type_that_was_asked_for(mesh: Mesh, question: Question) -> None:
    run = await mesh.publish(question)
    assert_type(await run.result(Reply), Reply)
    await mesh.publish({"text": "Hello"})  # refused
