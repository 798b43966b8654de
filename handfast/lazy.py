"""This module lets a package export names without importing their modules until they are used (PEP 562).

Python runs a package's `__init__.py` before any module inside it. If that file imported all that it exports, every
command would pay for the whole library at start-up.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping


def lazy_exports(
    package: str, exports: Mapping[str, list[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`. `exports` maps each module to the names that it provides."""
    namespace = vars(sys.modules[package])
    module_of = {name: module for module, names in exports.items() for name in names}

    def get(name: str) -> object:
        if name in module_of:
            namespace[name] = getattr(importlib.import_module(module_of[name]), name)
            return namespace[name]
        # Submodules resolve too, so that `handfast.llm.Tool` works after a plain `import handfast`.
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def names() -> list[str]:
        return sorted({*namespace, *module_of})

    return get, names
