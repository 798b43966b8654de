"""The console keeps every digit of a number, in what it shows and in what it sends."""

import json
import re
from decimal import Decimal
from typing import Any, Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel

from handfast import AgentError, Context, Escalate, Event, agent
from handfast.llm import Tool

from support import settled, until
from support.events import Answer, Ask
from support.gateway import ADMIN
from support.openai_server import calls, says

LITERALS = ["9007199254740993", "99999999999999.99", "12.50", "3.0", "-0.0", "0.00000001", "1e400", "1" + "0" * 400]
LIST = f"[{','.join(LITERALS)}]"

WITHOUT_RAW_JSON = """
    const { parse } = JSON;
    JSON.parse = (text, revive) => parse(text, revive && ((key, value) => revive(key, value)));
    delete JSON.rawJSON;
    delete JSON.isRawJSON;
"""


@pytest.fixture(params=["current browser", "older browser"])
async def any_page(request, page):
    """The older browser neither gives the source text of a number nor has `JSON.rawJSON`."""
    if request.param == "older browser":
        await page.add_init_script(WITHOUT_RAW_JSON)
    return page


class Part(BaseModel):
    weight: float


class Other(BaseModel):
    name: str


class Payment(Event, name="payment"):
    account: int
    price: Decimal
    rate: float
    rates: list[float]
    part: Part | Other
    tip: Decimal | None = None
    cap: Decimal | Literal["auto"] | None = None
    extra: Any = None


class Doubt(AgentError, code="DOUBT"):
    found: str = "FOUND"


@agent(owner="a", errors={Doubt: Escalate("finance")})
async def payer(ask: Ask) -> Payment:
    raise Doubt


@agent(owner="a")
async def bookkeeper(payment: Payment) -> None: ...


async def visit(page, gateway, place):
    await page.goto(f"{gateway.url}/#token={ADMIN}")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    await page.goto(f"{gateway.url}/#/{place}")


async def rewrite(page, path, change):
    """The browser gets the gateway's answers as `change` rewrites them, so that a test can choose each literal."""

    async def answer(route):
        response = await route.fetch()
        await route.fulfill(response=response, body=change(await response.text()))

    await page.route(re.compile(path), answer)


async def open_case(page, stack, gateway, detail="{}", fields=None):
    """Opens an escalation whose detail, and whose form's fields, are the given JSON texts."""

    def change(text):
        case = json.loads(text) | {"detail": "DETAIL"}
        if fields:
            case["outputs"] = {"payment": {"type": "object", "properties": "FIELDS"}}
        return json.dumps(case).replace('"DETAIL"', detail).replace('"FIELDS"', fields or "")

    await stack.serve(payer)
    await stack.mesh.publish(Ask())
    await rewrite(page, r"/api/inbox/[^/]+$", change)
    await visit(page, gateway, f"inbox/{(await until(stack.mesh.inbox))[0].id}")


def number(literal):
    return ("number", literal)


async def sent_by(page, button):
    """Presses a button and returns the body of its request, with each number as its literal."""
    async with page.expect_request(lambda request: request.method == "POST") as sending:
        await page.get_by_role("button", name=button).click()
    return json.loads((await sending.value).post_data, parse_float=number, parse_int=number)


async def test_an_approver_sees_numbers_as_they_were_sent_and_sends_them_back(any_page, stack, gateway):
    page = any_page
    detail = f'{{"rates":{LIST},"price":99999999999999.99,"part":{{"weight":12.50}},"extra":{LIST}}}'
    await open_case(page, stack, gateway, detail)
    found = page.get_by_role("region", name="What the agent found")
    await expect(found.locator(".text")).to_have_text([*LITERALS, "99999999999999.99", "12.50", *LITERALS])
    await page.get_by_role("button", name="Fill in what the agent found").click()
    for field, shown in (("Price", "99999999999999.99"), ("Weight", "12.50"), ("Rates 1", "9007199254740993")):
        await expect(page.get_by_label(field, exact=True)).to_have_value(shown)
    await page.get_by_role("button", name="Edit as JSON").click()
    await expect(page.get_by_label("Data")).to_have_value(re.compile(r",\s*".join(map(re.escape, LITERALS))))
    assert (await sent_by(page, "Send the answer"))["result"] == {
        "rates": [*map(number, LITERALS)],
        "price": number("99999999999999.99"),
        "part": {"weight": number("12.50")},
        "extra": [*map(number, LITERALS)],
    }


async def test_a_form_sends_numbers_as_they_were_typed(any_page, stack, gateway):
    page = any_page
    await stack.register(bookkeeper)
    await visit(page, gateway, "contracts/payment")
    await page.get_by_label("Kind of Part").select_option(label="Part")
    typed = {"Account": "9007199254740993" * 20, "Price": "99999999999999.99", "Rate": "+.50", "Weight": "12.50"}
    for field, text in (typed | {"Tip": "99999999999999.99", "Cap": "99999999999999.99", "Extra": LIST}).items():
        await page.get_by_label(re.compile(rf"^{field}( \(optional\))?$")).fill(text)
    for place, literal in enumerate(LITERALS, 1):
        await page.get_by_role("button", name="Add to Rates").click()
        await page.get_by_label(f"Rates {place}", exact=True).fill(literal)
    assert await sent_by(page, "Publish") == {
        "account": number("9007199254740993" * 20),
        "price": "99999999999999.99",
        "rate": number("0.50"),
        # The last two would be infinity in a float. They go as text, which the gateway refuses beside their fields.
        "rates": [*map(number, LITERALS[:-2]), *LITERALS[-2:]],
        "tip": "99999999999999.99",
        "part": {"weight": number("12.50")},
        "cap": number("99999999999999.99"),
        "extra": [*map(number, LITERALS)],
    }


async def test_an_optional_decimal_reaches_the_agent_with_its_digits(page, stack, gateway):
    got = []

    @agent(owner="a")
    async def reader(payment: Payment) -> None:
        got.append(payment)

    await stack.serve(reader)
    await visit(page, gateway, "contracts/payment")
    await page.get_by_label("Kind of Part").select_option(label="Part")
    for field, text in {"Account": "9007199254740993", "Price": "12.50", "Rate": "0.10", "Weight": "3.0"}.items():
        await page.get_by_label(field, exact=True).fill(text)
    await page.get_by_label("Tip").fill("99999999999999.99")
    await page.get_by_role("button", name="Publish").click()
    await until(lambda: got)
    assert (got[0].account, str(got[0].price), str(got[0].tip)) == (2**53 + 1, "12.50", "99999999999999.99")


async def test_defaults_limits_and_choices_keep_their_digits(page, stack, gateway):
    fields = """{
        "account": {"type": "integer", "default": 9007199254740993},
        "fee": {"type": ["number", "null"], "default": 12.50, "maximum": 99999999999999.99},
        "steps": {"type": "array", "items": {"type": "number"}, "default": [12.50]},
        "size": {"type": "number", "enum": [1.0, 2.50]},
        "plan": {"anyOf": [
            {"title": "Old", "properties": {"id": {"const": 9007199254740992}}},
            {"title": "New", "properties": {"id": {"const": 9007199254740993}}}
        ]}
    }"""
    await open_case(page, stack, gateway, '{"size": 1, "plan": {"id": 9007199254740993}}', fields)
    hints = {"Account": "A whole number, 9007199254740993", "Fee": "At most 99999999999999.99, 12.50"}
    for field, words in hints.items():
        await expect(page.get_by_label(field)).to_have_accessible_description(f"{words} if left empty.")
    await page.get_by_role("button", name="Fill in what the agent found").click()
    await expect(page.get_by_label("Size").locator("option:checked")).to_have_text("1.0")
    await expect(page.get_by_label("Kind of Plan").locator("option:checked")).to_have_text("New")
    await page.get_by_label("Size").select_option(label="2.50")
    await page.get_by_label("Fee").fill("1")
    await page.get_by_label("Fee").clear()
    assert (await sent_by(page, "Send the answer"))["result"] == {
        "steps": [number("12.50")],
        "size": number("2.50"),
        "plan": {"id": number("9007199254740993")},
    }


async def test_a_run_shows_numbers_as_they_were_sent(any_page, stack, gateway, provider):
    page = any_page

    def refund(amounts: str) -> str:
        """Pays money back."""
        return "done"

    @agent(owner="a", errors=[Doubt])
    async def clerk(ask: Ask, ctx: Context) -> Answer:
        await ctx.llm.ask("Refund it.", tools=[Tool(refund)])
        raise Doubt

    def change(text):
        """The gateway's own measures get literals that JavaScript would write differently, and must still work."""
        text = re.sub(r'"duration": ?[\d.e-]+', '"duration":2.0', re.sub(r'"cost": ?null', '"cost":1e-05', text))
        return text.replace('"FOUND"', LIST)

    provider.in_turn(calls("refund", {"amounts": "FOUND"}), says("paid"))
    await stack.serve(clerk)
    await settled(run := await stack.mesh.publish(Ask(text="FOUND"), metadata={"amounts": "FOUND"}))
    await rewrite(page, r"/api/runs/", change)
    await visit(page, gateway, f"runs/{run.id}")
    for folded in ("Metadata", "Tool refund"):
        await page.get_by_text(folded, exact=True).click()
    # The metadata, the error's detail and the tool's arguments come in the stream, and the input comes apart from it.
    await expect(page.locator("pre", has_text=", ".join(LITERALS))).to_have_count(4)
    await expect(page.get_by_role("region", name="Step")).to_contain_text(re.compile(r"2\.0 s .* costing 0\.0000100"))
    await page.unroute_all(behavior="ignoreErrors")


async def test_bytes_get_a_text_box_in_either_shape(page, stack, gateway):
    text = {"type": "string", "format": "binary"}
    coded = {
        "type": "object",
        "properties": {"base64": {"type": "string"}},
        "required": ["base64"],
        "additionalProperties": False,
    }
    either, null = {"anyOf": [text, coded]}, {"type": "null"}
    fields = {
        "plain": text,
        "either": either,
        "nested": {"anyOf": [either, null]},
        "flat": {"anyOf": [text, coded, null]},
    }
    await open_case(page, stack, gateway, '{"found": {"base64": "/w=="}}', json.dumps(fields | {"found": either}))
    await page.get_by_role("button", name="Fill in what the agent found").click()
    for field in fields:
        await expect(page.get_by_label(field)).to_have_attribute("type", "text")
        await page.get_by_label(field).fill("12.50")
    result = (await sent_by(page, "Send the answer"))["result"]
    assert result == dict.fromkeys(fields, "12.50") | {"found": {"base64": "/w=="}}
