"""Tells a chat channel whenever a step waits for a person: `WEBHOOK_URL=... handfast serve examples/webhook.py`."""

import html
import json
import os
import urllib.error
import urllib.request

from handfast import AgentError, Context, Escalated, Retry, agent

WEBHOOK_URL = os.environ["WEBHOOK_URL"]


class ChatDown(AgentError, code="CHAT_DOWN"): ...


class ChatRefused(AgentError, code="CHAT_REFUSED"):
    status: int


@agent(owner="platform", timeout=30, errors={ChatDown: Retry(attempts=10, delay=1), ChatRefused: []})
def notify_chat(escalation: Escalated, ctx: Context) -> None:
    """Posts each escalation to a webhook."""
    text = (
        f"{'Reminder: ' if escalation.reminder else ''}"
        f"{escalation.agent} needs somebody from {escalation.to}: {escalation.code}, {escalation.reason}\n"
        f"{escalation.url}\nhandfast inbox {escalation.id}"
    )
    request = urllib.request.Request(
        WEBHOOK_URL,
        # Chat services read <...> as links and mentions, and the reason may quote a customer.
        data=json.dumps({"text": html.escape(text, quote=False)}).encode(),
        headers={"Content-Type": "application/json", "Idempotency-Key": ctx.idempotency_key},
    )
    # The URL is a secret, so no error below quotes it.
    try:
        urllib.request.urlopen(request, timeout=10).close()
    except urllib.error.HTTPError as error:
        if error.code != 429 and error.code < 500:
            raise ChatRefused(status=error.code) from None
        wait = error.headers.get("Retry-After", "")
        raise ChatDown(f"HTTP {error.code}", retry_after=int(wait) if wait.isdecimal() else None) from None
    except OSError as error:
        raise ChatDown(type(error).__name__) from None
