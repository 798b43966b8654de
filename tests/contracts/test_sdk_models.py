"""The models of other people's packages can be the fields of events."""

import importlib

import pytest

from handfast.contracts.contract import EventSpec
from handfast.contracts.events import encode
from handfast.contracts.exceptions import DeclarationError, InvalidEvent
from handfast.registry.fit import misfits

from support.models import event


def test_the_models_of_the_installed_sdks_can_be_fields_and_fit_a_reader_with_one_more():
    from a2a.compat.v0_3.types import AgentCard, Task
    from mcp.types import ClientRequest, ServerResult
    from openai.types.responses import ResponseStreamEvent

    for kind in (ResponseStreamEvent, ClientRequest, ServerResult, Task, AgentCard):
        old, new = EventSpec.of(event(value=kind)), EventSpec.of(event(value=kind, note=(str, "")))
        assert misfits(old, new, {}) == misfits(new, old, {}, [old]) == []


TWINS = """
from pydantic import BaseModel, RootModel
class Empty(BaseModel): ...
class Payload(BaseModel): ...
class Result(RootModel[Empty | Payload]): ...
"""


def test_an_installed_packages_union_of_twins_can_be_a_field_and_only_its_second_twin_is_refused(tmp_path, monkeypatch):
    for folder in ("twins_sdk", "twins_sdk-1.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "twins_sdk/__init__.py").write_text(TWINS)
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("twins_sdk")
    model = event(result=package.Result)
    assert encode(model(result=package.Empty())) == b'{"result":{}}'
    with pytest.raises(InvalidEvent):
        encode(model(result=package.Payload()))
    with pytest.raises(DeclarationError, match="cannot tell Empty from Payload"):
        event(result=package.Empty | package.Payload)
