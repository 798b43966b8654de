"""A FastStream application in the mesh."""

import contextlib
import itertools
import json
from collections import Counter

import pytest
from faststream import Context, FastStream
from faststream.nats import JStream, NatsBroker

from handfast import Event, Rename, agent
from handfast.contracts.exceptions import DeclarationError
from handfast.faststream import AppMesh, forward

from support import Stack, until
from support.events import Answer, Ask, Left, Right


class Newer(Event, name="test.answer", version=2, changes={2: [Rename("text", "words")]}):
    words: str = ""


async def test_it_publishes_hosts_agents_and_subscribes_durably_in_its_own_version(stack):
    heard, prefix = [], stack.settings["namespace"] + "x"

    @agent(owner="a")
    async def echo(ask: Ask) -> Answer:
        return Answer(text=ask.text)

    def application():
        app = FastStream(broker := NatsBroker(stack.settings["url"], logger=None))
        mesh = AppMesh(app, echo, **stack.settings)

        @broker.subscriber(f"{prefix}.in")
        async def incoming(text: str, mesh=Context()):  # noqa: B008
            await mesh.publish(Ask(text=text), run_id=text)

        @mesh.subscriber(owner="crm")
        async def way_out(answer: Newer) -> None:
            await broker.publish(answer.words, f"{prefix}.out")

        @broker.subscriber(f"{prefix}.out")
        async def outgoing(text: str):
            heard.append(text)

        return app

    async with application() as app:
        await app.broker.publish("one", f"{prefix}.in")
        await until(lambda: heard)
    assert await stack.mesh.replicas() == {}
    await stack.mesh.publish(Ask(text="while it was down"))
    async with application():
        assert await until(lambda: heard[1:]) == ["while it was down"]


async def test_forward_keeps_what_is_of_another_type_too_large_or_without_a_steady_id(stack):
    name = stack.settings["namespace"] + "x"
    app = FastStream(broker := NatsBroker(stack.settings["url"], logger=None))
    AppMesh(app, max_event_bytes=4000, **stack.settings)
    ids = iter(range(99))
    stream = JStream(name, subjects=[f"{name}.>"])
    forward(broker, f"{name}.left", Left, stream=stream, run_id=lambda _, message: message.headers["id"])
    forward(broker, f"{name}.ask", Ask, stream=stream, run_id=lambda _: str(next(ids)))

    async def all_stored():
        return facts if len(facts := await stack.facts()) == 6 else None

    async with app:
        await broker.publish('{"text": "é"}\r\n'.encode("utf-8-sig"), f"{name}.left", headers={"id": "good"})
        await broker.publish({"a": 1}, f"{name}.left", headers={"id": "1", "ce-type": "test.right"})
        await broker.publish({"text": "x" * 5000}, f"{name}.left", headers={"id": "2"})
        await broker.publish({}, f"{name}.left")
        await broker.publish({}, f"{name}.ask")
        await broker.publish({"b": 1}, f"{name}.left", headers={"id": "3", "ce-dataversion": "2"})
        facts = await until(all_stored)
    assert await stack.mesh.run("good").result(Left) == Left(text="é")
    kept = [json.loads(fact.data) for fact in facts if fact.address.label == "handfast.unforwarded"]
    assert sorted((one["reason"][:20], one["is_whole"]) for one in kept) == [
        ("it is version '2', w", True),
        ("its ce-type is 'test", True),
        ("run_id= gives no id,", True),
        ("run_id= or metadata=", True),
        ("the event is over th", False),
    ]


async def test_each_namespace_gets_every_message_of_each_type_and_drops_none(stack, tmp_path):
    name = stack.settings["namespace"] + "x"

    async def stored(one):
        facts = await until(lambda: all_of(one))
        return Counter(fact.address.label for fact in facts)

    async def all_of(one):
        return facts if len(facts := await one.facts()) >= 11 else None

    async with contextlib.AsyncExitStack() as cleanup:
        other = await cleanup.enter_async_context(Stack(tmp_path, **stack.settings | {"namespace": name + "y"}))
        app = FastStream(broker := NatsBroker(stack.settings["url"], logger=None))
        for one, model in itertools.product((stack, other), (Left, Right)):
            forward(broker, name, model, stream=JStream(name), run_id=lambda event: event.text, mesh=one.mesh)
        await cleanup.enter_async_context(app)
        await broker.publish({"text": "of no type"}, name)
        for number in range(8):
            headers = {"ce-type": "test.right" if number % 2 else "test.left"}
            await app.broker.publish({"text": str(number), "customer": "one"}, name, headers=headers)
        await app.broker.publish({"text": "7", "customer": "another"}, name, headers=headers)
        for one in (stack, other):
            assert await stored(one) == {"test.left": 4, "test.right": 4, "handfast.unforwarded": 3}


async def test_forward_labels_its_runs_and_keeps_a_message_whose_labels_are_wrong(stack):
    name = stack.settings["namespace"] + "x"
    app = FastStream(broker := NatsBroker(stack.settings["url"], logger=None))
    AppMesh(app, **stack.settings)

    def labels(ask, message):
        return {"customer": json.loads(message.headers["customer"]), "text": ask.text}

    forward(broker, name, Ask, stream=JStream(name), run_id=lambda ask: ask.text, labels=labels)

    async def all_kept():
        return facts if len(facts := await stack.facts(label="handfast.unforwarded")) == 3 else None

    async with app:
        # The second "a" is the same message again, as if a deploy had changed its labels meanwhile.
        for text, customer in (("a", "C-7"), ("b", "C-8"), ("c", "C-7"), ("a", "C-9"), ("d", 7)):
            await broker.publish({"text": text}, name, headers={"customer": json.dumps(customer)})
        await broker.publish({"text": "e"}, name)
        await broker.publish({"text": "b", "more": 1}, name, headers={"customer": '"C-6"'})
        not_text, missing, _ = [json.loads(fact.data)["reason"] for fact in await until(all_kept)]
    assert sorted(run.run_id for run in await stack.mesh.runs(labels={"customer": "C-7"})) == ["a", "c"]
    assert [run.type for run in await stack.mesh.runs(labels={"customer": "C-6"})] == ["handfast.unforwarded"]
    assert "customer" in not_text
    assert "labels= raised KeyError('customer')" in missing


def test_labels_that_are_not_a_function_are_refused():
    with pytest.raises(DeclarationError, match="test_faststream.py.*labels= takes a plain function"):
        forward(NatsBroker(), "orders", Ask, stream="orders", run_id=lambda ask: ask.text, labels={"from": "shop"})


def test_a_source_that_would_lose_messages_is_refused():
    with pytest.raises(DeclarationError, match="test_faststream.py.*Name a JetStream stream"):
        forward(NatsBroker(), "orders", Ask, run_id=lambda ask: ask.text)
