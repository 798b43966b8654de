from hypothesis import given
from hypothesis import strategies as st

from handfast.core.catalog import Catalog
from handfast.core.records import RECORD, Deployed, Retirement

from support.simulation import contract


def owed(catalog, event_type):
    return [seq for seq in range(1, 13) if catalog.owing(event_type, seq)]


def test_an_agent_owes_steps_only_between_its_deploy_and_its_retirement():
    one = contract("one", "a")
    records = [Deployed(at=2, contracts=[one]), Retirement(at=5, agent="one"), Deployed(at=10, contracts=[one])]
    assert owed(Catalog(records), "a") == [3, 4, 5, 11, 12]


def test_a_new_contract_keeps_the_subscription_unless_its_input_changes():
    catalog = Catalog(
        [
            Deployed(at=2, contracts=[contract("one", "a")]),
            Deployed(at=4, contracts=[contract("one", "a", ["x"])]),
            Deployed(at=6, contracts=[contract("one", "b")]),
            Deployed(at=8, contracts=[contract("one", "b", subscribes=False)]),
        ]
    )
    assert (owed(catalog, "a"), owed(catalog, "b")) == ([3, 4, 5, 6], [7, 8])


def test_backfill_reaches_back_only_for_a_first_subscription():
    deploy = Deployed(at=2, contracts=[contract("one", "a")], backfill=True)
    records = [deploy, Retirement(at=4, agent="one"), deploy.model_copy(update={"at": 11})]
    assert owed(Catalog(records), "a") == [1, 2, 3, 4, 12]


def test_a_join_watches_every_outcome_of_the_steps_on_its_way_and_no_others():
    shapes = [
        ("t", ["m", "dead_end"]),
        ("m", ["wanted"]),
        ("t", ["other"]),
        ("before", ["t"]),
        ("far", ["wanted", "x"]),
    ]
    catalog = Catalog(Deployed(at=0, contracts=[contract(f"a{n}", *shape)]) for n, shape in enumerate(shapes))
    assert catalog.on_the_way("t", frozenset(["wanted"])) == {"m", "dead_end", "wanted"}


@given(st.lists(st.sampled_from(["rename", "roll back", "restart", "retire, then rename"]), max_size=8))
def test_through_any_renames_one_agent_owes_each_event_and_answers_to_every_name(moves):
    contracts = [contract("one", "a")]
    catalog = Catalog([Deployed(at=0, contracts=contracts)])
    for at, move in enumerate(moves, 1):
        if move.startswith("retire"):
            catalog.apply(Retirement(at=10 * at - 5, agent="one", released=at % 2 == 0))
        if move.endswith("rename"):
            contracts.append(contracts[0].but(name=f"name{at}", formerly=tuple(one.name for one in contracts)))
        deployed = contracts[0 if move == "roll back" else -1]
        record = Deployed.of([deployed], {deployed.name: catalog.log_name_for(deployed)}, at=10 * at)
        catalog.apply(RECORD.validate_json(record.model_dump_json()))
        assert catalog.current() == {deployed.name: deployed}
    assert {tuple(catalog.owing("a", seq)) for seq in range(1, 100)} == {("one",)}
    assert {catalog.log_name(one.name) for one in contracts} == {"one"}
