from handfast import agent

from support.events import Answer, Ask


@agent(owner="a")
async def echo(ask: Ask) -> Answer:
    return Answer()


async def test_runs_are_labelled_and_found_over_http(stack, gateway):
    await stack.register(echo)
    for number in range(5):
        labels = {"label": [f"customer=C/{number % 2} é", "region=eu"]}
        await gateway.post("/api/events/test.ask", json={}, params=labels, headers={"Idempotency-Key": f"r{number}"})
    query = "label=customer%3DC/0+é&label=region%3Deu&status=waiting&type=test.ask&waiting_on=echo&since=1h&id_prefix=r"
    pages = await gateway.pages(f"/api/runs?limit=2&{query}")
    assert [[run["run_id"] for run in page] for page in pages] == [["r4", "r2"], ["r0"]]
    assert pages[1][0]["labels"] == {"customer": "C/0 é", "region": "eu"}
    for nothing in ("code=X", "until=1h", "status=failed"):
        assert (await gateway.get(f"/api/runs?{nothing}")).json() == []
    for wrong in ("labels=a%3Db", "label=a", "status=faild", "since=soon"):
        assert (await gateway.get(f"/api/runs?{wrong}")).status_code in (400, 422), wrong
    assert (await gateway.post("/api/events/test.ask?label=a", json={})).status_code in (400, 422)
    assert len((await gateway.get("/api/runs")).json()) == 5
