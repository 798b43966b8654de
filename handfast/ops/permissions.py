"""The least that each kind of NATS user must be allowed, as `permissions` in a server's configuration. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from handfast.contracts.contract import Contract
from handfast.core.facts import FAILED, NONE, label_token, run_token
from handfast.core.step import reply_label
from handfast.core.threads import THREADS
from handfast.settings import UNNAMED

Role = Literal["gateway", "operator", "admin"]

_MOST_FALLBACKS_IN_A_STEP = 16
_INDEX = "_index"


class Permissions:
    def __init__(self, namespace: str) -> None:
        self._ns, self._log = namespace, f"{namespace}_log"
        self._streams = [
            *(f"{namespace}_{part}" for part in ("log", "registry", "table", "presence")),
            f"OBJ_{namespace}_blobs",
        ]

    def of_team(
        self, own: Sequence[Contract], others: Sequence[Contract], publisher: str, publishes: Sequence[str]
    ) -> dict[str, Any]:
        """Each contract has the log name of its agent, or stands once for each name that may be that."""
        ns, allow, deny = self._ns, self._reading(), []
        allow += [f"{ns}.table.uses.*.*.*.{client}.*.*" for client in (run_token(publisher), UNNAMED)]
        for contract in own:
            allow += self._of_agent(contract)
        if own:
            allow += [
                # Calling an agent, answering as its fallback, and giving up on either.
                f"{ns}.run.*.to.*.*._call-0",
                *(f"{ns}.run.*.answer.*.*.{reply_label(nth + 1)}" for nth in range(_MOST_FALLBACKS_IN_A_STEP)),
                f"{ns}.run.*.stop.*.*.*",
                f"{ns}.table.budget.*",
                f"{ns}.table.usage.>",
                f"{ns}.desk.*",
                *self._indexing(),
            ]
            if any(contract.may_cancel for contract in own):
                allow += [f"{ns}.table.cancelled.*"]
            else:
                deny += [f"{ns}.run.*.stop._root.*.*"]
        if any(contract.join or contract.flow for contract in own):
            # Which types it watches depends on other teams' agents, and a permission cannot match a part of a name.
            allow += self._consuming(["*"])
            deny += self._consuming(name for contract in others for name in _consumers(contract))
        else:
            allow += self._consuming(name for contract in own for name in _consumers(contract))
        if publishes:
            allow += [f"{ns}.registry.publisher.{publisher}", f"{ns}.table.bridge.{publisher}.*"]
            types = map(label_token, [*publishes, "handfast.unforwarded"])
            allow += [f"{ns}.run.*.out.{author}.*.{label}" for label in types for author in ("_root", "_later")]
        return self._block(allow, deny, serves=bool(own))

    def of_role(self, role: Role) -> dict[str, Any]:
        ns, allow = self._ns, self._reading()
        allow += [f"{ns}.run.*.{kind}.*.*.*" for kind in ("to", "answer", "stop")]
        allow += [f"{ns}.run.*.*._root.*.*", f"{ns}.run.*.out._later.*.*", f"{ns}.table.>"]
        allow += self._indexing()
        if role != "gateway":  # Retiring and promoting, and failing what a retired agent leaves behind.
            allow += [f"{ns}.registry.>", f"{ns}.run.*.*.*.*._failed"]
            allow += [f"$JS.API.CONSUMER.LIST.{self._log}", f"$JS.API.CONSUMER.DELETE.{self._log}.*"]
        if role == "admin":
            verbs = ("CREATE", "UPDATE", "DELETE", "PURGE", "SNAPSHOT", "RESTORE", "MSG.DELETE", "LEADER.STEPDOWN")
            allow += [f"$JS.API.STREAM.{verb}.{stream}" for verb in verbs for stream in self._streams]
            allow += [f"$JS.SNAPSHOT.{verb}.{stream}.>" for verb in ("ACK", "RESTORE") for stream in self._streams]
            allow += [f"$JS.API.CONSUMER.CREATE.{self._log}.*", f"{ns}.alive._prune", f"{ns}.stored._pruned"]
        return self._block(allow, [], serves=False)

    def _reading(self) -> list[str]:
        """And what anybody may have to write: attachments, large data, and the list of live replicas."""
        return [
            *(f"$JS.API.STREAM.{verb}.{stream}" for verb in ("INFO", "MSG.GET") for stream in self._streams),
            "$JS.API.INFO",
            f"$JS.API.CONSUMER.INFO.{self._log}.*",
            f"$JS.API.STREAM.CREATE.{self._ns}_presence",
            f"$O.{self._ns}_blobs.*.*",
            f"{self._ns}.ping.*",
        ]

    def _indexing(self) -> list[str]:
        """Return what it takes to keep the index of runs, which follows the log through a consumer of its own."""
        consumer = f"$JS.API.CONSUMER.DELETE.{self._log}.{_INDEX}"
        return [f"{self._ns}.table.index.>", consumer, *self._consuming([_INDEX])]

    def _of_agent(self, contract: Contract) -> list[str]:
        ns, name = self._ns, contract.name
        return [
            f"{ns}.run.*.*.{name}.*.*",
            f"{ns}.registry.agent.{name}",
            f"{ns}.alive.{name}.*.*",
            f"{ns}.text.*.{name}.*",
            f"{ns}.table.{THREADS}.{run_token(contract.owner)}.*",
            f"{ns}.table.*.*.*.*.{run_token(name)}.*.*",
            *(f"{ns}.table.{state}.{name}" for state in ("breaker", "rate", "schedule", "line")),
            *(f"{ns}.run.*.out._root.*.{label_token(event_type)}" for event_type in contract.first_events),
        ]

    def _consuming(self, names: Iterable[str]) -> list[str]:
        starts = ("$JS.API.CONSUMER.CREATE.{}", "$JS.API.CONSUMER.MSG.NEXT.{}", "$JS.ACK.{}.>", "$JS.ACK.*.*.{}.>")
        return [start.format(f"{self._log}.{name}") for name in names for start in starts]

    def _block(self, allow: list[str], deny: list[str], *, serves: bool) -> dict[str, Any]:
        hears = [f"_INBOX.{self._ns}.>", *(f"{self._ns}.{echo}.>" for echo in ("stored", "registered", "text"))]
        return {
            "publish": {"allow": list(dict.fromkeys(allow)), "deny": deny},
            "subscribe": {"allow": hears + [f"{self._ns}.ping.*", f"{self._ns}.desk.*"] * serves},
        } | ({"allow_responses": {"max": 1, "expires": "1m"}} if serves else {})


def _consumers(contract: Contract) -> list[str]:
    own = ["calls", "mail", "soon", "parked", "dispatches", "cancelled", f"input~{label_token(contract.input.name)}"]
    if contract.join:
        own += [f"deadline~{label_token(contract.input.name)}"]
        own += [f"watch~{label_token(label)}" for label in (FAILED, NONE, *sorted(contract.join.types))]
    if contract.flow:
        own.append("replies")
    return [f"{contract.name}~{purpose}" for purpose in own]
