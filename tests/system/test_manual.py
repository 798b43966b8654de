"""The manual's examples run, and print what the manual says. docs/contributing.md describes how a page is read."""

import os
import re
import shlex
import shutil
import signal
import sysconfig
import time

import pytest
from aiohttp import web

from handfast.cli.commands import COMMANDS
from handfast.contracts.errors import BUILT_IN
from handfast.gateway.settings import GatewaySettings
from handfast.settings import Settings

from support import ROOT, free_port, run_command, until
from support.manual import PAGES, Command, File, edited, steps

# These commands change nothing, so they may be repeated until the mesh has got as far as the page says.
READS_ONLY = re.compile(r"(handfast (agents|inbox|runs|show|versions)|cat|grep)( [^|;&>]*)?")
# An escalation's id or a token on a page stands for the one that the command really prints.
SAMPLE = re.compile(r"(\b[0-9a-f]{10}(?=@)|\bhf_[\w-]+)")


class Reader:
    """A reader follows a page in one folder, with a further terminal for each command that is left running."""

    def __init__(self, stack, patience=60):
        self.stack, self.patience = stack, patience
        self.environment = stack.environment()
        self.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), self.environment["PATH"]])
        self.running = {}
        self.real_values = {}

    async def follow(self, text):
        for step in steps(text.replace("8080", str(free_port()))):
            if isinstance(step, File):
                await self.save(step)
            elif step.comment == "leave this running":
                await self.start(step)
            elif step.comment == "stop it with Ctrl-C, and start it again":
                await self.interrupt(self.running[step.line])
                await self.start(step)
            else:
                await self.run(step)

    async def save(self, file):
        """Save a file, and wait until a `handfast dev` that serves it has reloaded it."""
        logs = [process.log for line, process in self.running.items() if line == f"handfast dev {file.name}"]
        await until(lambda: all("serving" in log.read_text().rpartition("reloading")[2] for log in logs))
        before = {log: log.read_text().count("serving") for log in logs}
        path = self.stack.folder / file.name
        path.parent.mkdir(exist_ok=True)
        path.write_text(file.text)
        await until(lambda: all(log.read_text().count("serving") > count for log, count in before.items()))

    async def start(self, command):
        # `env` takes a line's leading NAME=value words as a shell does, and then becomes the program itself.
        program = ["env", f"PATH={self.environment['PATH']}"]
        process = self.stack.start(*shlex.split(command.line), program=program, cwd=self.stack.folder)
        self.running[command.line] = process
        ready = "The gateway is at" if " gateway" in command.line else "serving"

        def has_started():
            log = process.log.read_text()
            assert process.poll() is None, log
            return ready in log and not self.missing(command.output, log)

        await until(has_started)

    async def interrupt(self, process):
        process.send_signal(signal.SIGINT)
        await until(lambda: process.poll() is not None)

    async def run(self, command):
        line = self.with_real_values(command.line)
        if exported := re.fullmatch(r"export (\w+)=(\S+)", line):
            self.environment[exported[1]] = exported[2]
            return
        give_up = time.monotonic() + (self.patience if READS_ONLY.fullmatch(line) else 0)
        while True:
            done = await run_command("bash", "-c", f"exec 2>&1; {line}", env=self.environment, cwd=self.stack.folder)
            problem = self.problem(command, done)
            if not problem:
                return
            assert time.monotonic() < give_up, f"{line} {problem}:\n{done.out}"

    def problem(self, command, done):
        if command.comment == "exits with 1":
            has_right_status = done.status == 1
        else:
            has_right_status = (done.status != 0) == any("error: " in line for line in command.output)
        if not has_right_status:
            return f"exited with {done.status}"
        missing = self.missing(command.output, done.out)
        return missing and f"did not print {missing!r}"

    def missing(self, expected, printed):
        """Return the first expected line that was not printed. If all were, remember the ids and tokens in them."""
        printed, values = re.sub(r"[ \t]+", " ", printed), {}
        for line in expected:
            parts = SAMPLE.split(re.sub(" +", " ", self.with_real_values(line)))
            samples = [part for part in parts[1::2] if part not in self.real_values.values()]
            pattern = "".join(
                SAMPLE.pattern if part in samples else ".*".join(map(re.escape, part.split("…"))) for part in parts
            )
            if not (found := re.search(pattern, printed)):
                return line
            values.update(zip(samples, found.groups(), strict=True))
        self.real_values |= values
        return None

    def with_real_values(self, line):
        return SAMPLE.sub(lambda sample: self.real_values.get(sample[0], sample[0]), line)


def with_examples():
    """Each command is a process, so only a few short pages are in `make test`."""
    for page in (page for page in PAGES if "```console" in page.read_text()):
        is_first = page.name in ("README.md", "agents.md")
        yield pytest.param(page, id=page.name, marks=() if is_first else pytest.mark.soak)


@pytest.mark.timeout(600)  # A long page starts some thirty processes, one after another.
@pytest.mark.parametrize("page", list(with_examples()))
async def test_the_examples_on_a_page(stack, page, provider):
    choice = {"index": 0, "message": {"role": "assistant", "content": "hello"}, "finish_reason": "stop"}
    completion = {"id": "1", "object": "chat.completion", "created": 1, "model": "small", "choices": [choice]}
    provider.answer = lambda _: lambda _: web.json_response(completion)

    await Reader(stack).follow(page.read_text())


@pytest.mark.soak
@pytest.mark.timeout(600)
async def test_the_walk_through_of_the_claims_example(stack):
    left_by_a_reader = shutil.ignore_patterns(".handfast", "*.db", "*.log")
    shutil.copytree(ROOT / "examples/claims", stack.folder, dirs_exist_ok=True, ignore=left_by_a_reader)
    text = (stack.folder / "README.md").read_text()

    await Reader(stack).follow(text.replace("8099", str(free_port())))


@pytest.mark.parametrize(
    ("transcript", "problem"),
    [
        ("$ echo yes\nno\n", "did not print 'no'"),
        ("$ false\n", "exited with 1"),
        ("$ true    # exits with 1\n", "exited with 0"),
        ("$ cat nothing.txt\nsomething\n", "exited with 1"),
        ("$ echo word@run\naaaaaaaaaa@run\n", "did not print"),
        ("$ echo bbbbbbbbbb@r\naaaaaaaaaa@r\n$ echo cccccccccc@r\naaaaaaaaaa@r\n", "did not print"),
    ],
)
async def test_a_page_that_is_wrong_fails(stack, transcript, problem):
    with pytest.raises(AssertionError, match=problem):
        await Reader(stack, patience=0).follow(f"```console\n{transcript}```\n")


@pytest.mark.parametrize(("diff", "places"), [("-c\n+d\n", 0), ("-a\n+d\n", 2)])
def test_an_edit_must_fit_exactly_one_place(diff, places):
    with pytest.raises(AssertionError, match=f"fits {places} places"):
        edited("# file.py\na\nb\na\n", diff)


def test_no_command_needs_a_shell_trick():
    trick = re.compile(r"\$\(|\|\||(^|[|;&] *)(until|while|for|sed|awk|cut|xargs|sleep)\b")
    commands = [(page.name, step) for page in PAGES for step in steps(page.read_text()) if isinstance(step, Command)]

    assert [(page, command.line) for page, command in commands if trick.search(command.line)] == []


def test_every_setting_command_and_code_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    wanted = [f"`{name.upper()}`" for name in Settings.model_fields | GatewaySettings.model_fields] + [
        f"`{code}`" for code in BUILT_IN
    ]
    wanted += [f"`handfast {name}" for name in COMMANDS]
    assert [name for name in wanted if name not in manual] == []


def test_every_link_leads_somewhere():
    for page in [*PAGES, ROOT / "examples/claims/README.md"]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / (target or page.name)).read_text(errors="replace")
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall("^#.*", text, re.MULTILINE)]
            assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (page.name, anchor)
