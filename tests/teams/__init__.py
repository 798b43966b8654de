"""Agents that tests run as processes of their own."""

import json
import os
import time
from pathlib import Path


def note(what, ctx, **more):
    """Record that a handler got this far, where the test can read it."""
    line = {"what": what, "run": ctx.run_id, "key": ctx.idempotency_key, "pid": os.getpid(), "at": time.time()}
    with Path(os.environ["TEST_FOLDER"], "notes.jsonl").open("a") as notes:
        notes.write(json.dumps(line | more) + "\n")


def released(name="go"):
    return Path(os.environ["TEST_FOLDER"], name).exists()
