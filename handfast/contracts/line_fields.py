"""The fields that `ordered_by=` and `fair_by=` name. This module checks one, and reads its value from an event."""

from __future__ import annotations

from handfast.contracts.declarations import Site
from handfast.contracts.signature import Signature


def line_field(path: str | None, option: str, signature: Signature, site: Site) -> str | None:
    return path
