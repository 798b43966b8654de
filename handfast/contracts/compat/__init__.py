"""Can a reader read every message that a writer can emit?"""

from handfast.contracts.compat.comparison import compare, compare_stored
from handfast.contracts.compat.results import Comparison, Finding

__all__ = ["Comparison", "Finding", "compare", "compare_stored"]
