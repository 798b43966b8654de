"""The mesh's AsyncAPI document, as the official parser reads it."""

import json
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from handfast import Event, agent
from handfast.demo.finance.agents import finance
from handfast.demo.legal.agents import legal, legal_basic
from handfast.demo.renewals.agents import renewal
from handfast.demo.sales.agents import RenewalRequested, sales

from support import TESTS, run_command


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Awkward(Event, name="awk-ward.one_2", version=3):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    pair: tuple[int, str]
    children: list["Awkward"] = []
    prices: dict[str, Decimal] = {}
    discriminator: str = Field(default="", alias="x-y")


@agent(owner="odd team")
async def odd(awkward: Awkward) -> None: ...


async def parse(document):
    return (
        await run_command("node", TESTS / "system/edges/parse_asyncapi.js", stdin=json.dumps(document).encode())
    ).json


async def test_the_parser_accepts_the_document(stack, gateway):
    assert (await parse(await stack.mesh.asyncapi()))["errors"] == []
    await stack.register(sales, finance, legal, legal_basic, renewal, odd)
    await stack.mesh.publish(RenewalRequested(customer="a", plan="team", seats=1))
    document = (await stack.cli("asyncapi")).json
    assert document == (await gateway.get("/api/asyncapi.json")).json()
    parsed = await parse(document)
    assert parsed["errors"] == []
    expected = {"publisher.send.renewal.requested", "renewal.receive.legal.reviewed", "odd.receive.awk-ward.one_2"}
    assert set(parsed["operations"]) >= expected
    assert not [name for name in parsed["operations"] if name.startswith("legal_basic")]
    assert "x-y" in document["components"]["schemas"]["awk-ward.one_2.v3.Awkward"]["properties"]
    document["operations"]["sales.send.proposal.generated"]["action"] = "shout"
    assert (await parse(document))["errors"]
