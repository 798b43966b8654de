"""A handler called as a plain function, with a context that needs no mesh."""

from handfast import Context, agent
from handfast.testing import context

from support.events import Answer, Ask, Left, Right


def test_an_agent_can_be_called_with_a_test_context():
    @agent(owner="a", emits=[Right])
    def relay(ask: Ask, ctx: Context) -> Answer:
        ctx.emit(Right(text=ctx.metadata["user"]))
        return Answer(text=ctx.wait(ctx.get(Left)).text + ctx.run_id)

    ctx = context(Left(text="old"), Left(text="new"), run_id="!", metadata={"user": "u"})
    assert (relay(Ask(), ctx), ctx.emitted) == (Answer(text="new!"), [Right(text="u")])
