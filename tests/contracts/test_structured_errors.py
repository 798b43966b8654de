"""Errors carry classes and fields, so that no decision depends on the wording of a message."""

import json
import pickle

import pytest
from pydantic import BaseModel, model_validator

from handfast import AgentError, Event, Flow, agent
from handfast.contracts.errors import CallFailed, Failure
from handfast.contracts.events import decode
from handfast.contracts.exceptions import FieldProblem, InvalidEvent
from handfast.contracts.schema import documents
from handfast.contracts.versions.edits import EACH, CannotConvert
from handfast.core.bodies import WaitDetail
from handfast.core.snapshot import Snapshot
from handfast.engine.invoke import _failure
from handfast.flows.check.compiling import flow_agents
from handfast.flows.format.source import FlowInvalid, UnknownAgent

from support.events import Ask


class Declined(AgentError, code="DECLINED"):
    score: float | None = None


@agent(owner="a", errors=[Declined])
async def handler(ask: Ask) -> None: ...


@pytest.mark.parametrize(
    ("schema", "value", "path", "kind", "expected"),
    [
        ({"required": ["a: b.c"]}, {}, ("a: b.c",), "missing", None),
        ({"items": {"type": "integer"}}, [1, "x"], (1,), "type", "integer"),
        ({"properties": {"0": {"minimum": 1}}}, {"0": 0}, ("0",), "range", None),
        ({"format": "decimal"}, "1,5", (), "format", "decimal"),
        ({"pattern": "^a"}, "b", (), "pattern", "^a"),
        ({"minItems": 2}, [], (), "too_few_items", 2),
        ({"maxItems": 0}, [1], (), "too_many_items", 0),
        ({"maxLength": 0}, "a", (), "length", None),
        ({"const": 1}, 2, (), "choice", None),
        ({"multipleOf": 2}, 3, (), "invalid", None),
    ],
)
def test_a_schema_names_the_path_and_kind_of_each_problem(schema, value, path, kind, expected):
    [problem] = documents.problems(schema, value)
    assert (problem.path, problem.kind, problem.expected) == (path, kind, expected)


def test_a_model_names_the_same_kinds():
    class Counted(Event, name="test.counted"):
        name: str
        counts: list[int]

    with pytest.raises(InvalidEvent) as caught:
        decode(Counted, b'{"counts": ["x"]}')
    assert [(one.path, one.kind) for one in caught.value.problems] == [(("name",), "missing"), (("counts", 0), "type")]


def test_a_failed_conversion_names_its_field():
    assert CannotConvert("no", ("a", "b")).field_problem() == FieldProblem(
        path=("a", "b"), kind="conversion", message="no"
    )
    assert CannotConvert("no", ("a", EACH, "b")).field_problem().path == ("a",)


def compile_flow(folder, node):
    nodes = [{"id": "one", **node}, {"id": "end", "type": "output", "params": {"value": {}}}]
    document = {"version": 1, "id": "f", "owner": "a", "input": "f.in", "output": "f.out", "nodes": nodes}
    (folder / "flow.json").write_text(json.dumps(document | {"edges": [{"from": "one", "to": "end"}]}))
    return flow_agents([Flow.load(folder / "flow.json")], Snapshot(), [])


def test_only_an_unknown_agent_is_worth_waiting_for(tmp_path):
    with pytest.raises(UnknownAgent):
        compile_flow(tmp_path, {"type": "agent", "params": {"agent": "nobody", "input": {}}})
    with pytest.raises(FlowInvalid, match="must be true or false") as caught:
        compile_flow(tmp_path, {"type": "condition", "params": {"expression": "'is an unknown agent.'"}})
    assert not isinstance(caught.value, UnknownAgent)


def test_the_text_of_an_expression_is_not_taken_for_its_error(tmp_path):
    assert compile_flow(tmp_path, {"type": "condition", "params": {"expression": "['TypeError'][3] == 'a'"}})


def test_a_declared_error_is_not_hidden_for_its_words():
    assert not Failure.of(Declined("the converter of currencies is down")).may_quote_exception


@pytest.mark.parametrize(
    ("code", "reason", "hidden"),
    [
        ("UNHANDLED_EXCEPTION", "KeyError: 'secret'", True),
        ("DOWN", "down; then spare failed with UNHANDLED_EXCEPTION: KeyError: 'secret'", True),
        ("INVALID_INPUT", "it is not a valid a v1: a validator raised KeyError('secret')", True),
        ("INVALID_INPUT", "the converter of a from v1 failed: KeyError('secret')", True),
        ("DECLINED", "the bank said no", False),
    ],
)
def test_a_failure_without_a_mark_is_as_safe_as_it_was(code, reason, hidden):
    stored = Failure.model_validate_json(json.dumps({"code": code, "reason": reason}))
    assert pickle.loads(pickle.dumps(stored.as_run_failed("run"))).quotes_exception == hidden
    assert Failure.of_called_agent(stored.as_call_failed("other")).prefixed("here: ").may_quote_exception == hidden


def test_an_older_gateway_still_recognises_what_a_validator_raised():
    class Fragile(Event, name="test.fragile"):
        @model_validator(mode="after")
        def look_up(self):
            raise KeyError("secret")

    with pytest.raises(InvalidEvent) as caught:
        decode(Fragile, b"{}")
    assert caught.value.quotes_exception
    assert Failure(code="INVALID_INPUT", reason=str(caught.value)).may_quote_exception


@pytest.mark.parametrize("repeats", [True, False])
def test_a_handler_that_repeats_a_caught_exception_passes_the_mark_on(repeats):
    try:
        try:
            raise Failure(code="INVALID_INPUT", reason="secret", quotes_exception=True).as_call_failed("other")
        except CallFailed as error:
            raise Declined(f"sorry: {error}" if repeats else "sorry") from None
    except Declined as error:
        failure = Failure.of(error)
    assert failure.quotes_exception == repeats


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (KeyError("a: b"), "KeyError"),
        (ValueError(), "ValueError"),
        (SyntaxError("bad", ("file.py", 1, 1, "x y")), "SyntaxError"),
        (json.JSONDecodeError("bad", "", 0), "json.decoder.JSONDecodeError"),
    ],
)
def test_the_type_of_an_exception_is_stored_and_matches_an_older_record(error, name):
    failure = _failure(handler, error, "run")
    assert failure.model_copy(update={"reason": "other words"}).known_exception_type == name
    assert Failure(code=failure.code, reason=failure.reason).known_exception_type == name


def test_an_older_service_reads_a_new_wait_and_the_reverse():
    class OldFailure(BaseModel):
        code: str
        reason: str
        detail: dict = {}
        retry_after: float | None = None

    class OldWait(BaseModel):
        failure: OldFailure
        target: str | None = None
        note: str | None = None

    wait = WaitDetail(
        failure=Failure.of(Declined("no", score=1)), problems=[FieldProblem(path=[0], kind="type", message="no")]
    )
    old = OldWait.model_validate_json(wait.model_dump_json())
    assert old.failure.reason == "no (score=1.0)"
    assert WaitDetail.model_validate_json(old.model_dump_json()).problems is None
