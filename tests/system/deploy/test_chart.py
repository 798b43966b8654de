"""The Helm chart, rendered by Helm and checked against Kubernetes's schemas."""

import json
import sysconfig

import pytest
import yaml

from support import ROOT
from support.manual import blocks
from system.deploy.tools import DEPLOY, rendered, run

VALUES = {
    "image": "registry.example/legal:1",
    "nats": {"caSecret": "nats-tls"},
    "env": {"OTEL_SDK_DISABLED": True, "HANDFAST_MAX_EVENT_BYTES": 134217728, "HANDFAST_MODEL": "m"},
    "service": {"secret": "legal", "targets": ["a.py"], "scaling": {"enabled": True, "agents": {"legal": "a.b"}}},
    "gateway": {"enabled": True, "secret": "gateway", "tokensSecret": "tokens"},
    "prune": {"enabled": True, "secret": "admin"},
}


def pods(made):
    """The pod of each workload, by its component."""
    specs = [one["spec"] for one in made if one["kind"] in ("Deployment", "CronJob")]
    templates = [(spec["jobTemplate"]["spec"] if "jobTemplate" in spec else spec)["template"] for spec in specs]
    found = {one["metadata"]["labels"]["app.kubernetes.io/component"]: one["spec"] for one in templates}
    assert set(found) == {"service", "gateway", "prune"}
    return found


def scaling(agent):
    return {"service": {"secret": "legal", "scaling": {"enabled": True, "agents": {"legal": agent}}}}


def pruning(older_than):
    return {"prune": VALUES["prune"] | {"olderThan": older_than}}


def test_what_it_makes_is_valid(tmp_path):
    values = VALUES | {"imagePullSecrets": ["registry"], "serviceAccount": {"create": True}}
    (file := tmp_path / "values.json").write_text(json.dumps(values))
    run("helm", "lint", "--strict", DEPLOY / "chart", "-f", file)
    made = rendered(values)
    kinds = {"Deployment", "PodDisruptionBudget", "ScaledObject", "Service", "ServiceAccount", "CronJob"}
    assert {one["kind"] for one in made} == kinds
    variables = {one["name"]: one.get("value") for one in pods(made)["service"]["containers"][0]["env"]}
    assert [variables[name] for name in VALUES["env"]] == ["true", "134217728", "m"]
    (file := tmp_path / "made.yaml").write_text(yaml.safe_dump_all(o for o in made if o["kind"] != "ScaledObject"))
    validate = (f"{sysconfig.get_path('scripts')}/kubernetes-validate", "--strict", file)
    run(*validate)
    file.write_text(file.read_text().replace("readinessProbe", "readyProbe"))
    with pytest.raises(AssertionError):
        run(*validate)


def test_the_manuals_values_render():
    page = (ROOT / "docs/deploying.md").read_text()
    values, scaled = (yaml.safe_load(text) for language, text in blocks(page) if language == "yaml")
    values["service"] |= scaled["service"]
    assert {"ServiceAccount", "CronJob", "ScaledObject"} <= {one["kind"] for one in rendered(values)}


def test_every_workload_takes_the_pull_secrets():
    for pod in pods(rendered(VALUES | {"imagePullSecrets": [{"name": "one"}, "two"]})).values():
        assert pod["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]


@pytest.mark.parametrize(
    ("account", "name", "created"),
    [
        ({}, None, []),
        ({"name": "ours", "automount": True}, "ours", []),
        ({"create": True}, "legal", [{"name": "legal", "annotations": {}}]),
        ({"create": True, "name": "a", "annotations": {"b": "c"}}, "a", [{"name": "a", "annotations": {"b": "c"}}]),
    ],
)
def test_every_workload_runs_under_the_service_account(account, name, created):
    made = rendered(VALUES | {"serviceAccount": account})
    assert [one["metadata"] for one in made if one["kind"] == "ServiceAccount"] == created
    for pod in pods(made).values():
        assert pod.get("serviceAccountName") == name
        assert pod["automountServiceAccountToken"] is account.get("automount", False)


@pytest.mark.parametrize(
    ("values", "arguments"),
    [
        ({}, "prune --older-than 90d"),
        (pruning(["30d", "page.viewed=7d"]), "prune --older-than 30d --older-than page.viewed=7d"),
    ],
)
def test_the_prune_job_takes_ages_by_event_type(values, arguments):
    assert pods(rendered(VALUES | values))["prune"]["containers"][0]["args"] == arguments.split()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"service": {}}, "set service.secret"),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "Set serviceAccount.create"),
        (pruning({"page.viewed": "7d"}), "set prune.olderThan to an age or a list"),
        (pruning([]), "set prune.olderThan to an age or a list"),
        (scaling(["a.b"]), "set service.scaling.agents.legal to the event type"),
        (scaling({"ordered": True}), "has the unknown key ordered"),
        (scaling({"kind": "saga"}), "to agent, join or flow"),
        (scaling({"kind": "join"}), "to the type of the join's trigger"),
        (scaling({"kind": "join", "input": "a.b", "line": True}), "is a join, which has no line"),
        (scaling({"waitsFor": ["a.b"]}), "needs the kind join or flow"),
        (scaling({"kind": "flow", "waitsFor": "a.b"}), "takes a list of event types"),
        (scaling({"concurrency": "many"}), "to a whole number above 0"),
    ],
)
def test_wrong_values_are_refused_with_the_fix(values, message):
    with pytest.raises(AssertionError, match=message):
        rendered(VALUES | values)
