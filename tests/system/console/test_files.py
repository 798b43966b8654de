"""The console takes a file in a form, and shows an attachment as a link that downloads it."""

from pathlib import Path

from playwright.async_api import expect

from handfast import AgentError, Blob, Escalate, Event, agent

from support import until
from support.attachments import PDF, Read
from support.gateway import ADMIN

NAME = "<img src=x onerror=alert(1)> claim.pdf"


class Submitted(Event, name="claim.submitted"):
    document: Blob
    photo: Blob | None = None
    pages: list[Blob] = []


class Illegible(AgentError, code="ILLEGIBLE"): ...


@agent(owner="a", errors={Illegible: Escalate("clerks")})
async def reader(submitted: Submitted) -> Read:
    raise Illegible


async def downloaded(page, name):
    async with page.expect_download() as saving:
        await page.get_by_role("link", name=name).click()
    download = await saving.value
    assert download.suggested_filename.endswith("claim.pdf")
    return Path(await download.path()).read_bytes()


async def test_a_file_is_published_downloaded_and_given_as_an_answer(page, stack, mesh, gateway):
    await stack.serve(reader)
    content = await PDF.read()
    await page.goto(f"{gateway.url}/#token={ADMIN}")
    await page.get_by_role("link", name="Contracts").click()
    await page.get_by_role("link", name="claim.submitted").click()
    await page.get_by_role("button", name="Publish").click()
    await expect(page.get_by_text("This is required")).to_be_visible()
    await page.get_by_label("Document").set_input_files(
        {"name": NAME, "mimeType": "application/pdf", "buffer": content}
    )
    await page.get_by_label("Photo").set_input_files({"name": "wrong", "mimeType": "image/png", "buffer": b"x"})
    await page.get_by_role("button", name="Take the file out of Photo").click()
    await page.get_by_role("button", name="Add to Pages").click()
    await page.get_by_label("Pages 1", exact=True).set_input_files({"name": "empty", "mimeType": "a/b", "buffer": b""})
    await page.get_by_role("button", name="Publish").click()
    await page.get_by_role("status").get_by_role("link").click()
    [case] = await until(mesh.inbox)
    run = mesh.run(case.run_id)
    assert await run.result(Submitted) == Submitted(document=Blob(content, NAME), pages=[Blob(b"", "empty", "a/b")])
    assert await downloaded(page, f"{NAME} (293 KB)") == content

    await page.get_by_role("button", name="Sign out").click()
    token = gateway.grant("clerk", "approver:clerks")["Authorization"].split()[1]
    await page.goto("about:blank")
    await page.goto(f"{gateway.url}/#token={token}")
    await page.get_by_role("link", name="reader asks clerks").click()
    assert await downloaded(page, f"{NAME} (293 KB)") == content
    await page.get_by_label("Document").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"typed"})
    await page.get_by_role("button", name="Send the answer").click()
    assert await (await run.result(Read, 30)).document.read() == b"typed"
