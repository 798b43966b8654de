"""The sidecar API, which a service offers on the subjects `NAMESPACE.desk.*` if its NATS user is allowed to.

Agents in other languages have no gate and no converters of their own, so they ask a service. The service only answers,
and writes nothing. The agent stores its record itself, with its own permissions.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from pydantic import BaseModel, ValidationError

from handfast.bus.client import Bus
from handfast.bus.connection import NotPermitted
from handfast.bus.consumer import Consumer
from handfast.contracts.errors import AgentError, Failure, InvalidInput
from handfast.contracts.events import encode
from handfast.contracts.exceptions import BusError, BusUnavailable, HandfastError, NotFound, UsageError, explain
from handfast.coordinator.foreign import foreign_agent
from handfast.coordinator.live_gate import LiveGate
from handfast.flows.data import model_of
from handfast.registry.reader import Reader
from handfast.registry.store import Deployment, Registry

logger = logging.getLogger("handfast")

QUESTIONS = ("register", "standing", "convert")
_PROBE = "permitted"
"""Only a user that may answer the questions may also send a request with this name."""
_PROBE_TIMEOUT = 1.0


class _Registering(BaseModel):
    contract: dict[str, Any]
    accept: dict[str, str] = {}


class _Asking(BaseModel):
    agent: str
    contract: str


class _Converting(_Asking):
    run: str
    seq: int


class SidecarApi:
    def __init__(self, bus: Bus, registry: Registry) -> None:
        self._bus, self._registry, self._reader = bus, registry, Reader(bus.log, registry)

    @contextlib.asynccontextmanager
    async def offered(self) -> AsyncIterator[None]:
        """Answer requests for as long as the block lasts, unless this NATS user may not."""
        connection, prefix = self._bus.connection, f"{self._bus.settings.namespace}.desk"
        async with contextlib.AsyncExitStack() as cleanup:
            with contextlib.suppress(NotPermitted):
                with contextlib.suppress(BusUnavailable):  # The server refuses at once, so silence is consent.
                    await connection.request(f"{prefix}.{_PROBE}", timeout=_PROBE_TIMEOUT)
                cleanup.push_async_callback(connection.answer(f"{prefix}.*", self._answer).drain)
            yield

    async def _answer(self, subject: str, data: bytes) -> bytes:
        questions: dict[str, tuple[type[BaseModel], Callable[[Any], Awaitable[dict[str, Any]]]]] = {
            "register": (_Registering, self._register),
            "standing": (_Asking, self._standing),
            "convert": (_Converting, self._convert),
        }
        try:
            if (question := questions.get(subject.rpartition(".")[2])) is None:
                raise UsageError(f"ask for one of {', '.join(questions)}")
            answer = await question[1](question[0].model_validate_json(data))
        except ValidationError as error:
            answer = {"refused": f"the request is not valid: {explain(error)}"}
        except BusError as error:
            answer = {"unavailable": str(error)}
        except HandfastError as error:
            answer = {"refused": str(error)}
        if len(text := json.dumps(answer).encode()) > self._bus.connection.client.max_payload:
            return json.dumps({"refused": "the answer is too large for one NATS message."}).encode()
        return text

    async def _register(self, asked: _Registering) -> dict[str, Any]:
        agent = foreign_agent(json.dumps(asked.contract).encode(), "the request's contract")
        gate = LiveGate(self._bus, self._registry, [agent])
        admit = functools.partial(gate.admit, asked.accept, enforce=True)
        deployment = Deployment([agent.contract], {agent.name: agent.name}, admit)
        record, revision = await self._registry.decided(functools.partial(self._registry.record_of, deployment))
        answer: dict[str, Any] = {"contract": agent.contract.digest}
        if record:
            subject = self._bus.ledger.subject(record.key)
            answer["store"] = {"subject": subject, "after": revision, "record": record.model_dump_json()}
        return answer

    async def _standing(self, asked: _Asking) -> dict[str, Any]:
        known, log = (await self._registry.refresh()).agent(asked.agent), self._bus.log
        event_type = known.history.get(asked.contract, known.contract).input.name
        subscriptions = known.subscriptions_to(event_type)
        consumers = [Consumer(log, asked.agent, "mail").config(known.first_seq)]
        if since := known.subscribed_since(event_type):
            consumers.append(Consumer(log, asked.agent, "input", event_type).config(since))
        return {"consumers": consumers, "subscriptions": [[one.since, one.until] for one in subscriptions]}

    async def _convert(self, asked: _Converting) -> dict[str, Any]:
        contract = (await self._registry.refresh()).agent(asked.agent).history.get(asked.contract)
        if contract is None:
            raise NotFound(f"{asked.agent} has no contract {asked.contract!r:.40}.")
        try:
            if (fact := await self._bus.log.at(asked.run, max(asked.seq, 0))) is None:
                raise InvalidInput("it is not in the log")
            return {"data": encode(await self._reader.event(fact, model_of(contract.input))).decode()}
        except AgentError as error:
            return {"failure": Failure.of(error).model_dump(exclude_none=True)}
