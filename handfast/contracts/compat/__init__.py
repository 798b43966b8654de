"""Can a reader read every message that a writer can emit?"""

from typing import TYPE_CHECKING

from handfast.lazy import lazy_exports

if TYPE_CHECKING:
    from handfast.contracts.compat.comparison import compare, compare_stored
    from handfast.contracts.compat.probes import Probe
    from handfast.contracts.compat.results import Comparison, Finding
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "handfast.contracts.compat.comparison": ["compare", "compare_stored"],
            "handfast.contracts.compat.probes": ["Probe"],
            "handfast.contracts.compat.results": ["Comparison", "Finding"],
        },
    )

__all__ = ["Comparison", "Finding", "Probe", "compare", "compare_stored"]
