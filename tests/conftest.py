import gc
import math
import os
import uuid
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from handfast.bus import gauge
from handfast.bus.server.binary import RELEASE, find_server
from handfast.bus.server.embedded import EmbeddedServer

from support import Stack, openai_server
from support.gateway import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--nats-in-docker", action="store_true", help="start the shared server with testcontainers")
    parser.addoption("--older-nats", help="the path of a nats-server 2.12 or 2.14, for the tests that need one")


def pytest_collection_finish():
    """As in `handfast serve`, the garbage collector need not go through everything that has been imported."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


@pytest.fixture(scope="session")
def nats_program():
    return find_server(os.environ.get("HANDFAST_NATS_SERVER"), print)


@pytest.fixture(scope="session")
def older_nats_program(request):
    """Debian has no build of a supported version before 2.15."""
    return Path(request.config.getoption("--older-nats") or pytest.skip("needs --older-nats")).resolve()


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HANDFAST_", "OPENAI_", "OTEL_")) and name != "HANDFAST_NATS_SERVER":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def shared_url(request, tmp_path_factory):
    if request.config.getoption("--nats-in-docker"):
        from testcontainers.nats import NatsContainer

        with NatsContainer(f"nats:{RELEASE.removeprefix('v')}").with_command("--jetstream") as container:
            yield container.nats_uri()
    else:
        with EmbeddedServer(request.getfixturevalue("nats_program"), tmp_path_factory.mktemp("nats")) as server:
            yield server.url
            server.process.kill()  # Closing every test's streams in good order would take ten seconds.


@pytest.fixture
async def stack(shared_url, tmp_path):
    """A namespace of its own on the shared server."""
    async with Stack(tmp_path, url=shared_url, namespace=f"t{uuid.uuid4().hex[:10]}") as stack:
        yield stack


@pytest.fixture
def mesh(stack):
    return stack.mesh


@pytest.fixture
def server(nats_program, tmp_path):
    """A server for one test alone, which it may kill."""
    with EmbeddedServer(nats_program, tmp_path / "nats") as server:
        yield server


@pytest.fixture
async def own_stack(server, tmp_path):
    async with Stack(tmp_path, url=server.url) as stack:
        yield stack


@pytest.fixture
async def provider(monkeypatch):
    """A model's server on loopback, which this process and the ones that it starts are set to use."""
    async with openai_server.serving() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "key-0123456789")
        monkeypatch.setenv("HANDFAST_MODEL", "small")
        yield server


@pytest.fixture
async def gateway(stack):
    async with serving(stack) as client:
        yield client


@pytest.fixture
def unseen_limit(monkeypatch):
    """This process does not find a single server's limit, as it would not find a cluster's."""
    monkeypatch.setattr(gauge, "probe_the_servers_limit", mock.AsyncMock(return_value=math.inf))
