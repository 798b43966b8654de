"""The console shows a run's undos and whom a step waits behind, and an announcement's link opens its case."""

from playwright.async_api import expect

from handfast import AgentError, Escalated, Undo, agent

from support import until
from support.events import Answer, Ask, Left
from support.gateway import ADMIN


class Declined(AgentError, code="DECLINED"): ...


async def test_an_undo_that_has_failed_is_answered_through_its_link(page, stack, gateway):
    links = []

    def release(ask: Ask, held: Left) -> None:
        raise Declined("the hotel refuses", retry_after=0)

    @agent(owner="hotels", undo=release, errors=[Declined])
    def hold(ask: Ask) -> Left:
        return Left(text="room 12")

    @agent(owner="payments", errors={Declined: Undo()})
    def pay(held: Left) -> Answer:
        raise Declined("the card has expired")

    @agent(owner="ops")
    def notify(case: Escalated) -> None:
        links.append(case.url)

    await stack.serve(hold, pay, notify, public_url=gateway.url)
    await stack.mesh.publish(Ask(), run_id="rome")
    await page.goto(f"{gateway.url}/#token={ADMIN}")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    await page.goto(f"{gateway.url}/#/runs/rome")
    await expect(page.get_by_text("undo of hold waits for a person in hotels")).to_be_visible()
    await page.goto((await until(lambda: links))[0])
    await expect(page.get_by_text("room 12")).to_be_visible()
    await page.get_by_role("button", name="I have undone it by hand").click()
    await until(lambda: stack.facts(agent="hold", label="_none"))


async def test_a_step_in_line_links_to_the_run_that_holds_its_value(page, stack, gateway):
    @agent(owner="accounts", ordered_by="text", errors=[Declined])
    def book(ask: Ask) -> Answer:
        raise Declined

    await stack.serve(book)
    for run_id in ("first", "second"):
        await stack.mesh.publish(Ask(), run_id=run_id)
    await page.goto(f"{gateway.url}/#token={ADMIN}")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    await page.goto(f"{gateway.url}/#/runs/second")
    await expect(page.get_by_role("link", name="Open that run")).to_be_visible()
    await page.get_by_role("link", name="Open that run").click()
    await expect(page.get_by_role("status", name="The run's status")).to_have_text("failed")
