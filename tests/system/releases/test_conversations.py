"""A conversation that release 0.2.0 stored goes on, although it has none of what its provider wants back."""

import json

import pytest

from support import providers, settled
from support.providers import calls, says
from teams.talking import End, Start


@pytest.mark.parametrize("name", ["gemini-compatible", "deepseek"])
async def test_a_conversation_that_failed_on_its_second_turn_is_redriven(old, new, monkeypatch, name):
    async with providers.serving(name) as mock:
        settings = {"OPENAI_BASE_URL": mock.url, "OPENAI_API_KEY": mock.key, "HANDFAST_MODEL": mock.model}
        for variable, value in (settings | {"TEST_OPTIONS": "{}"}).items():
            monkeypatch.setenv(variable, value)
        mock.in_turn(calls(("act", {"step": 1})), says({"text": "finished"}))
        before = await old.spawn("teams.talking")
        run = await new.mesh.publish(Start())
        assert (await settled(run)).codes == ["LLM_BAD_REQUEST"]
        before.kill()
        await new.spawn("teams.talking")
        await new.mesh.redrive(run.id)
        assert (await run.result(End, timeout=60)).text == "finished"
    assert [note["step"] for note in new.notes("act")] == [1]
    assert "done" in json.dumps(mock.requests[1]["messages"])
    assert [(row.team, row.model, row.requests) for row in await new.mesh.usage()] == [("a", mock.model, 2)]
