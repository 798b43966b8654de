"""The manual's examples run, and print what the manual says."""

import re
import shlex
import sysconfig

import pytest
from aiohttp import web

from handfast.cli.commands import COMMANDS
from handfast.contracts.errors import BUILT_IN
from handfast.gateway.settings import GatewaySettings
from handfast.settings import Settings

from support import ROOT, free_port, run_command, until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def with_examples():
    """Each command is a process, so only the pages that a new user reads first are in `make test`."""
    for page in (page for page in PAGES if "```console" in page.read_text()):
        is_first = page.name in ("README.md", "tutorial.md", "agents.md", "testing.md")
        yield pytest.param(page, id=page.name, marks=() if is_first else pytest.mark.soak)


@pytest.mark.parametrize("page", list(with_examples()))
async def test_the_examples_on_a_page(stack, page, provider):
    choice = {"index": 0, "message": {"role": "assistant", "content": "hello"}, "finish_reason": "stop"}
    completion = {"id": "1", "object": "chat.completion", "created": 1, "model": "small", "choices": [choice]}
    provider.answer = lambda _: lambda _: web.json_response(completion)
    environment = stack.environment()
    environment["PATH"] = f"{sysconfig.get_path('scripts')}:{environment['PATH']}"
    port = str(free_port())
    for language, text in ((language, text.replace("8080", port)) for language, text in blocks(page)):
        if language == "python" or (language == "yaml" and text.startswith("# ") and ".yaml\n" in text):
            path = stack.folder / re.match(r"# (\S+\.(py|yaml))\n", text)[1]
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text * (language == "console"), re.MULTILINE):
            if command.endswith("# leave this running"):
                log = stack.start(*shlex.split(command, comments=True)[1:], cwd=stack.folder).log
                ready = "The gateway is at" if " gateway" in command else "serving"
                await until(lambda log=log, ready=ready: ready in log.read_text())
                continue
            done = await run_command("bash", "-c", f"exec 2>&1; {command}", env=environment, cwd=stack.folder)
            assert (done.status != 0) == ("error: " in expected), done.out
            shown = re.sub(r"[ \t]+", " ", done.out)
            for line in expected.splitlines():
                pattern = ".*".join(map(re.escape, re.sub(" +", " ", line).split("…")))
                assert re.search(pattern, shown), f"{command} did not print {line!r}:\n{done.out}"


def test_every_setting_command_and_code_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    wanted = [f"`{name.upper()}`" for name in Settings.model_fields | GatewaySettings.model_fields] + [
        f"`{code}`" for code in BUILT_IN
    ]
    wanted += [f"`handfast {name}" for name in COMMANDS]
    assert [name for name in wanted if name not in manual] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / (target or page.name)).read_text(errors="replace")
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall("^#.*", text, re.MULTILINE)]
            assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (page.name, anchor)
