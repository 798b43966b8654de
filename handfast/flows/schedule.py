"""A flow's schedule is kept by `handfast.engine.schedule`, as an agent's is."""

from handfast.engine.schedule import keep_ticking

__all__ = ["keep_ticking"]
