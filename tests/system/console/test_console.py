"""The console, in Chromium."""

import asyncio
import re
from datetime import date
from decimal import Decimal
from typing import Literal

from aiohttp import web
from playwright.async_api import expect
from pydantic import BaseModel, Field, NaiveDatetime

from handfast import AgentError, Breaker, Context, Escalate, Event, Flow, Rename, agent
from handfast.llm import Tool

from support import identity, on_loopback, settled, until
from support.events import Answer, Ask, Left, Right
from support.gateway import ADMIN, serving
from support.openai_server import calls, says

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>bold</b>'


class Line(BaseModel):
    item: str
    count: int = Field(gt=0)


class Offer(Event, name="offer.made"):
    tier: Literal["silver", "gold"]
    percent: int = Field(le=50)
    account: int
    price: Decimal
    urgent: bool
    until: date | None
    lines: list[Line]
    note: str = "none"


class Unsure(AgentError, code="UNSURE"):
    tier: str = "gold"


class Down(AgentError, code="DOWN"): ...


@agent(owner="finance", errors={Unsure: Escalate("finance")})
async def offer(ask: Ask) -> Offer:
    raise Unsure(ask.text)


async def sign_in(page, gateway, place="", headers=None):
    token = headers["Authorization"].split()[1] if headers else ADMIN
    await page.goto(f"{gateway.url}/#token={token}")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    assert token not in page.url
    await page.goto(f"{gateway.url}/#/{place}")


def status(page):
    return page.get_by_role("status", name="The run's status")


async def test_signing_in_and_out(page, gateway):
    await page.goto(f"{gateway.url}/#/runs")
    for token, shown in (("wrong", "The token is not valid"), (ADMIN, "There are no runs yet")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
    await page.get_by_role("button", name="Sign out").click()
    await page.reload()
    await expect(page.get_by_label("Token")).to_be_visible()


async def test_signing_in_at_an_identity_provider(page, stack):
    async with identity.serving() as idp, serving(stack, oidc_issuer=idp.url, oidc_client_id="console") as gateway:
        idp.claims = {"email": "approver@example.com", "email_verified": True, "roles": ["handfast:approver:finance"]}
        await page.goto(f"{gateway.url}/?state=forged&code=theirs")
        await expect(page.get_by_text("did not begin in this tab")).to_be_visible()
        idp.claims["nonce"] = "of another sign-in"
        await page.get_by_role("button", name="Sign in with your organisation").click()
        await expect(page.get_by_text("token is for another sign-in")).to_be_visible()
        del idp.claims["nonce"]
        await page.get_by_role("button", name="Sign in with your organisation").click()
        await expect(page.get_by_text("approver@example.com")).to_be_visible()
        await expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Inbox"])


async def test_another_sites_page_cannot_act_through_a_signed_in_browser(page, stack, gateway):

    await stack.register(offer)
    await sign_in(page, gateway)
    target = f"{gateway.url}/api/events/test.ask"

    async def elsewhere(_):
        return web.Response(text=f'<form method=post enctype=text/plain action="{target}">', content_type="text/html")

    async with on_loopback(elsewhere) as url:
        await page.goto(url)
        send = "url => fetch(url, {method: 'POST', body: '{}', mode: 'no-cors', credentials: 'include'}).catch(String)"
        await page.evaluate(send, target)
        await page.evaluate("document.forms[0].submit()")
        await expect(page.get_by_text("this needs a token")).to_be_visible()
    assert await stack.facts() == []


async def test_watching_a_run_finish_with_its_text_shown_as_text(page, stack, gateway, provider):
    start, finish = asyncio.Event(), asyncio.Event()

    @agent(owner="a")
    async def talker(ask: Ask, ctx: Context) -> Answer:
        await start.wait()
        said = await ctx.llm.ask(ask.text)
        await finish.wait()
        return Answer(text=said)

    provider.answer = lambda _: says(f"Thinking of {MARKUP}")
    await stack.serve(talker)
    await sign_in(page, gateway, "runs")
    await stack.mesh.publish(Ask(text=MARKUP), run_id=f"a/b {MARKUP}", metadata={MARKUP: MARKUP})
    await page.get_by_role("link", name=f"a/b {MARKUP}").click()
    await expect(status(page)).to_have_text("waiting")
    step = page.get_by_role("region", name="Step")
    await expect(step).to_contain_text("<script>alert(2)</script>")
    start.set()
    await expect(step).to_contain_text(f"Thinking of {MARKUP}")
    await expect(status(page)).to_have_text("waiting")
    finish.set()
    await expect(status(page)).to_have_text("completed")
    await expect(step).to_contain_text("Output: test.answer v1")
    await expect(step).to_contain_text("10 tokens in, 5 out")
    await expect(page.get_by_role("region", name="Graph of the run")).to_contain_text("test.answer")
    assert await page.locator("main :is(img, script, b)").count() == 0


async def test_answering_an_escalation_through_the_form_on_a_phone(page, stack, gateway):
    await stack.serve(offer)
    run = await stack.mesh.publish(Ask(text=MARKUP))
    await page.set_viewport_size({"width": 360, "height": 700})
    await sign_in(page, gateway, headers=gateway.grant("the approver", "approver:finance"))
    await page.get_by_role("link", name="offer asks finance").click()
    await expect(page.get_by_role("region", name="What it was given")).to_contain_text(MARKUP)
    await page.get_by_role("button", name="Fill in what the agent found").click()
    await page.get_by_label("Percent").fill("70")
    await page.get_by_label("Account").fill("9007199254740993")
    await page.get_by_label("Price").fill("10.10")
    await page.get_by_role("button", name="Add to Lines").click()
    await page.get_by_label("Item").fill("seats")
    await page.get_by_label("Count", exact=True).fill("many")
    await page.get_by_role("button", name="Send the answer").click()
    for field, words in (("Percent", "maximum of 50"), ("Urgent", "required"), ("Count", "must be a whole number")):
        await expect(page.get_by_label(field, exact=True)).to_have_accessible_description(re.compile(words))
        await expect(page.get_by_label(field, exact=True)).to_have_attribute("aria-invalid", "true")
    await expect(page.get_by_label("Percent")).to_be_focused()
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    assert await page.locator("main :is(img, script, b)").count() == 0
    await page.get_by_label("Percent").fill("12")
    await page.get_by_label("Urgent").select_option("No")
    await page.get_by_label("Count", exact=True).fill("3")
    await page.get_by_role("button", name="Send the answer").click()
    await expect(page.get_by_text("recorded as that of the approver")).to_be_visible()
    lines = [Line(item="seats", count=3)]
    made = Offer(
        tier="gold", percent=12, account=2**53 + 1, price=Decimal("10.10"), urgent=False, until=None, lines=lines
    )
    assert await run.result(Offer) == made
    assert (await run.show()).steps[0].answered_by == "the approver"


async def test_the_form_sends_only_what_it_shows(page, stack, gateway):
    class Card(BaseModel):
        kind: Literal["card"]
        number: str

    class Bank(BaseModel):
        kind: Literal["bank"]
        iban: str

    class Payout(Event, name="payout"):
        pay: Card | Bank
        at: NaiveDatetime
        fee: Line | None = Line(item="fee", count=5)
        notify: list[str] = ["all-staff"]
        reviewers: list[str] = Field(default_factory=lambda: ["legal"])
        rate: float
        cap: float | Literal["auto"]
        price: Decimal

    class Doubt(AgentError, code="DOUBT"):
        pay: Bank

    @agent(owner="a", errors={Doubt: Escalate("finance")})
    async def payer(ask: Ask) -> Payout:
        raise Doubt(pay=Bank(kind="bank", iban="XX1"))

    await stack.serve(payer)
    run = await stack.mesh.publish(Ask())
    await sign_in(page, gateway, f"inbox/{(await until(stack.mesh.inbox))[0].id}")
    await page.get_by_role("button", name="Fill in what the agent found").click()
    await expect(page.get_by_label("Iban")).to_have_value("XX1")
    await expect(page.get_by_label("Notify 1", exact=True)).to_have_value("all-staff")
    await expect(page.get_by_role("group", name="Reviewers")).to_contain_text("gets the agent's own default")
    await page.get_by_role("button", name="Remove Notify 1").click()
    await page.get_by_role("button", name="Leave out").click()
    await page.get_by_label("At", exact=True).fill("2030-01-02T09:00")
    await page.get_by_label("Kind of Pay").select_option(label="Card")
    await page.get_by_role("button", name="Send the answer").click()
    await expect(page.get_by_label("Number")).to_be_focused()
    await page.keyboard.type("42")
    for field, typed in (("Rate", ".5"), ("Cap", "auto"), ("Price", "10,50")):
        await page.get_by_label(field, exact=True).fill(typed)
    await page.get_by_role("button", name="Send the answer").click()
    await expect(page.get_by_label("Price")).to_have_accessible_description(re.compile("must be a number"))
    await page.get_by_label("Price").fill("10.50")
    await page.get_by_role("button", name="Send the answer").click()
    assert await run.result(Payout) == Payout(
        pay=Card(kind="card", number="42"),
        at="2030-01-02T09:00",
        fee=None,
        notify=[],
        rate=0.5,
        cap="auto",
        price="10.50",
    )


async def test_declining_a_flows_approval_is_an_answer(page, stack, gateway):
    route = Flow("route", owner="a", input=Left, output=Right)
    asked = route.approval("ask", "finance", question="Pay it?")
    route.edge(asked, route.output("end", {"text": "{{ask.output.approved ? 'paid' : 'held'}}"}))
    await stack.serve(route)
    run = await stack.mesh.publish(Left())
    await sign_in(page, gateway, f"runs/{run.id}")
    await expect(page.get_by_text("its node ask, which waits for a person in finance").first).to_be_visible()
    await page.goto(f"{gateway.url}/#/inbox/{(await until(stack.mesh.inbox))[0].id}")
    await page.get_by_role("button", name="Decline").click()
    assert await run.result(Right) == Right(text="held")


async def test_approving_a_tool_call_and_coming_too_late(page, stack, gateway, provider):
    def refund(cents: int) -> str:
        """Pays money back."""
        return "done"

    @agent(owner="a")
    async def clerk(ask: Ask, ctx: Context) -> Answer:
        return Answer(text=await ctx.llm.ask(ask.text, tools=[Tool(refund, approval=Escalate("finance"))]))

    provider.in_turn(calls("refund", {"cents": 4200}), says("paid"))
    await stack.serve(clerk)
    run = await stack.mesh.publish(Ask())
    await sign_in(page, gateway, f"runs/{run.id}")
    await page.get_by_role("link", name="Open the case").click()
    await expect(page.get_by_role("region", name="What the agent found")).to_contain_text("4200")
    await page.get_by_role("button", name="Approve").click()
    assert (await run.result(Answer)).text == "paid"
    await page.reload()
    await expect(page.get_by_role("alert")).to_contain_text("already decided by administrator")


async def tab_to(page, locator):
    await expect(locator).to_be_visible()
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await locator.evaluate("element => element === document.activeElement"):
            return await page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reaches {locator}")


async def test_redriving_a_failure_by_keyboard(page, stack, gateway):
    down = [True]

    @agent(owner="a", errors=[Down])
    async def flaky(ask: Ask) -> Answer:
        if down:
            raise Down(MARKUP)
        return Answer()

    await stack.serve(flaky)
    await settled(run := await stack.mesh.publish(Ask(), run_id="broken"))
    await sign_in(page, gateway, headers=gateway.grant("the operator", "operator"))
    await tab_to(page, page.get_by_role("link", name="Runs"))
    await tab_to(page, page.get_by_role("link", name="broken"))
    await expect(page.get_by_text(f"flaky failed with DOWN: {MARKUP}")).to_be_visible()
    down.clear()
    await tab_to(page, page.get_by_role("button", name="Redrive…"))
    await expect(page.get_by_label("Reason")).to_be_focused()
    await page.keyboard.type("it is mended\n")
    await expect(status(page)).to_have_text("completed")
    await expect(page.get_by_text("the operator redrove it: it is mended")).to_be_visible()
    assert (await run.show()).status == "completed"


async def test_the_map_shows_what_is_wrong_and_a_stuck_run_can_be_cancelled(page, stack, gateway):
    @agent(owner="b", errors=[Down], breaker=Breaker(1, on=[Down]))
    async def tripped(left: Left) -> None:
        raise Down

    await stack.serve(tripped)
    await stack.register(offer)
    await sign_in(page, gateway)
    drawn = page.get_by_role("region", name="Map of the mesh")
    await expect(drawn).to_contain_text("team btripped1 replica")
    await stack.mesh.publish(Left())
    run = await stack.mesh.publish(Ask())
    await expect(drawn).to_contain_text("trippedbreaker open")
    await expect(drawn).to_contain_text("offerno replica alive · backlog 1")
    colours = set()
    for theme in ("Light", "Dark"):
        await page.get_by_label("Colours").select_option(theme)
        colours.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    await page.goto(f"{gateway.url}/#/runs/{run.id}")
    await expect(page.get_by_text("None of its replicas is alive")).to_be_visible()
    await page.get_by_role("button", name="Cancel…").click()
    await page.get_by_role("button", name="Cancel the run").click()
    await expect(status(page)).to_have_text("cancelled")


async def test_contracts_a_test_event_and_a_flows_path(page, stack, gateway):
    class Newer(Event, name="test.right", version=2, changes={2: [Rename("text", "words")]}):
        words: str = ""

    @agent(owner="readers")
    async def reader(right: Newer) -> None: ...

    route = Flow("route", owner="a", input=Left, output=Right)
    first = route.transform("first", {"text": "{{input.text}}"})
    route.edge(first, route.output("short", {"text": "s"}), condition="size(input.text) < 3")
    route.edge(first, route.output("long", {"text": "l"}), default=True)

    @agent(owner="a")
    async def echo(left: Left) -> Right:
        return Right()

    await stack.serve(reader, echo, route)
    await sign_in(page, gateway, "contracts/test.right")
    for words in ("reader (team readers)", "Rename", "absent"):
        await expect(page.get_by_role("region", name="Version 2")).to_contain_text(words)
    await page.get_by_role("link", name="test.left").click()
    await page.get_by_label("Text").fill("hello")
    await page.get_by_role("button", name="Publish").click()
    await page.get_by_role("status").get_by_role("link").click()
    await page.get_by_role("link", name="route, completed").last.click()
    await expect(page.get_by_role("region", name="Path of the flow")).to_contain_text("shortnot reached")
    await expect(page.get_by_role("region", name="Path of the flow")).to_contain_text("longcompleted")


async def test_a_flows_rounds_and_items_are_named(page, stack, gateway):
    @agent(owner="a", subscribe=False)
    async def echo(left: Left) -> Right:
        return Right(text=left.text)

    polish = Flow("polish", owner="a", input=Ask, output=Answer, max_steps=20)
    start = polish.transform("start", {"words": ["a", "b"]})
    body = {"type": "agent", "params": {"agent": "echo", "input": {"text": "{{item}}"}}}
    each = polish.loop("each", "{{start.output.words}}", body)
    count = polish.transform("count", {"n": "{{ran.count ? 2 : 1}}"})
    polish.chain(start, each, count)
    polish.edge(count, each, condition="count.output.n < 2")
    polish.edge(count, polish.output("done", {"text": "{{each.output[1].text}}"}), default=True)
    await stack.serve(echo, polish)
    await settled(await stack.mesh.publish(Ask(), run_id="twice"))
    await sign_in(page, gateway, "runs/twice")
    await page.get_by_role("link", name="polish, completed").last.click()
    await expect(page.get_by_text("count, round 2 to done")).to_be_visible()
    await page.get_by_text("each, round 2, item 1: completed").click()
    await expect(page.locator("details[open]").last).to_contain_text('"text": "b"')


async def test_the_demo_stays_open_with_live_traffic(page, stack):
    demo = stack.start("demo", "--console", "--port", 0, tokens_file=(tokens := stack.folder / "tokens.json"))
    url = (await until(lambda: re.search(r"(http\S+)\. To sign in", demo.log.read_text())))[1]
    await page.goto(
        (await stack.cli("token", "me", "--role=admin", "--json", tokens_file=tokens, public_url=url)).json["link"]
    )
    await expect(page.get_by_text("6 teams")).to_be_visible()
    await page.get_by_role("link", name="Inbox").click()
    await expect(page.get_by_role("link", name="finance asks finance").first).to_be_visible()
    demo.terminate()
    await until(lambda: demo.poll() is not None)
    assert "Traceback" not in demo.log.read_text()
