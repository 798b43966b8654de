"""Runs that put a customer's text in every place where a run can have any, for the tests of erasing."""

import base64
import contextlib

from handfast import AgentError, Blob, Context, Escalate, Event, agent

from support import settled, until

CUSTOMER = "Zx81-Quillon"


class Claim(Event, name="customer.claim"):
    how: str
    text: str
    file: Blob | None = None


class Assessed(Event, name="customer.assessed"):
    text: str
    file: Blob | None = None


class Unsure(AgentError, code="UNSURE"): ...


class Broken(AgentError, code="BROKEN"): ...


@agent(owner="a", errors={Unsure: Escalate("people"), Broken: []})
async def assess(claim: Claim, ctx: Context) -> Assessed:
    await ctx.once("copy", lambda: claim.text)
    if error := {"parked": Unsure, "decided": Unsure, "failed": Broken}.get(claim.how):
        raise error(f"about {claim.text}")
    return Assessed(text=claim.text, file=claim.file and Blob(await claim.file.read() + b"!", name=claim.text))


AGENTS = [assess]


async def publish_for(mesh, name):
    """The name is in the runs' ids, labels, metadata, data, attachments, errors and a decision."""
    claims = [Claim(how=how, text=name) for how in ("plain", "parked", "decided", "failed")]
    claims.append(Claim(how="attached", text=name, file=Blob(name.encode() * 20_000, name=name)))
    claims.append(Claim(how="large", text=name * 20_000))
    runs = []
    for claim in claims:
        for _ in range(2):  # A publisher may send an event twice.
            options = {"labels": {"customer": name}, "metadata": {"who": name * (1 + 500 * (claim.how == "large"))}}
            run = await mesh.publish(claim, run_id=f"{name}-{claim.how}", token_budget=10, **options)
        runs.append(run)
        if claim.how in ("parked", "decided"):
            [case] = await until(lambda run=run: mesh.inbox(run_id=run.id))
        if claim.how == "decided":
            await mesh.decide(case.id, result=Assessed(text=name), reason=name)
        if claim.how != "parked":
            await settled(run)
        await mesh.index.catch_up(longest_tail=0)
    return runs


def files_with(folder, text):
    """An object's name, which begins with its run's id, is in Base64 in a subject."""
    forms = [text.encode(), base64.urlsafe_b64encode(text.encode()[:9])]
    found = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            if any(form in data for form in forms):
                found.append(str(path.relative_to(folder)))
    return found
