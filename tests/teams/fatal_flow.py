"""A flow whose service dies on one message, as it would if an expression used up its memory."""

import os
import signal

from handfast import Flow
from handfast.contracts import expressions

from support.events import Answer, Ask

flow = Flow("fatal", owner="a", input=Ask, output=Answer)
flow.output("end", {"text": "{{input.text + '!'}}"})
evaluate = expressions.evaluate


def evaluate_or_die(expression, variable):
    if variable("input") == {"text": "poison"}:
        os.kill(os.getpid(), signal.SIGKILL)
    return evaluate(expression, variable)


if "TEST_FOLDER" in os.environ:
    expressions.evaluate = evaluate_or_die
