"""Today's code finishes the flows that release 0.2.0 left in its store. tests/stores/write.py wrote that store."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import pytest

from handfast import Mesh
from handfast.bus.server.embedded import EmbeddedServer
from handfast.ops import backup

from support import TESTS, Stack
from teams import upgrading

STORE = TESTS / "stores/flows/0.2.0.zip"
OLD = json.loads(STORE.with_suffix(".json").read_text())
RUNS = sorted(upgrading.FLOWS)


@pytest.fixture(scope="module")
def upgraded(nats_program, tmp_path_factory):
    """Restore the store, let a service finish every run in it, and return what was seen on the way."""
    folder, seen = tmp_path_factory.mktemp("upgrade"), SimpleNamespace()

    async def upgrade(url):
        async with Mesh(url) as mesh:
            await backup.restore(mesh.bus, STORE)
        async with Stack(folder, url=url) as stack:
            runs = {name: stack.mesh.run(name) for name in RUNS}
            seen.before = {name: await run.show() for name, run in runs.items()}
            seen.audit_before = [row async for row in stack.mesh.audit(0, 2**40, verify=True)]
            (folder / "go").touch()
            (folder / "mended").touch()
            await stack.spawn("teams.upgrading")
            seen.results = await upgrading.finish(stack.mesh)
            await stack.caught_up("pay", "courier")
            seen.after = {name: await run.show() for name, run in runs.items()}
            seen.details = {name: await run.step(seen.after[name].steps[0].id) for name, run in runs.items()}
            seen.audit_after = [row async for row in stack.mesh.audit(0, 2**40, verify=True)]
            seen.inbox, seen.failed = await stack.mesh.inbox(), await stack.mesh.runs(failed=True)
            seen.versions = await stack.mesh.flow_versions("approval")
            seen.notes = OLD["before_the_backup"] + stack.notes()

    with EmbeddedServer(nats_program, folder / "nats") as server:
        asyncio.run(upgrade(server.url))
    return seen


def payments(notes, run, *fields, what="paid"):
    return sorted(tuple(note[name] for name in fields) for note in notes if (note["run"], note["what"]) == (run, what))


def test_every_run_ends_as_the_old_release_ends_it(upgraded):
    assert upgraded.results == OLD["results"]


@pytest.mark.parametrize("run", [run for run in RUNS if run != "loop_of_keys"])
def test_each_effect_happens_once_with_the_key_that_the_old_release_gives_it(upgraded, run):
    assert payments(upgraded.notes, run, "account", "key") == payments(OLD["in_the_end"], run, "account", "key")


def test_a_loop_over_the_keys_of_an_object_pays_each_account_once(upgraded):
    """The old release is no guide here, since it takes the keys in a new order whenever it wakes."""
    paid = [account for (account,) in payments(upgraded.notes, "loop_of_keys", "account")]
    assert paid == sorted([*upgrading.ACCOUNTS, "first", "last"])


def test_the_items_that_a_loop_over_keys_had_begun_keep_their_idempotency_keys(upgraded):
    begun = payments(OLD["before_the_backup"], "loop_of_keys", "account", "key", what="began")
    assert set(begun) < set(payments(upgraded.notes, "loop_of_keys", "account", "key"))


def test_a_failure_that_an_error_edge_took_is_not_tried_again(upgraded):
    assert Counter(payments(upgraded.notes, "error_edge", "account", what="began"))["bad",] == 1


def test_the_runs_are_shown_as_they_were_left_before_any_service_starts(upgraded):
    ended = {"finished": "completed", "failed": "failed", "failed_item": "failed"}
    assert {name: view.status for name, view in upgraded.before.items()} == dict.fromkeys(RUNS, "waiting") | ended


@pytest.mark.parametrize(
    ("run", "nodes"),
    [
        ("approval", ["ask"]),
        ("branches", ["ask", "right"]),
        ("cycle", ["sign"]),
        ("loop", ["each"]),
        ("killed", ["middle"]),
    ],
)
def test_a_flow_that_has_not_been_woken_shows_the_nodes_that_it_waits_for(upgraded, run, nodes):
    assert upgraded.before[run].steps[0].waits_for == nodes


@pytest.mark.parametrize(
    ("run", "path"),
    [
        ("finished", "first middle last end"),
        ("killed", "first middle last end"),
        ("failed", "first middle last end"),
        ("error_edge", "first risky ask last end"),
        ("cycle", "first sign fee sign fee sign fee end"),
    ],
)
def test_the_path_of_a_run_has_the_nodes_of_both_releases(upgraded, run, path):
    assert [entry.node for entry in upgraded.after[run].steps[0].path] == path.split()


def test_the_detail_of_a_migrated_loop_has_every_item(upgraded):
    parts = upgraded.details["loop"].parts
    assert sorted({part.index for part in parts if part.node == "each"} - {None}) == list(range(8))


def test_no_call_is_left_open(upgraded):
    calls = [(name, call) for name, view in upgraded.after.items() for step in view.steps for call in step.calls]
    assert [(name, call.node) for name, call in calls if call.status == "waiting"] == []


def test_the_inbox_is_left_empty(upgraded):
    assert upgraded.inbox == []


def test_only_the_flow_whose_timeout_passed_is_left_failed(upgraded):
    assert [(run.run_id, run.codes) for run in upgraded.failed] == [("overdue", ["TIMEOUT"])]


def test_serving_the_same_flow_adds_no_flow_version(upgraded):
    assert len(upgraded.versions) == 1


@pytest.mark.parametrize("audit", ["audit_before", "audit_after"])
def test_the_audit_trail_of_every_run_verifies(upgraded, audit):
    assert {(row.run_id, row.verified) for row in getattr(upgraded, audit)} == {(run, True) for run in RUNS}
