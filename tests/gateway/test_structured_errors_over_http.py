"""Field problems and the mark of an exception travel from an agent to the gateway's answer."""

from pydantic import field_validator, model_validator

from handfast import AgentError, Escalate, Event, Fallback, agent

from support import until
from support.events import Ask
from support.gateway import serving


class Down(AgentError, code="DOWN"):
    tries: int = 1


class Verdict(Event, name="test.verdict"):
    amounts: dict[str, int]

    @field_validator("amounts")
    @classmethod
    def refuse(cls, amounts):
        raise ValueError("since v2: too much; hint: ask for less")


async def test_a_refused_answer_names_its_fields_whatever_the_words(stack):
    @agent(owner="a", errors={Down: Escalate("people")})
    async def judge(ask: Ask) -> Verdict:
        raise Down("is (tries=2) enough?")

    await stack.serve(judge)
    await stack.mesh.publish(Ask())
    [case] = await until(stack.mesh.inbox)
    assert case.question == "is (tries=2) enough?"
    async with serving(stack) as gateway:

        async def errors(amounts):
            decision = {"action": "result", "result": {"amounts": amounts}}
            return (await gateway.post(f"/api/inbox/{case.id}/decide", json=decision)).json()["errors"]

        [wrong] = await errors({"a: b.c": "x"})
        assert (wrong["path"], wrong["kind"], wrong["expected"]) == (["amounts", "a: b.c"], "type", "integer")
        [refused] = await errors({})
        assert (refused["path"], refused["field"], refused["kind"]) == (["amounts"], "amounts", "invalid")
        assert refused["message"].endswith("since v2: too much; hint: ask for less")


async def test_a_publisher_is_told_a_reason_unless_it_quotes_an_exception(stack):
    class Fragile(Event, name="test.fragile"):
        @model_validator(mode="after")
        def look_up(self):
            raise ConnectionError("internals")

    @agent(owner="a", errors={Down: []}, subscribe=False)
    async def honest(ask: Ask) -> None:
        raise Down("the converter of currencies is down")

    @agent(owner="a", subscribe=False)
    async def spare(ask: Ask) -> Fragile:
        return Fragile.model_construct()

    @agent(owner="a", errors={Down: Fallback("spare")}, subscribe=False)
    async def first(ask: Ask) -> Fragile:
        raise Down("it is down")

    await stack.serve(honest, spare, first)
    async with serving(stack) as gateway:
        publisher = gateway.grant("shop", "publisher")
        assert "currencies" in (await gateway.post("/api/agents/honest/call", json={}, headers=publisher)).text
        for name in ("spare", "first"):
            assert "internals" in (await gateway.post(f"/api/agents/{name}/call", json={})).text
            hidden = await gateway.post(f"/api/agents/{name}/call", json={}, headers=publisher)
            assert hidden.status_code == 424
            assert "internals" not in hidden.text
