"""Each refusal of generated permissions, and the work that goes on under them, on three nodes with TLS."""

import contextlib

import pytest
from nodes import Cluster
from ops.test_refusals import *  # noqa: F403

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def servers(nats_program, tmp_path):
    @contextlib.asynccontextmanager
    async def start(users):
        async with Cluster(nats_program, tmp_path, users) as cluster:
            yield {"url": cluster.url, "tls_ca": cluster.ca}

    return start
