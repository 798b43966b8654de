import logging

from handfast import AgentError, Breaker, Context, Flow, agent

from support.events import Answer, Ask, Left, Right


class Down(AgentError, code="DOWN"): ...


def look_up(word: str) -> str:
    """Finds a word."""
    return "confidential"


@agent(owner="thinkers", subscribe=False, errors=[Down], breaker=Breaker(1, on=[Down]))
def thinker(left: Left, ctx: Context) -> Right:
    logging.getLogger("team").warning("thinking")
    if left.text == "down":
        raise Down("confidential")
    return Right(text=ctx.wait(ctx.llm.ask(left.text, tools=[look_up])))


route = Flow("route", owner="thinkers", input=Ask, output=Answer)
route.agent("think", "thinker", {"text": "{{input.text}}"})
route.output("end", {"text": "{{think.output.text}}"})
route.edge("think", "end")
