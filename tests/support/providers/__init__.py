"""A loopback mock of each language-model provider, which speaks its wire format and refuses what it refuses.

    async with providers.serving("anthropic") as mock:
        mock.in_turn(calls(("weather", {"city": "Oslo"})), says("It is sunny."))

Each module names the documentation that it follows, and says where its mock is stricter than the provider. The
wording of most errors is not documented, so a test should not depend on it.
"""

import contextlib

from support import on_loopback
from support.providers.anthropic import Anthropic
from support.providers.chat import DeepSeek, GeminiCompatible, Vllm
from support.providers.gemini import Gemini
from support.providers.openai import OpenAI
from support.providers.shared import FAILURES, breaks_off, calls, fails, refuses, runs_out, says

__all__ = ["FAILURES", "NAMES", "breaks_off", "calls", "fails", "refuses", "runs_out", "says", "serving"]

_MOCKS = {
    "openai-chat": OpenAI,
    "openai-responses": OpenAI,
    "anthropic": Anthropic,
    "gemini": Gemini,
    "gemini-compatible": GeminiCompatible,
    "deepseek": DeepSeek,
    "vllm": Vllm,
}
NAMES = tuple(_MOCKS)


@contextlib.asynccontextmanager
async def serving(name):
    mock = _MOCKS[name]()
    async with on_loopback(mock.handle) as url:
        mock.url = url + mock.base
        yield mock
