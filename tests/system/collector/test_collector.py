"""Compose's collector.yaml on a real OpenTelemetry Collector, which the demo's teams send their telemetry to."""

import asyncio
import json
import os
import re
import signal
from pathlib import Path

import pytest
import yaml

from handfast.bus.server import child

from support import ROOT, free_port, until
from system.deploy.tools import DEPLOY, listening, run

TEAMS = ("sales", "finance", "legal", "support", "renewals")
FILE = DEPLOY / "compose/collector.yaml"


@pytest.fixture
def program():
    found = Path(os.environ.get("OTELCOL") or ROOT / ".venv/otelcol")
    assert found.exists(), "Run `make test-collector`, which builds a collector, or name one in OTELCOL."
    return found


@pytest.fixture
async def collector(program, tmp_path, monkeypatch):
    """Its log. A second file moves it to loopback, turns its own port for metrics off, and has it print every field."""
    address = f"127.0.0.1:{free_port()}"
    changes = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": address}}}},
        "exporters": {"debug": {"verbosity": "detailed"}},
        "service": {"telemetry": {"metrics": {"level": "none"}, "logs": {"sampling": {"enabled": False}}}},
    }
    (second := tmp_path / "changes.yaml").write_text(json.dumps(changes))
    with (log := tmp_path / "collector.log").open("wb") as output:
        process = child.spawn([program, "--config", FILE, "--config", second], stdout=output, stderr=output)
    try:
        await until(lambda: listening(address) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
        yield log
    finally:
        child.stop(process)


def test_the_file_is_valid_as_it_is_and_listens_where_compose_sends(program, tmp_path):
    run(program, "validate", "--config", FILE)
    (wrong := tmp_path / "wrong.yaml").write_text(FILE.read_text().replace("endpoint", "address"))
    with pytest.raises(AssertionError, match="address"):
        run(program, "validate", "--config", wrong)
    [(protocol, listener)] = yaml.safe_load(FILE.read_text())["receivers"]["otlp"]["protocols"].items()
    sent_to = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["x-mesh"]["OTEL_EXPORTER_OTLP_ENDPOINT"]
    assert sent_to == f"{protocol}://{listener['endpoint'].replace('0.0.0.0', 'collector')}"


async def test_a_run_arrives_as_one_trace_with_each_teams_metrics(stack, collector, monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "1000")
    services = await asyncio.gather(*(stack.spawn(f"handfast.demo.{team}.agents") for team in TEAMS))
    await until(lambda: all(gauge in collector.read_text() for gauge in ("handfast.backlog", "handfast.breaker.open")))
    request = json.dumps({"customer": "Confidential Ltd", "plan": "team", "seats": 1}).encode()
    done = await stack.cli("publish", "renewal.requested", "-", "--wait", "renewal.packaged", stdin=request)
    assert done.status == 0, done.err
    for service in services:  # What has not been sent yet must be sent as the service stops.
        service.send_signal(signal.SIGTERM)
    await until(lambda: all(service.poll() is not None for service in services))

    said = collector.read_text()
    spans = re.findall(r"Trace ID *: (\w+)\n *Parent ID *: (\w*)\n *ID *: (\w+)\n *Name *: (.*)", said)
    traces, parents, ids, names = map(set, zip(*spans, strict=True))
    assert len(traces) == 1
    assert parents - ids == {""}
    assert names == {"send renewal.requested", *(f"invoke_agent {name}" for name in (*TEAMS[:4], "renewal"))}
    batches = [batch.partition("ResourceSpans")[0] for batch in said.split("ResourceMetrics #")[1:]]
    metrics = {re.search(r"service\.name: Str\((.*)\)", batch)[1]: batch for batch in batches}
    for team in TEAMS:
        assert {"handfast.steps", "handfast.attempt.duration"} <= set(re.findall(r"-> Name: (.*)", metrics[team]))
    assert "Confidential" not in said
    assert not re.search(r"\t(warn|error)\t", said)
