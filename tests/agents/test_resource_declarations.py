"""How resources are declared. Every annotation here is text, which is the harder case."""

from __future__ import annotations

import functools
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from handfast import Context, Resource, agent
from handfast.contracts.exceptions import DeclarationError

from support.events import Answer, Ask

if TYPE_CHECKING:
    from collections.abc import Iterator


def open_pool(size: int = 1) -> Iterator[str]:
    raise AssertionError("a declaration opens nothing")
    yield


@contextmanager
def managed():
    yield


@asynccontextmanager
async def managed_async():
    yield


class Opener:
    def __call__(self):
        yield

    async def method(self):
        yield


OPENER = Opener()
Db = Annotated[str, Resource(open_pool)]
Aliased = TypeAliasType("Aliased", Db)


def returns():
    return "pool"


def takes_the_context(ctx: Context):
    yield


def hen(egg: Annotated[str, Resource(egg)]):
    yield


def egg(hen: Annotated[str, Resource(hen)]):
    yield


def declared_with(annotation):
    def handler(ask: Ask, db) -> Answer: ...

    handler.__annotations__["db"] = annotation
    return agent(owner="a")(handler)


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        ("Db", "open_pool"),
        ("Aliased", "open_pool"),
        ("Db | None", "open_pool"),
        ("Annotated[Db, 'a note']", "open_pool"),
        ("Annotated[Ask, Resource(open_pool)]", "open_pool"),
        ("Annotated[str, Resource(functools.partial(open_pool, size=2))]", "open_pool"),
        ("Annotated[str, Resource(managed)]", "managed"),
        ("Annotated[str, Resource(managed_async)]", "managed_async"),
        ("Annotated[str, Resource(OPENER)]", "__call__"),
        ("Annotated[str, Resource(OPENER.method)]", "method"),
    ],
)
def test_a_resource_is_read_from_each_form_and_is_no_part_of_the_contract(annotation, name):
    def handler(ask: Ask) -> Answer: ...

    declared = declared_with(annotation)

    assert declared.signature.resources["db"].name == name
    assert declared.contract.digest == agent(owner="a")(handler).contract.digest


@pytest.mark.parametrize(
    ("annotation", "advice"),
    [
        ("Annotated[str, Resource(open_pool())]", "do not call it"),
        ("Annotated[str, Resource(managed())]", "do not call it"),
        ("Annotated[str, Resource(returns)]", "returns does not yield"),
        ("Annotated[str, Resource(Opener)]", "Opener does not yield"),
        ("Annotated[str, Resource]", r"Write `db: Annotated\[Pool, Resource"),
        ("Annotated[Db, Resource(managed)]", "several resources"),
        ("Annotated[str, Resource(takes_the_context)]", "takes 'ctx', which a service cannot supply"),
        ("Annotated[str, Resource(hen)]", "hen → egg → hen need each other"),
    ],
)
def test_a_mistake_is_reported_at_the_users_line_with_its_fix(annotation, advice):
    with pytest.raises(DeclarationError, match=rf"^{__file__}:\d+: .*{advice}"):
        declared_with(annotation)


def test_a_resource_as_a_default_is_refused():
    def handler(ask: Ask, db: str = Resource(open_pool)) -> Answer: ...

    with pytest.raises(DeclarationError, match="in its annotation"):
        agent(owner="a")(handler)


def test_a_resource_cannot_be_a_field_of_data():
    with pytest.raises(DeclarationError, match="parameter of its own"):

        class Query(BaseModel):
            db: Db


def test_equal_partials_and_methods_name_one_resource():
    two, three = (functools.partial(open_pool, size=size) for size in (2, 3))

    assert Resource(two) == Resource(functools.partial(open_pool, size=2))
    assert Resource(two) != Resource(three)
    assert Resource(OPENER.method) == Resource(OPENER.method)
    assert Resource(OPENER.method) != Resource(Opener().method)
