"""Requests generated from the gateway's own OpenAPI document, valid and not."""

from handfast.demo.finance.agents import finance
from handfast.demo.legal.agents import legal, legal_basic
from handfast.demo.renewals.agents import renewal
from handfast.demo.sales.agents import sales

from support import ROOT, run_command, until
from support.gateway import ADMIN

CONFIG = """
[parameters]
timeout = 0.01

[dictionaries]
runs = {{ values = ["known"] }}
cases = {{ values = ["{case}"] }}
agents = {{ values = ["sales", "renewal", "finance"] }}
types = {{ values = ["renewal.requested", "legal.reviewed"] }}

[parameters.run_id]
dictionary = "runs"
probability = 0.5

[parameters."path.id"]
dictionary = "cases"
probability = 0.5

[parameters."path.agent"]
dictionary = "agents"
probability = 0.7

[parameters."path.type"]
dictionary = "types"
probability = 0.7

[[operations]]
include-path = "/api/runs/{{run_id}}/events"
parameters = {{ run_id = "over" }}
"""


async def test_no_request_is_a_server_error_or_gets_an_undocumented_answer(stack, gateway):
    await stack.serve(sales, finance, legal, legal_basic, renewal)
    await stack.mesh.publish_json(
        "renewal.requested", (ROOT / "handfast/demo/request.json").read_bytes(), run_id="known"
    )
    await stack.mesh.publish_json("renewal.requested", b'{"customer": "", "plan": "team", "seats": 1}', run_id="over")
    [case] = await until(stack.mesh.inbox)
    (stack.folder / "schemathesis.toml").write_text(CONFIG.format(case=case.id))
    done = await run_command(
        ROOT / ".venv/schemathesis/bin/schemathesis",
        *("run", f"{gateway.url}/openapi.json", "--header", f"Authorization: Bearer {ADMIN}"),
        *(
            "--checks",
            "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        ),
        *("--phases", "coverage,fuzzing", "--max-examples", 40, "--seed", 1, "--no-color"),
        cwd=stack.folder,
    )
    print(done.out[-3000:])
    assert done.status == 0, done.out[-8000:]
