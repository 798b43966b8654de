"""With generated permissions, a team keeps the index, and `handfast erase` leaves no node with the customer's text."""

import pytest
from nodes import Cluster

from handfast import Mesh
from handfast.ops.permissions import Permissions

from support import Stack, until
from support.customers import AGENTS, CUSTOMER, files_with, publish_for


@pytest.mark.timeout(400)
async def test_after_an_erase_no_node_has_the_customers_text(nats_program, tmp_path):
    making = Permissions("handfast")
    team = making.of_team([one.contract for one in AGENTS], [], "a", ["customer.claim"])
    grants = {"team": team, "operator": making.of_role("operator"), "admin": making.of_role("admin"), "client": {}}
    users = [{"user": name, "password": "p", "permissions": grant} for name, grant in grants.items()]
    (nodes := tmp_path / "nodes").mkdir()
    async with Cluster(nats_program, nodes, users) as cluster:
        settings = {"url": cluster.url, "nats_password": "p", "tls_ca": cluster.ca}
        async with Stack(tmp_path, nats_user="client", **settings) as stack:
            await stack.serve(*AGENTS, nats_user="team")
            await publish_for(stack.mesh, "Another")
            runs = await publish_for(stack.mesh, CUSTOMER)
            await until(lambda: all(files_with(node.folder, CUSTOMER) for node in cluster.nodes))
            erase = ("erase", "--label", f"customer={CUSTOMER}", "--yes")
            refused = await stack.cli(*erase, nats_user="operator")
            assert (refused.status, "no permission" in refused.err) == (2, True), refused.err
            assert len(await stack.mesh.inbox()) == 2, "a user who may not erase must not cancel the runs either"
            done = await stack.cli(*erase, nats_user="admin")
            assert (done.status, done.out.startswith(f"Erased {len(runs)} runs")) == (0, True), done.err
            assert files_with(nodes, CUSTOMER) == []

            await stack.mesh.decide((await stack.mesh.inbox())[0].id, reject="no")

            async def the_team_has_indexed_everything():
                await stack.mesh.index.room_needed(["log"], exactly=False)
                return stack.mesh.index.head.through == (await stack.mesh.bus.log.stream.bounds())[1]

            await until(the_team_has_indexed_everything)
            async with Mesh(nats_user="team", **settings) as mesh:
                assert len(await mesh.runs(labels={"customer": "Another"})) == len(await mesh.runs()) == len(runs)
            pruned = await stack.cli("prune", "--older-than", "0s", "--failed", "--json", nats_user="admin")
            assert pruned.json["runs"] == len(runs)
