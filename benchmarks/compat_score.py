"""Score the compatibility checker: python benchmarks/compat_score.py FILE...

Each line of a file is a JSON object with an `id`, a `verdict`, and a `writer` and a `reader`. Those two are JSON
Schemas, or Python source that defines `Message`. The source is executed, so score only files that you trust.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import jsonschema_rs
from pydantic import BaseModel

from handfast.contracts.compat import compare, compare_stored
from handfast.contracts.schema.json_schema import schema_of


def load(source: str, name: str) -> type[BaseModel]:
    module = sys.modules[name] = ModuleType(name)
    exec(source, module.__dict__)
    model: type[BaseModel] = module.Message
    model.model_rebuild()
    return model


def accepts(side: Any, value: Any) -> bool:
    if not isinstance(side, type):
        return jsonschema_rs.validator_for(side, validate_formats=False, offline=True).is_valid(value)
    try:
        side.model_validate_json(json.dumps(value))
    except Exception:
        return False
    return True


def score(cases: list[dict[str, Any]], *, stored: bool) -> bool:
    """Print the misses and the totals, and say whether every verdict was sound."""
    totals, seconds = Counter[str](), []
    for case in cases:
        writer, reader = arguments = case["writer"], case["reader"]
        if isinstance(writer, str):
            writer, reader = arguments = load(writer, "case_writer"), load(reader, "case_reader")
        if stored:
            arguments = schema_of(writer, "serialization"), schema_of(reader, "validation")
        started = time.perf_counter()
        result = (compare_stored if stored else compare)(*arguments)
        seconds.append(time.perf_counter() - started)
        examples = [finding.example for finding in result.findings if finding.verdict == "breaking"]
        totals["false examples"] += sum(accepts(reader, example) for example in examples)
        if (wanted := case["verdict"]) == "either":
            continue
        outcome = "right" if result.verdict == wanted else "unproven" if result.verdict == "unproven" else "wrong"
        totals.update(["scored", outcome])
        totals["breaks called compatible"] += (wanted, result.verdict) == ("breaking", "compatible")
        totals["lossy missed"] += wanted == "lossy" != result.verdict
        if outcome != "right":
            print(f"  {case['id']}: {wanted}, called {result.verdict}. {' '.join(map(str, result.findings[:2]))}")
    names = ("scored", "right", "unproven", "wrong", "breaks called compatible", "lossy missed", "false examples")
    print(
        " ",
        ", ".join(f"{name} {totals[name]}" for name in names),
        f"(median {statistics.median(seconds) * 1e3:.2f} ms)",
    )
    return not totals["breaks called compatible"] and not totals["false examples"]


def main(paths: list[str]) -> int:
    sound = True
    for path in map(Path, paths):
        cases = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line]
        print(path.name)
        sound &= score(cases, stored=False)
        if models := [case for case in cases if isinstance(case["writer"], str)]:
            print(f"{path.name}, from stored schemas")
            sound &= score(models, stored=True)
    return int(not sound)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
