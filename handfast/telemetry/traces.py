"""This module creates OpenTelemetry spans.

Each fact carries the `traceparent` of the span that wrote it, so a run is one trace across all processes. No span holds
an event's data or an error's text.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal

from handfast.telemetry.providers import provider

Carrier = Mapping[str, str]

_provider: Any = None
_tracer: Any = None
_stamp: ContextVar[tuple[str, Carrier] | None] = ContextVar("stamp", default=None)


def start(service: str) -> None:
    """Start tracing if it is configured. The first call that finds it configured sets the service's name."""
    global _provider, _tracer
    if _tracer is None and (_provider := provider("traces", service)):
        _tracer = _provider.get_tracer("handfast")


def is_on() -> bool:
    return _tracer is not None


class Span:
    """This base class is a span that does nothing. Callers get one while tracing is off."""

    def __enter__(self) -> Span:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None: ...

    def set(self, attributes: Mapping[str, Any]) -> None: ...

    def fail(self, code: str) -> None: ...

    def drop(self) -> None:
        """Discard the span without exporting it, because it turned out to cover no work."""


NO_SPAN = Span()


class _Recorded(Span):
    """This class wraps an OpenTelemetry span, and makes it the current span while it is entered."""

    def __init__(self, span: Any, run: str | None) -> None:
        self._span, self._run, self._dropped = span, run, False
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Span:
        from opentelemetry import trace

        self._undo.enter_context(trace.use_span(self._span, record_exception=False, set_status_on_exception=False))
        if self._run is not None:
            _propagator().inject(carrier := dict[str, str]())
            self._undo.callback(_stamp.reset, _stamp.set((self._run, carrier)))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        self._undo.close()
        if isinstance(error, Exception):
            self.fail(getattr(error, "__error_code__", None) or type(error).__name__)
        if not self._dropped:
            self._span.end()

    def set(self, attributes: Mapping[str, Any]) -> None:
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})

    def fail(self, code: str) -> None:
        from opentelemetry import trace

        self._span.set_attribute("error.type", code)
        self._span.set_status(trace.StatusCode.ERROR)

    def drop(self) -> None:
        self._dropped = True


def span(
    name: str,
    kind: Literal["PRODUCER", "CONSUMER", "CLIENT", "INTERNAL"],
    attributes: Mapping[str, Any],
    *,
    run: str | None = None,
    parent: Carrier | None = None,
    since: float | None = None,
) -> Span:
    """Return a new span, to be used as a context manager.

    If `run` is given, facts that are written to that run inside the span become its children. `parent` is the
    attributes of a fact. Without it, the parent is the current span.
    """
    if _tracer is None:
        return NO_SPAN
    from opentelemetry import trace

    context = None if parent is None else _context_of(parent)
    made = _Recorded(
        _tracer.start_span(name, context, trace.SpanKind[kind], start_time=since and int(since * 1e9)), run
    )
    made.set(attributes)
    return made


def _context_of(attributes: Carrier) -> Any:
    """Return the trace context that a fact's attributes carry.

    A run whose publisher had tracing off has no parent span, so every process derives the same one from the run's id.
    """
    from opentelemetry import trace

    if trace.get_current_span(context := _propagator().extract(attributes)).get_span_context().is_valid:
        return context
    name = attributes.get("correlationid") or attributes.get("correlationidref", "")
    seed = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=24).digest()
    trace_id, sampler = int.from_bytes(seed[:16]), getattr(_provider, "sampler", None)
    sampled = sampler is None or sampler.should_sample(context, trace_id, "run").decision.is_sampled()
    made_up = trace.SpanContext(trace_id, int.from_bytes(seed[16:]), True, trace.TraceFlags(int(sampled)))
    return trace.set_span_in_context(trace.NonRecordingSpan(made_up), context)


def link(attributes: Carrier) -> None:
    """Link the current span to the span that wrote the fact with these attributes."""
    if _tracer is not None and "traceparent" in attributes:
        from opentelemetry import trace

        trace.get_current_span().add_link(trace.get_current_span(_context_of(attributes)).get_span_context())


@contextlib.contextmanager
def continuing(carrier: Carrier) -> Iterator[None]:
    """Make a caller's span, from its headers, the current one."""
    with contextlib.ExitStack() as undo:
        if _tracer is not None and "traceparent" in carrier:
            from opentelemetry import context

            undo.callback(context.detach, context.attach(_propagator().extract(carrier)))
        yield


def stamp(run: str, attributes: dict[str, str]) -> None:
    if (current := _stamp.get()) and current[0] == run:
        attributes.update(current[1])


def current_ids() -> tuple[str, str] | None:
    """Return the current trace id and span id, or None if there is no current span."""
    if _tracer is None:
        return None
    from opentelemetry import trace

    context = trace.get_current_span().get_span_context()
    return (f"{context.trace_id:032x}", f"{context.span_id:016x}") if context.is_valid else None


def trace_id(attributes: Carrier) -> str | None:
    return attributes.get("traceparent", "")[3:35] or None


def _propagator() -> Any:
    """Return the W3C Trace Context propagator, whatever OTEL_PROPAGATORS says, because CloudEvents specifies it."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
