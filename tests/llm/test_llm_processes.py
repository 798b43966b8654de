"""Model-backed agents as real processes, and the meeting example."""

import asyncio
import email
import json
import random

import pytest
from aiosmtpd.controller import Controller

from support import ROOT, free_port, settled, until
from support.events import Answer, Ask, Left
from support.openai_server import calls, error, says, serving


@pytest.mark.soak
async def test_an_agent_killed_in_its_third_turn_and_again_in_an_approval_repeats_nothing(stack, mesh, provider):
    provider.in_turn(
        calls("act", {"step": 1}),
        calls("act", {"step": 2}),
        lambda _: asyncio.Future(),
        calls("risky", {"step": 3}),
        says("finished"),
    )
    service = await stack.spawn("teams.thinking:looping", ack_wait=1)
    run = await mesh.publish(Ask())
    await until(lambda: len(provider.requests) == 3)
    service.kill()
    service = await stack.spawn("teams.thinking:looping", ack_wait=1)
    [case] = await until(mesh.inbox)
    service.kill()
    assert '"step": 3' in (await stack.cli("inbox", case.id)).out
    assert (await stack.cli("decide", case.id, "--approve")).status == 0
    await stack.spawn("teams.thinking:looping", ack_wait=1)
    assert (await run.result(Answer, timeout=60)).text == "finished"
    assert [len(request["messages"]) for request in provider.requests] == [1, 3, 5, 5, 7]
    assert [note["step"] for note in stack.notes()] == [1, 2, 3]
    assert 'risky({"step": 3}) → done' in (await stack.cli("show", run.id)).out


@pytest.mark.soak
async def test_three_processes_that_share_a_budget_never_overspend_it(stack, mesh, provider):
    chance, used, asked_by = random.Random(5), [], set()

    def answer(request):
        asked_by.add(request["messages"][0]["content"].split()[0])
        usage = (len(request["messages"][0]["content"]) + 8, chance.choice([1, request["max_tokens"]]))
        used.append(sum(usage))
        return says("a b", usage=usage, pause=chance.random() / 50)

    provider.answer = answer
    await asyncio.gather(*(stack.spawn(f"teams.thinking:{name}") for name in ("first", "second", "third")))
    for budget in (20_000, 3000, 500):
        used.clear()
        view = await settled(await mesh.publish(Left(), token_budget=budget))
        assert [step.code for step in view.steps] == ["BUDGET_EXCEEDED"] * 3
        assert budget - 200 < sum(used) <= budget
        assert view.usage.input_tokens + view.usage.output_tokens == sum(used)
        assert len(asked_by) >= 3


@pytest.mark.parametrize("mail_works", [True, False])
async def test_the_meeting_example(stack, provider, monkeypatch, request, mail_works):
    mails = []

    class Mailbox:
        async def handle_DATA(self, server, session, envelope):
            if not mail_works:
                return "451 Try later"
            mails.append(envelope)
            return "250 OK"

    smtp = Controller(Mailbox(), hostname="127.0.0.1", port=free_port(), ready_timeout=30)
    smtp.start()
    request.addfinalizer(smtp.stop)
    needs = {"pain_points": ["slow reports"], "budget": 40_000, "decision_makers": [{"role": "IT", "concern": "SSO"}]}
    provider.in_turn(says(needs), says({"subject": "Faster reports", "body": "We propose <b>this</b>."}))
    async with serving() as chat, serving() as crm:
        chat.answer = lambda _: error(200)
        crm.in_turn(error(503, retry_after="0"), error(200))
        addresses = {"SMTP_HOST": "127.0.0.1", "SMTP_PORT": smtp.port, "CHAT_WEBHOOK_URL": chat.url, "CRM_URL": crm.url}
        for name, value in addresses.items():
            monkeypatch.setenv(name, str(value))
        await stack.spawn(ROOT / "examples/meeting/agents.py")
        notes = ROOT / "examples/meeting/notes.json"
        done = await stack.cli("publish", "meeting.held", notes, "--wait", "crm.updated", "--token-budget", "20000")
    channel = "email" if mail_works else "chat"
    assert done.json == {"account": "acme", "channel": channel}
    assert json.loads(notes.read_text())["notes"] in provider.requests[0]["messages"][-1]["content"]
    assert (crm.raw[1].path, crm.requests[1]) == ("/accounts/acme", needs | {"proposal_sent_by": channel})
    sent = [(mail.rcpt_tos, email.message_from_bytes(mail.content)["Subject"]) for mail in mails]
    assert sent == [(["purchasing@example.com"], "Faster reports")] * mail_works
    assert ["&lt;b&gt;this" in post["text"] for post in chat.requests] == [True] * (not mail_works)
