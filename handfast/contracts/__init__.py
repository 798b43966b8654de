"""This package defines what agents promise each other: events, errors and contracts. Nothing here does I/O."""

from typing import TYPE_CHECKING

from handfast.lazy import lazy_exports

if TYPE_CHECKING:
    from handfast.contracts.compat import compare
else:
    __getattr__, __dir__ = lazy_exports(__name__, {"handfast.contracts.compat": ["compare"]})

__all__ = ["compare"]
