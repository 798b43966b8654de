"""The agent in TypeScript, with the permissions that the command line generates."""

from handfast.bus.server.embedded import EmbeddedServer
from handfast.demo.sales.agents import RenewalRequested, sales

from support import ROOT, Stack, settled, until

EXAMPLE = ROOT / "examples/typescript"
TARGETS = ("handfast.demo.sales.agents", EXAMPLE / "support.contract.json")


async def test_it_registers_once_a_service_is_allowed_to_answer(nats_program, tmp_path):
    asked = {"support": ["support", *TARGETS], "sales": ["sales", *TARGETS], "admin": ["--role", "admin"]}
    asked["sidecar"] = [*asked["sales"], "--sidecar"]
    made = {user: (await Stack(tmp_path).cli("admin", "permissions", *given)).json for user, given in asked.items()}
    users = [{"user": name, "password": "p", "permissions": block} for name, block in made.items()]
    with EmbeddedServer(nats_program, tmp_path / "nats", authorization={"users": users}) as server:
        async with Stack(tmp_path, url=server.url, nats_user="admin", nats_password="p") as stack:
            await stack.serve(sales, nats_user="sales")
            process = stack.start(EXAMPLE / "dist/support.js", program=["node"], nats_user="support")
            await until(lambda: "--sidecar" in process.log.read_text())
            assert [one.name for one in await stack.mesh.agents()] == ["sales"]

            await stack.serve(sales, nats_user="sidecar")
            await stack.serving(process)
            for customer in ("Acme", "in the object store " * 200_000):
                run = await stack.mesh.publish(RenewalRequested(customer=customer, plan="team", seats=1))
                assert (await settled(run)).status == "completed"
                assert len(await stack.facts(run=run.id, kind="out", agent="support")) == 1
            assert (await stack.agent("support")).replicas == 1
        assert not [line for line in server.log.read_text().splitlines() if "Violation" in line and "support" in line]
