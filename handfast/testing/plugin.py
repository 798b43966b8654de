"""This module is the pytest plugin. Its fixtures are not async, so they work with any way of running async tests."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator

import pytest

from handfast.bus.server.binary import find_server
from handfast.bus.server.embedded import EmbeddedServer
from handfast.testing.sandbox import Sandbox


@pytest.fixture(scope="session")
def handfast_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """Start a nats-server that lasts for the test session, and provide its URL."""
    program = find_server(os.environ.get("HANDFAST_NATS_SERVER"), print)
    with EmbeddedServer(program, tmp_path_factory.mktemp("handfast")) as server:
        yield server.url


@pytest.fixture
def handfast_mesh(handfast_server: str) -> Callable[..., Sandbox]:
    """`async with handfast_mesh(agent, ...) as mesh:` serves the agents on a new, empty mesh."""
    return functools.partial(Sandbox, url=handfast_server)
