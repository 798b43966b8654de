"""How a long-running command logs."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from handfast.agents.secrets import redact
from handfast.bus.settings import Settings
from handfast.cli.output import printable
from handfast.telemetry.place import log_fields


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in log_fields().items() if name.endswith("_id") and name != "span_id"}
        ids = " ".join(f"{name.removesuffix('_id')}={value!r:.80}" for name, value in fields.items())
        return super().formatMessage(record) + (f" [{ids}]" if ids else "")

    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(super().format(record)))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        trace = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": redact(record.getMessage()),
        }
        return json.dumps(fields | log_fields() | ({"exception": redact(trace)} if trace else {}))


def log_to_stderr(settings: Settings) -> None:
    """Unless the agents' own code has set logging up."""
    handler = logging.StreamHandler()
    lines = _Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json() if settings.log_format == "json" else lines)
    logging.basicConfig(handlers=[handler])
    # nats-py draws this warning each time that a TLS connection ends.
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))
    logger = logging.getLogger("handfast")
    logger.setLevel(logger.level or logging.INFO)
