"""A mistake in a declaration is reported at import, with its line and its fix."""

import pickle
import textwrap
from datetime import timedelta

import pytest
from pydantic import AliasChoices, ConfigDict, Field

from handfast import AgentError, Context, Event, agent, join
from handfast.contracts.events import decode, encode
from handfast.contracts.exceptions import DeclarationError

from support.events import Answer, Ask, Left, Right

PRELUDE = """
from pydantic import *
from handfast import *
from support.events import *
"""

ERROR = 'class Mine(AgentError, code="MINE"):\n  score: int\n'

MISTAKES = {
    "Write `ask: MyEvent`": '@agent(owner="a")  # here\ndef f(ask) -> Answer: ...',
    "Write `ctx: Context`": '@agent(owner="a")  # here\ndef f(ask: Ask, ctx) -> Answer: ...',
    "no return annotation": '@agent(owner="a")  # here\ndef f(ask: Ask): ...',
    "takes no event": '@agent(owner="a")  # here\ndef f(ctx: Context) -> Answer: ...',
    "'Later', which is not defined": '@agent(owner="a")  # here\ndef f(ask: "Later") -> Answer: ...',
    "dict is not an event type": '@agent(owner="a")  # here\ndef f(ask: Ask) -> dict: ...',
    "class Plain(Event, name=": 'class Plain(BaseModel): ...\n@agent(owner="a")  # here\ndef f(p: Plain) -> None: ...',
    "Child is not a named event": 'class Child(Ask): ...\n@agent(owner="a")  # here\ndef f(c: Child) -> None: ...',
    "use @join": '@agent(owner="a")  # here\ndef f(ask: Ask, left: Left) -> None: ...',
    "is a union": '@agent(owner="a")  # here\ndef f(ask: Ask | Left) -> None: ...',
    "Write `ask: Ask`": '@agent(owner="a")  # here\ndef f(ask: Ask | None) -> None: ...',
    "ctx.emit": '@agent(owner="a")  # here\ndef f(ask: Ask) -> Answer: yield',
    "own annotated parameter": '@agent(owner="a")  # here\ndef f(*asks: Ask) -> None: ...',
    'like owner="legal"': "@agent  # here\ndef f(ask: Ask) -> None: ...",
    "Did you mean 'concurrency'": '@agent(owner="a", concurency=1)  # here\ndef f(ask: Ask) -> None: ...',
    "concurrency=0": '@agent(owner="a", concurrency=0)  # here\ndef f(ask: Ask) -> None: ...',
    "seconds or a timedelta": '@agent(owner="a", timeout="5m")  # here\ndef f(ask: Ask) -> None: ...',
    "more than zero": '@agent(owner="a", timeout=0)  # here\ndef f(ask: Ask) -> None: ...',
    "cannot name an agent": '@agent(owner="a", name="a.b")  # here\ndef f(ask: Ask) -> None: ...',
    "emits=[Left]": '@agent(owner="a", emits=Left)  # here\ndef f(ask: Ask) -> None: ...',
    "errors= holds ValueError": '@agent(owner="a", errors=[ValueError])  # here\ndef f(ask: Ask) -> None: ...',
    "duplicate name 'f': it is already declared at team.py:5": (
        '@agent(owner="a")\ndef f(ask: Ask) -> None: ...\n@agent(owner="a")  # here\ndef f(ask: Left) -> None: ...'
    ),
    "duplicate name 'f'": (
        '@agent(owner="a")\ndef f(ask: Ask) -> None: ...\n'
        '@agent(owner="a", name="f")  # here\ndef g(ask: Left) -> None: ...'
    ),
    "or [] for none": ERROR + '@agent(owner="a", errors={Mine: Retry})  # here\ndef f(ask: Ask) -> None: ...',
    "its own fallback": ERROR + '@agent(owner="a", errors={Mine: Fallback("f")})  # here\ndef f(a: Ask) -> None: ...',
    "Give it within=": (
        ERROR + '@agent(owner="a", errors={Mine: [Escalate("x"), Retry()]})  # here\ndef f(a: Ask) -> None: ...'
    ),
    "Did you mean 'score'": (
        ERROR + '@agent(owner="a", errors={Mine: Retry(when="scor > 1")})  # here\ndef f(a: Ask) -> None: ...'
    ),
    "cannot be worked out for MINE": (
        ERROR + '@agent(owner="a", errors={Mine: Retry(when="score == \'high\'")})  # here\ndef f(a: Ask) -> None: ...'
    ),
    "Write CEL": 'Escalate("x", when="score >")  # here',
    "so it is text": 'Escalate("x", when=lambda error: True)  # here',
    "over the limit of 1000": 'Retry(when="1" + "+1" * 20_000)  # here',
    "attempts=0": "Retry(attempts=0)  # here",
    "less than delay=": "Retry(delay=5, max_delay=1)  # here",
    "Write breaker=Breaker(...)": '@agent(owner="a", breaker=5)  # here\ndef f(ask: Ask) -> None: ...',
    "Add deadline=": '@join(owner="a")  # here\ndef f(ask: Ask, left: Left) -> None: ...',
    "nothing to gather": '@join(owner="a", deadline=1)  # here\ndef f(ask: Ask) -> None: ...',
    "test.left appears twice": '@join(owner="a", deadline=1)  # here\ndef f(a: Ask, b: Left, c: Left) -> None: ...',
    "`list[T]`": '@join(owner="a", deadline=1, quorum=2)  # here\ndef f(ask: Ask, left: Left) -> None: ...',
    "not a list parameter": (
        '@join(owner="a", deadline=1, quorum={"x": 2})  # here\ndef f(ask: Ask, left: list[Left]) -> None: ...'
    ),
    'like "invoice.paid"': 'class Bad(Event, name="a b>"): ...  # here',
    "name=None": "class Bad(Event, version=2): ...  # here",
    "version='2'": 'class Bad(Event, name="a", version="2"): ...  # here',
    "unknown option verison=": 'class Bad(Event, name="a", verison=2): ...  # here',
    "Bad.key is a secret": 'class Bad(Event, name="a"):  # here\n  key: SecretStr',
    "Inner.keys is a secret": (
        'class Inner(BaseModel):\n  keys: list[SecretStr] | None\nclass Bad(Event, name="a"):  # here\n  inner: Inner'
    ),
    "written as 'X' but not read": 'class Bad(Event, name="a"):  # here\n  x: int = Field(0, serialization_alias="X")',
    "written as 'x' but not read": 'class Bad(Event, name="a"):  # here\n  x: int = Field(0, validation_alias="X")',
    "required but excluded": 'class Bad(Event, name="a"):  # here\n  x: int = Field(exclude=True)',
    "handfast's own codes": 'class Mine(AgentError, code="TIMEOUT"): ...  # here',
    'like "DECLINED"': 'class Mine(AgentError, code="no way"): ...  # here',
    "types that JSON can carry": 'class X: ...\nclass Mine(AgentError, code="MINE"):  # here\n  x: X',
}


@pytest.mark.parametrize(("fix", "source"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_names_its_line_and_its_fix(fix, source):
    source = PRELUDE + textwrap.dedent(source)
    line = next(number for number, text in enumerate(source.splitlines(), 1) if text.endswith("# here"))
    with pytest.raises(DeclarationError) as raised:
        exec(compile(source, "team.py", "exec", dont_inherit=True), {"__name__": "team"})
    assert str(raised.value).startswith(f"team.py:{line}: ")
    assert fix in str(raised.value)


class Declined(AgentError, code="DECLINED"):
    """The bank said no."""

    score: float
    reason: str = "none given"


def test_the_contract_comes_from_the_signature():
    @agent(owner="bank", errors=[Declined], timeout=timedelta(minutes=5), emits=[Answer])
    async def decide(ctx: Context, ask: "Ask") -> Left | Right | None:
        """Decides."""

    contract = decide.contract
    assert (contract.name, contract.owner, contract.description, contract.timeout) == (
        "decide",
        "bank",
        "Decides.",
        300,
    )
    assert contract.input.type == ("test.ask", 1)
    assert [spec.name for spec in contract.writes] == ["test.left", "test.right", "test.answer"]
    assert contract.may_return_none
    assert [(error.code, error.detail["required"]) for error in contract.errors] == [("DECLINED", ["score", "reason"])]


def test_a_join_reads_what_each_input_needs_from_its_annotation():
    @join(owner="a", deadline=timedelta(hours=8), quorum=2)
    def gather(ask: Ask, left: Left, right: Right | None, answers: list[Answer]) -> None: ...

    spec = gather.contract.join
    assert spec.deadline == 28_800
    assert [(one.need, one.quorum) for one in spec.inputs] == [("required", None), ("optional", None), ("list", 2)]


def test_an_agent_is_still_a_function():
    @agent(owner="a")
    def echo(ask: Ask) -> Answer:
        return Answer(text=ask.text)

    assert echo(Ask(text="hi")) == Answer(text="hi")


def test_running_a_module_again_is_not_a_duplicate():
    source, namespace = '@agent(owner="a")\ndef f(ask: Ask) -> None: ...', {"__name__": "team"}
    exec(PRELUDE + source, namespace)
    first = namespace["f"]
    exec(PRELUDE + "\n" + source, namespace)
    assert namespace["f"] is not first


def test_fields_may_have_the_envelopes_names_and_aliases_survive():
    class Awkward(Event, name="awkward", version=3):
        model_config = ConfigDict(validate_by_name=True)
        name: str
        version: int
        id: str
        type: str = Field(alias="Type")
        other: float = Field(validation_alias=AliasChoices("old", "other"))

    event = Awkward(name="n", version=9, id="i", type="t", other=float("inf"))
    assert Awkward.__event__ == ("awkward", 3)
    assert b'"Type":"t"' in encode(event)
    assert decode(Awkward, encode(event)) == event


def test_an_error_has_a_checked_detail_and_survives_pickling():
    error = pickle.loads(pickle.dumps(Declined(score="0.5")))
    assert (type(error), error.code, error.score, error.reason) == (Declined, "DECLINED", 0.5, "none given")
    assert str(error) == "The bank said no. (score=0.5, reason='none given')"
    assert str(Declined("too risky", score=1)).startswith("too risky (score=1.0")
    with pytest.raises(TypeError, match="score: Field required; scoer: Extra inputs"):
        Declined(scoer=1)


def test_an_errors_detail_may_have_a_field_called_code():
    class Upstream(AgentError, code="UPSTREAM"):
        code: int = 500

    assert (Upstream().code, Upstream(code=502).code, Upstream.__error_code__) == (500, 502, "UPSTREAM")
