"""Calling an agent with the wrong event is a type error, and the right one gives the agent's output type."""

import re
import sys
from pathlib import Path

import pytest

from support import ROOT, run_command

SAMPLE = Path(__file__).with_name("typed_calls.py")


@pytest.mark.soak
@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
async def test_a_type_checker_flags_the_wrong_calls_and_no_others(checker):
    wrong = {number for number, line in enumerate(SAMPLE.read_text().splitlines(), 1) if line.endswith("  # wrong")}

    done = await run_command(sys.executable, "-m", *checker, SAMPLE, cwd=ROOT)

    assert {int(line) for line in re.findall(r"typed_calls\.py:(\d+):.* error:", done.out)} == wrong, done
