"""This package defines what agents promise each other: events, errors and contracts. Nothing here does I/O."""

from handfast.contracts.compat import compare

__all__ = ["compare"]
