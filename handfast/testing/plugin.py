"""This module is the pytest plugin. Its fixtures are not async, so they work with any way of running async tests."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.testing.refusals import failing_if_swallowed
from handfast.testing.sandbox import Sandbox, SandboxFactory


@pytest.fixture(scope="session")
def handfast_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Start a nats-server that lasts for the test session, and provide its URL."""
    program = find_server(os.environ.get("HANDFAST_NATS_SERVER"), print)
    with EmbeddedServer(program, tmp_path_factory.mktemp("handfast")) as server:
        yield server.url


@pytest.fixture
def handfast_mesh(handfast_server: str) -> SandboxFactory:
    """`async with handfast_mesh(agent, ...) as mesh:` serves the agents on a new, empty mesh."""
    return functools.partial(Sandbox, url=handfast_server)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail a test in which the code under test has caught a test context's refusal."""
    function: Any = getattr(item, "function", None)
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return (yield)
    with failing_if_swallowed(code):
        return (yield)
