"""Reading a flow, and what is said of one that is wrong."""

import json

import jsonschema_rs
import pytest
import yaml

from handfast import Event, Flow, agent
from handfast.cli import targets
from handfast.core.snapshot import Snapshot
from handfast.flows.check.compiling import flow_agents
from handfast.flows.export import mermaid
from handfast.flows.format.document import Document, parse
from handfast.flows.format.source import FlowInvalid
from handfast.registry.gate import review
from handfast.registry.gate.proposal import Proposal

from support import ROOT

TRIAGE = """\
version: 1
id: triage
owner: claims
input: claim.submitted
output: claim.settled
nodes:
  - {id: score, type: agent, params: {agent: risk_score, input: "{{input}}"}}
  - {id: pay, type: output, params: {value: {claim_id: "{{input.claim_id}}", paid: true}}}
  - {id: hold, type: output, params: {value: {claim_id: "{{input.claim_id}}", paid: false}}}
edges:
  - {from: score, to: pay, condition: "score.output.risk < 0.5"}
  - {from: score, to: hold, condition: "score.output.risk >= 0.5"}
"""


class Claim(Event, name="claim.submitted"):
    claim_id: str
    amount: int


class Risk(Event, name="risk.scored"):
    risk: float
    note: str


class Settled(Event, name="claim.settled"):
    claim_id: str
    paid: bool


@agent(owner="risk", subscribe=False)
def risk_score(claim: Claim) -> Risk: ...


@agent(owner="ledger")
def book(settled: Settled) -> None: ...


MESH = Snapshot(whole_mesh=True, agents=(risk_score.contract, book.contract))


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text, name="f.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Flow.load(name)

    monkeypatch.chdir(tmp_path)
    return load


def adding(node, *edges):
    return TRIAGE.replace("edges:\n", f"  - {node}\nedges:\n") + "".join(f"  - {edge}\n" for edge in edges)


EXTRA = "{id: extra, type: transform, params: {value: 1}}"
BESIDE = ("{from: score, to: extra, condition: 'input.amount > 1'}", "{from: extra, to: hold}")
WRONG = {
    "7: node score: 'risk_scor' is an unknown agent. Did you mean 'risk_score'?": TRIAGE.replace(
        "risk_score", "risk_scor"
    ),
    "11: score.output has no field 'rsk'. Did you mean 'risk'?": TRIAGE.replace("risk < ", "rsk < "),
    "8: node pay: input has no field 'claim'": TRIAGE.replace("input.claim_id", "input.claim", 1),
    "8: node pay: this does not fit claim.settled": TRIAGE.replace("paid: true", "paid: [1]"),
    "7: node score: this does not fit the input of risk_score": TRIAGE.replace('"{{input}}"', "{claim_id: a}"),
    "11: score.output.risk must be true or false": TRIAGE.replace("risk < 0.5", "risk"),
    "11: score.output.note < 0.5 has no value: the types do not fit in string < double": TRIAGE.replace(
        "risk < 0.5", "note < 0.5"
    ),
    "9: node hold: extra may not have run": adding(EXTRA, *BESIDE).replace(
        "paid: false", 'paid: "{{extra.output == 1}}"'
    ),
    "8: node pay: extra does not run before": adding(EXTRA, *BESIDE).replace("paid: true", 'paid: "{{extra.output}}"'),
    "10: node extra: it is unreachable": adding(EXTRA, "{from: extra, to: pay}"),
    "10: node extra: this path has no output": adding(EXTRA, "{from: score, to: extra}"),
    "15: this edge makes an unbounded cycle": adding(EXTRA, "{from: score, to: extra}", "{from: extra, to: score}"),
    "12: there is no node 'hols'. Did you mean 'hold'?": TRIAGE.replace("to: hold", "to: hols"),
    "8: node pay: secrets are never stored": TRIAGE.replace("input.claim_id", "secrets.KEY", 1),
    "10: node extra: event data could choose this host": adding(
        '{id: extra, type: http, params: {url: "https://a.example{{input.claim_id}}/"}}', *BESIDE
    ),
    "10: node extra: score also writes total": adding(EXTRA[:-1] + ", set: {total: 1}}", *BESIDE).replace(
        "type: agent,", "type: agent, set: {total: 2},"
    )
    + "state: {total: {}}\n",
    "7: node score: timout: is not a key here": TRIAGE.replace("type: agent,", "type: agent, timout: 1,"),
    "13: the key 'owner' is already on line 3": TRIAGE + "owner: other\n",
    "13: its aliases repeat this without end": TRIAGE + "a: &a [*a]\n",
    "its aliases repeat this": TRIAGE
    + "a0: &a0 [1]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}1]\n" for n in range(9)),
    "13: this is nested more than 50 deep": TRIAGE + "a: " + "[" * 5000,
    "13: schedule.timezone: Field required": TRIAGE + "schedule: {cron: '* * * * *'}\n",
    "11: edges.0.condition: String should have": TRIAGE.replace("score.output.risk < 0.5", ""),
    "the types do not fit in double == string": TRIAGE.replace("risk < 0.5", "risk == score.output.note"),
    "8: node pay: uppr(input.claim_id) has no value": TRIAGE.replace("input.claim_id", "uppr(input.claim_id)", 1),
    "8: node pay: a {{ is not closed": TRIAGE.replace("claim_id}}", "claim_id}", 1),
    "13: the fallback 'nope' is an unknown agent": TRIAGE + "errors: {DOWN: [{fallback: nope}]}\n",
    "initial must be a list": TRIAGE + "state: {seen: {reducer: append, initial: abc}}\n",
    "13: timeout: a time limit must be above zero": TRIAGE + "timeout: 0\n",
    "13: tags are not read": TRIAGE + "description: !!str 12\n",
    "node extra: a URL begins with": adding("{id: extra, type: http, params: {url: nope}}", *BESIDE),
    "node extra: until must be a time": adding("{id: extra, type: wait, params: {until: tomorrow}}", *BESIDE),
    "node extra: set belongs on the loop": adding(
        "{id: extra, type: loop, params: {over: [1], do: {type: transform, params: {value: 1}, set: {a: 1}}}}", *BESIDE
    ),
    "1: a flow is a mapping": "",
}


@pytest.mark.parametrize("message", WRONG)
def test_a_mistake_is_reported_with_its_file_line_and_node(load, message):
    with pytest.raises(FlowInvalid, match=r"^f\.yaml:\d+: ") as raised:
        flow_agents([load(WRONG[message])], MESH, [])
    assert message in str(raised.value)


def test_a_file_reads_the_same_however_it_was_saved_and_the_builder_makes_the_same(load):
    built = Flow("triage", owner="claims", input=Claim, output=Settled)
    built.agent("score", risk_score, "{{input}}")
    for name, paid, test in (("pay", True, "<"), ("hold", False, ">=")):
        built.output(name, {"claim_id": "{{input.claim_id}}", "paid": paid})
        built.edge("score", name, condition=f"score.output.risk {test} 0.5")
    saved = [TRIAGE, "\ufeff" + TRIAGE.replace("\n", "\r\n\r\n"), TRIAGE.encode("utf-16"), f"---\n{TRIAGE.strip()}"]
    documents = [load(text).document() for text in saved]
    documents.append(load(json.dumps(yaml.safe_load(TRIAGE), indent="\t"), "f.json").document())
    assert documents == [built.document()] * 5
    assert '  n0 -->|"score.output.risk #60; 0.5"| n1' in mermaid.of_flow(parse(built.source))


def test_a_target_is_a_flow_whatever_the_case_of_its_extension(load):
    assert [load(TRIAGE, "F.YAML").document()] == [flow.document() for flow in targets.load(["F.YAML"])]
    assert targets.file_of(targets.Target.parse("F.YAML")).name == "F.YAML"


def test_words_stay_words(load):
    value = "{on: no, when: 12:30, zip: 01234, day: 2030-01-01, yes: true, size: 1e3, half: .5}"
    document = load(adding(EXTRA.replace("1", value), *BESIDE)).document()
    expected = {"on": "no", "when": "12:30", "zip": "01234", "day": "2030-01-01", "yes": True, "size": 1000}
    assert document["nodes"][3]["params"]["value"] == expected | {"half": 0.5}


def test_the_json_schema_takes_the_examples_and_refuses_a_wrong_node():
    schema = jsonschema_rs.validator_for(Document.model_json_schema())
    files = [path.read_text() for path in ROOT.glob("examples/*/flow.yaml")] + [TRIAGE.replace("agent:", "agnt:")]
    assert [schema.is_valid(yaml.safe_load(text)) for text in files] == [True, True, False]


def test_the_gate_protects_what_a_flow_reads_and_sends_and_nothing_more(load):
    class Terser(Event, name="risk.scored"):
        risk: float

    class Renamed(Event, name="risk.scored"):
        score: float

    class Fuller(Claim, name="claim.submitted"):
        country: str

    def blocked(takes, returns):
        def handler(claim): ...

        handler.__annotations__ = {"claim": takes, "return": returns}
        changed = agent(owner="risk", name="risk_score", subscribe=False)(handler)
        return [one.message for one in review(Proposal(mesh, [changed.contract])).findings if one.blocks]

    [triage] = flow_agents([load(TRIAGE)], MESH, [])
    mesh = MESH.model_copy(update={"agents": (*MESH.agents, triage.contract)})
    assert blocked(Claim, Terser) == []
    assert all("triage (team claims)" in blocked(*models)[0] for models in [(Claim, Renamed), (Fuller, Risk)])


@pytest.mark.parametrize("is_declared", [True, False])
def test_one_flows_literal_does_not_limit_what_others_send_or_read(is_declared):
    @agent(owner="risk", subscribe=False)
    def settle(claim: Claim) -> Settled: ...

    def settling(name, claim_id):
        made = Flow(name, owner="risk", input=Claim, output=Settled)
        made.output("end", {"claim_id": claim_id, "paid": True})
        return made

    reader = Flow("reader", owner="ledger", input=Settled, output="claim.booked")
    reader.output("end", {"id": "{{input.claim_id}}"})
    flows = [settling("card", "card"), settling("cash", "cash"), settling("any", "{{input.claim_id}}"), reader]
    mesh = Snapshot(whole_mesh=True, agents=(risk_score.contract, *[settle.contract] * is_declared))
    first = [one.contract for one in flow_agents(flows, mesh, [])]
    assert [one.message for one in review(Proposal(mesh, first)).findings if one.blocks] == []
    again = flow_agents(flows, mesh.model_copy(update={"agents": (*mesh.agents, *first)}), [])
    assert [one.contract.digest for one in again] == [one.digest for one in first]
