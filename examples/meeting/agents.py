"""From meeting notes to a proposal that has been sent and recorded.

    handfast dev examples/meeting/agents.py
    handfast publish meeting.held examples/meeting/notes.json --wait crm.updated --token-budget 20000

It needs a model (HANDFAST_MODEL, OPENAI_API_KEY), and SMTP_HOST, SMTP_PORT, CHAT_WEBHOOK_URL and CRM_URL.
"""

import html
import os
import smtplib
from email.message import EmailMessage
from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel, Field

from handfast import AgentError, Context, Escalate, Event, Fallback, Retry, agent, join, prompt
from handfast.contracts.errors import BudgetExceeded, LlmRefused


class MeetingHeld(Event, name="meeting.held"):
    account: str = Field(pattern=r"^[A-Za-z0-9-]+$")
    contact: str = Field(pattern=r"^[^@\s,;]+@[^@\s,;]+$")
    notes: str


class DecisionMaker(BaseModel):
    role: str
    concern: str


class Needs(Event, name="meeting.understood"):
    pain_points: list[str]
    budget: int | None = Field(description="Yearly, if one was named")
    decision_makers: list[DecisionMaker]


class Draft(BaseModel):
    subject: str = Field(pattern=r"^[^\r\n]+$")
    body: str


class Proposal(Event, name="proposal.drafted"):
    to: str
    draft: Draft


class Sent(Event, name="proposal.sent"):
    channel: Literal["email", "chat"]


class Recorded(Event, name="crm.updated"):
    account: str
    channel: str


class MailDown(AgentError, code="MAIL_DOWN"): ...


TO_A_PERSON = dict.fromkeys([LlmRefused, BudgetExceeded], Escalate(to="sales", within=4 * 3600))


@prompt(
    "List the customer's pain points, budget and decision makers, from these meeting notes:\n\n{notes}",
    owner="sales",
    errors=TO_A_PERSON,
)
def understand(meeting: MeetingHeld) -> Needs:
    """Extracts what the customer needs."""


@agent(owner="sales", errors=TO_A_PERSON, reads=[MeetingHeld])
async def propose(needs: Needs, ctx: Context) -> Proposal:
    """Drafts a proposal. The address comes from the meeting, never from the model."""
    meeting = await ctx.get(MeetingHeld)
    draft = await ctx.llm.ask(
        needs.model_dump_json(), system="Write a short sales proposal that answers these needs.", output=Draft
    )
    return Proposal(to=meeting.contact, draft=draft)


@agent(owner="messaging", errors={MailDown: [Retry(attempts=2, delay=0.5), Fallback("post_to_chat")]})
def send_email(proposal: Proposal, ctx: Context) -> Sent:
    def send() -> None:
        mail = EmailMessage()
        mail["From"], mail["To"], mail["Subject"] = "sales@example.com", proposal.to, proposal.draft.subject
        mail["Message-ID"] = f"<{ctx.idempotency_key}@example.com>"
        mail.set_content(proposal.draft.body)
        try:
            with smtplib.SMTP(os.environ["SMTP_HOST"], int(os.environ["SMTP_PORT"]), timeout=30) as smtp:
                smtp.send_message(mail)
        except OSError as error:
            raise MailDown(type(error).__name__) from None

    ctx.wait(ctx.once("send", send))
    return Sent(channel="email")


@agent(owner="messaging", subscribe=False)
async def post_to_chat(proposal: Proposal, ctx: Context) -> Sent:
    text = f"Please send this to {proposal.to} by hand.\n{proposal.draft.subject}\n\n{proposal.draft.body}"
    await ctx.http.post(os.environ["CHAT_WEBHOOK_URL"], json={"text": html.escape(text, quote=False)})
    return Sent(channel="chat")


@join(owner="crm", deadline=24 * 3600)
async def update_crm(meeting: MeetingHeld, needs: Needs, sent: Sent, ctx: Context) -> Recorded:
    url = f"{os.environ['CRM_URL']}/accounts/{quote(meeting.account, safe='')}"
    await ctx.http.patch(url, json={**needs.model_dump(), "proposal_sent_by": sent.channel})
    return Recorded(account=meeting.account, channel=sent.channel)
