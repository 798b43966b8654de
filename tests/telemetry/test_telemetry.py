"""Traces, metrics, logs and health checks, as a collector and a supervisor see them."""

import json
import os
import subprocess
import sys

import httpx
import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from handfast import Context, agent

from support import HANDFAST, free_port, on_loopback, restart, run_command, settled, until
from support.events import Answer, Ask
from support.openai_server import calls, says


def attributes(thing):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in thing.attributes}


class Collector:
    def __init__(self):
        self.spans, self.services, self.points, self.raw = [], set(), {}, b""

    async def receive(self, request):
        self.raw += (body := await request.read())
        if request.path == "/v1/traces":
            for found in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.services.add(attributes(found.resource)["service.name"])
                self.spans += [span for scope in found.scope_spans for span in scope.spans]
        else:
            for found in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                for metric in (metric for scope in found.scope_metrics for metric in scope.metrics):
                    for point in getattr(metric, metric.WhichOneof("data")).data_points:
                        value = point.sum if metric.HasField("histogram") else point.as_int
                        self.points[metric.name, frozenset(attributes(point).values())] = value
        return web.Response()

    def named(self, name):
        return sorted((span for span in self.spans if span.name == name), key=lambda span: span.start_time_unix_nano)


@pytest.fixture
async def collector(monkeypatch):
    collector = Collector()
    async with on_loopback(collector.receive) as collector.url:
        yield collector


@pytest.mark.soak
async def test_the_demo_is_one_connected_trace(collector, nats_program):
    done = await run_command(*HANDFAST, "demo", env=os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url})
    assert done.status == 0, done.err
    spans = {span.span_id: span for span in collector.spans}
    assert len({span.trace_id for span in spans.values()}) == 1
    assert [span.name for span in spans.values() if span.parent_span_id not in spans] == ["send renewal.requested"]
    assert collector.services >= {"sales", "finance", "legal", "support", "renewals"}
    legal = [attributes(span) for span in collector.named("invoke_agent legal")]
    assert [one["handfast.outcome"] for one in legal] == ["retry", "fallback", "legal.reviewed"]
    assert (legal[0]["error.type"], legal[0]["messaging.system.name"]) == ("CLAUSE_STORE_DOWN", "nats")
    (asked, adopted), [decision] = collector.named("invoke_agent finance"), collector.named("decide finance")
    assert (decision.parent_span_id, adopted.links[0].span_id) == (asked.span_id, decision.span_id)
    linked = {spans[link.span_id].name for link in collector.named("invoke_agent renewal")[0].links}
    assert linked >= {"invoke_agent finance", "invoke_agent legal", "invoke_agent support"}
    assert not [word for word in (b"Acme", b"terminate", b"gold") if word in collector.raw]


async def test_models_tools_metrics_and_logs_where_the_publisher_has_tracing_off(
    stack, collector, provider, monkeypatch
):
    provider.in_turn(calls("look_up", {"word": "confidential"}), says("confidential"))
    with monkeypatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        patch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "200")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        service = await stack.spawn("teams/observed.py", log_format="json")
    view = await settled(await stack.mesh.publish(Ask(text="confidential"), run_id="one run"))
    await until(lambda: collector.named("invoke_agent route")[1:])
    [thinker], [tool] = collector.named("invoke_agent thinker"), collector.named("execute_tool look_up")
    chats = collector.named("chat small")
    assert len({span.trace_id for span in collector.spans}) == 1
    assert [span.parent_span_id for span in (*chats, tool)] == [thinker.span_id] * 3
    assert attributes(chats[0]).items() >= {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 10}.items()
    assert attributes(chats[0])["gen_ai.response.model"] == "small"
    line = next(line for line in map(json.loads, service.log.read_text().splitlines()) if line["logger"] == "team")
    assert (line["run_id"], line["trace_id"], line["agent"]) == ("one run", thinker.trace_id.hex(), "thinker")
    assert (line["step_id"], view.status) == (attributes(thinker)["handfast.step.id"], "completed")

    await settled(await stack.mesh.publish(Ask(text="down")))
    await stack.mesh.publish(Ask(text="held back"))
    wanted = {
        ("handfast.steps", "thinker"): 1,
        ("handfast.steps", "thinker", "DOWN"): 1,
        ("handfast.steps", "route"): 1,
        ("handfast.flow.edges", "route", "think", "end"): 1,
        ("handfast.breaker.open", "thinker"): 1,
        ("handfast.backlog", "thinker"): 1,
        ("gen_ai.client.token.usage", "thinker", "chat", "openai", "small", "input"): 20,
    }
    await until(lambda: {key: collector.points.get((key[0], frozenset(key[1:]))) for key in wanted} == wanted)
    assert collector.points["handfast.attempt.duration", frozenset(["thinker"])] > 0
    assert b"confidential" not in collector.raw


def test_opentelemetry_is_not_imported_while_it_is_off():
    code = (
        "import importlib, sys; from handfast.cli.commands import COMMANDS;"
        "[importlib.import_module(f'handfast.cli.{command.module}') for command in COMMANDS.values()];"
        "from handfast.telemetry import traces, metrics; traces.start('a');"
        "metrics.start('a'); print([name for name in sys.modules if name.startswith(('opentelemetry', 'fastapi'))])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


async def test_a_service_is_ready_only_while_it_takes_work(own_stack, server):
    async def answers(path, text):
        async with httpx.AsyncClient(verify=False) as client:
            response = await client.get(url := f"http://127.0.0.1:{port}/{path}")
            assert (await client.head(url)).status_code in (200, 503)
        return (response.status_code, response.text) == (200 if text == "ok" else 503, f"{text}\n")

    @agent(owner="a")
    async def last(ask: Ask, ctx: Context) -> Answer:
        began.append(ctx.run_id)
        await until(lambda: answers("readyz", "stopping"))
        return Answer()

    port, began = free_port(), []
    async with own_stack.service(last, health_port=port, drain_timeout=60):
        assert await answers("readyz", "ok")
        server.process.kill()
        await until(lambda: answers("readyz", "no connection"))
        assert await answers("healthz", "ok")
        restart(server)
        await until(lambda: answers("readyz", "ok"))
        run = await own_stack.mesh.publish(Ask())
        await until(lambda: began)
    assert (await run.show()).status == "completed"
