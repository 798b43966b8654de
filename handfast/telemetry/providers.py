"""This module decides whether OpenTelemetry is on, and sets it up. While it is off, it is not even imported."""

from __future__ import annotations

import os
import sys
from importlib.metadata import entry_points
from typing import Any, Literal

from handfast.contracts.exceptions import UsageError

Signal = Literal["traces", "metrics"]

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def provider(signal: Signal, service: str) -> Any | None:
    """Return the program's own provider, or else a new one if the OTEL_* variables ask for it, or else None."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if own := _own(signal):
        return own
    if not (exporters := [_exporter(name, signal) for name in _wanted(signal)]):
        return None

    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": service}))
    if signal == "metrics":
        readers = [one if isinstance(one, MetricReader) else PeriodicExportingMetricReader(one) for one in exporters]
        metrics.set_meter_provider(meters := MeterProvider(readers, resource))
        return meters
    trace.set_tracer_provider(tracers := TracerProvider(resource=resource))
    for exporter in exporters:
        tracers.add_span_processor(BatchSpanProcessor(exporter))
    return tracers


def _own(signal: Signal) -> Any | None:
    module, getter = ("trace", "get_tracer_provider") if signal == "traces" else ("metrics", "get_meter_provider")
    api = sys.modules.get(f"opentelemetry.{module}")
    found = getattr(api, getter)() if api else None
    return None if type(found).__name__.lstrip("_").startswith(("Proxy", "NoOp")) else found


def _variable(name: str, signal: Signal) -> str:
    own, shared = (os.environ.get(f"OTEL_EXPORTER_OTLP_{part}{name}", "") for part in (f"{signal.upper()}_", ""))
    return (own or shared).strip()


def _wanted(signal: Signal) -> list[str]:
    names = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if _variable("ENDPOINT", signal) else "")
    return [name for name in map(str.strip, names.split(",")) if name not in ("", "none")]


def _exporter(name: str, signal: Signal) -> Any:
    if name == "otlp":
        if (protocol := _variable("PROTOCOL", signal) or "http/protobuf") not in _OTLP:
            raise UsageError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}. Use http/protobuf or grpc.")
        name = _OTLP[protocol]
    for found in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return found.load()()
    raise UsageError(
        f"the OTEL_* variables ask for the exporter {name!r} for {signal}, which is not installed. "
        f"Install it with: pip install opentelemetry-exporter-{name.replace('_', '-')}"
    )
