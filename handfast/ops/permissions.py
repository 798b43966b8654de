"""The least that each kind of NATS user must be allowed, as `permissions` in a server's configuration. No I/O.

No user is given `allow_responses`. With it, a user could acknowledge any delivery that it overhears, and could write
to any subject by naming that as the reply address of a request to itself. No team is given direct get either, which
copies a stored message with all its headers to any reply address.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from handfast.contracts.contract import Contract
from handfast.coordinator.sidecar import QUESTIONS
from handfast.core.facts import DECISION_LABELS, label_token, run_token
from handfast.core.step import reply_label
from handfast.core.threads import THREADS
from handfast.engine.stop_requests import WAKE_LABEL
from handfast.engine.watches import named_types
from handfast.settings import UNNAMED

Role = Literal["gateway", "operator", "admin"]

_MOST_FALLBACKS_IN_A_STEP = 16


class Permissions:
    def __init__(self, namespace: str) -> None:
        self._ns, self._log = namespace, f"{namespace}_log"
        self._streams = [
            *(f"{namespace}_{part}" for part in ("log", "registry", "table", "presence")),
            f"OBJ_{namespace}_blobs",
        ]

    def of_team(
        self,
        own: Sequence[Contract],
        others: Sequence[Contract],
        publisher: str,
        publishes: Sequence[str],
        *,
        sidecar: bool = False,
        in_format_1: Collection[str] = (),
    ) -> dict[str, Any]:
        """Return the permissions of a team's user.

        Each contract has the log name of its agent, or stands once for each name that may be that. With `sidecar`, the
        team's services answer the sidecar API. `in_format_1` has the log names of the agents that speak only the wire
        protocol, and so read no stop requests.
        """
        ns, allow, deny, hears = self._ns, self._reading(), [], []
        allow += [f"{ns}.table.uses.*.*.*.{client}.*.*" for client in (run_token(publisher), UNNAMED)]
        for contract in own:
            allow += self._of_agent(contract)
            if contract.name in in_format_1:
                allow += self._of_a_stock_client(contract)
        if own:
            allow += self._serving()
            allow += [f"{ns}.run.*.stop.{name}.*.*" for name in _within_reach(own, others) if name in in_format_1]
            deny += [f"{ns}.run.*.*.*.*.{label}" for label in DECISION_LABELS]
            hears += [f"{ns}.ping.*"]
        if any(contract.may_cancel for contract in own):
            allow += [f"{ns}.run.*.stop._root.*._cancelled", f"{ns}.table.cancelled.*"]
        if sidecar:
            allow += [f"{ns}.desk.*", f"_INBOX.{ns}.>"]
            hears += [f"{ns}.desk.*"]
        if publishes:
            allow += [f"{ns}.registry.publisher.{publisher}", f"{ns}.table.bridge.{publisher}.*"]
            types = map(label_token, [*publishes, "handfast.unforwarded"])
            allow += [f"{ns}.run.*.out.{author}.*.{label}" for label in types for author in ("_root", "_later")]
        return self._block(allow, deny, hears)

    def of_role(self, role: Role) -> dict[str, Any]:
        ns, allow = self._ns, self._reading()
        allow += [f"{ns}.run.*.{kind}.*.*.*" for kind in ("to", "answer", "stop")]
        allow += [f"{ns}.run.*.*._root.*.*", f"{ns}.run.*.out._later.*.*", f"{ns}.table.>"]
        allow += [f"$JS.API.DIRECT.GET.{ns}_{part}" for part in ("log", "table")]
        if role != "gateway":  # Retiring and promoting, and failing what a retired agent leaves behind.
            allow += [f"{ns}.registry.>", f"{ns}.run.*.*.*.*._failed"]
            allow += [f"$JS.API.CONSUMER.LIST.{self._log}", f"$JS.API.CONSUMER.DELETE.{self._log}.*"]
        if role == "admin":
            verbs = ("CREATE", "UPDATE", "DELETE", "PURGE", "SNAPSHOT", "RESTORE", "MSG.DELETE", "LEADER.STEPDOWN")
            allow += [f"$JS.API.STREAM.{verb}.{stream}" for verb in verbs for stream in self._streams]
            allow += [f"$JS.SNAPSHOT.{verb}.{stream}.>" for verb in ("ACK", "RESTORE") for stream in self._streams]
            allow += [f"$JS.API.CONSUMER.CREATE.{self._log}.*", f"{ns}.alive._prune", f"{ns}.stored._pruned"]
            allow += self._scrubbing() + self._rebuilding_the_log()
        return self._block(allow, [], [])

    def _scrubbing(self) -> list[str]:
        """Erasing marks the end of the log. It and restoring ask each node how far it has come, through a consumer."""
        streams = (f"{self._ns}_registry", f"{self._ns}_table", f"OBJ_{self._ns}_blobs")
        probes = [f"$JS.API.CONSUMER.{verb}.{stream}.*" for verb in ("CREATE", "DELETE") for stream in streams]
        return [f"{self._ns}.run._scrub", *probes]

    def _rebuilding_the_log(self) -> list[str]:
        """`handfast admin upgrade` keeps a copy of the log in a stream of its own meanwhile."""
        verbs = ("CREATE", "INFO", "MSG.GET", "DELETE")
        return [f"{self._ns}.upgrade.>", *(f"$JS.API.STREAM.{verb}.{self._ns}_upgrade" for verb in verbs)]

    def _reading(self) -> list[str]:
        """And what anybody may have to write: attachments, large data, and the list of live replicas."""
        return [
            *(f"$JS.API.STREAM.{verb}.{stream}" for verb in ("INFO", "MSG.GET") for stream in self._streams),
            "$JS.API.INFO",
            "$SYS.REQ.SERVER.PING.JSZ",  # It shows whether the server syncs, and is answered only if it is imported.
            f"$JS.API.CONSUMER.INFO.{self._log}.*",
            f"$JS.API.STREAM.CREATE.{self._ns}_presence",
            f"$O.{self._ns}_blobs.*.*",
            f"{self._ns}.alive._room",  # Publishers of large runs take turns through this lock.
            f"{self._ns}.ping.*",
        ]

    def _serving(self) -> list[str]:
        """Return what every team that has agents needs, whichever they are."""
        ns = self._ns
        return [
            # Calling an agent, answering as its fallback, and having it look for a stop request.
            f"{ns}.run.*.to.*.*._call-0",
            *(f"{ns}.run.*.answer.*.*.{reply_label(nth + 1)}" for nth in range(_MOST_FALLBACKS_IN_A_STEP)),
            f"{ns}.run.*.answer.*.*.{WAKE_LABEL}",
            f"{ns}.table.budget.*",
            f"{ns}.table.usage.>",
            f"{ns}.table.index.>",
            *(f"{ns}.desk.{question}" for question in QUESTIONS),
            f"_INBOX.{ns}.*.*",  # A ping is answered there. Every other answer goes to a longer subject.
        ]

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
            *self._consuming(_consumers(contract)),
            *([f"$JS.API.CONSUMER.DELETE.{self._log}.{name}~watch"] if contract.join or contract.flow else ()),
        ]

    def _of_a_stock_client(self, contract: Contract) -> list[str]:
        """Return what the NATS clients of other languages use to create consumers and to read objects."""
        blobs, names = f"OBJ_{self._ns}_blobs", ("mail", f"input~{label_token(contract.input.name)}")
        consumers = [f"{self._log}.{contract.name}~{name}" for name in names]
        return [
            *(f"$JS.API.CONSUMER.DURABLE.CREATE.{consumer}" for consumer in consumers),
            *(f"$JS.API.CONSUMER.CREATE.{consumer}.>" for consumer in consumers),
            *(f"$JS.API.CONSUMER.{verb}.{blobs}.>" for verb in ("CREATE", "INFO", "MSG.NEXT", "DELETE")),
            f"$JS.API.CONSUMER.CREATE.{blobs}",
            f"$JS.FC.{blobs}.>",
            f"$JS.FC.*.*.{blobs}.>",
        ]

    def _consuming(self, names: Iterable[str]) -> list[str]:
        """An acknowledgement has two forms. They differ in length, so that neither pattern fits another consumer's."""
        acks = ("$JS.ACK.{}.*.*.*.*.*", "$JS.ACK.*.*.{}.*.*.*.*.>")
        forms = ("$JS.API.CONSUMER.CREATE.{}", "$JS.API.CONSUMER.MSG.NEXT.{}", *acks)
        return [form.format(f"{self._log}.{name}") for name in names for form in forms]

    def _block(self, allow: list[str], deny: list[str], hears: list[str]) -> dict[str, Any]:
        echoes = (f"{self._ns}.{echo}.>" for echo in ("stored", "registered", "text"))
        return {
            "publish": {"allow": list(dict.fromkeys(allow)), "deny": deny},
            "subscribe": {"allow": [f"_INBOX.{self._ns}.>", *echoes, *hears]},
        }


def _consumers(contract: Contract) -> list[str]:
    own = ["calls", "mail", "soon", "parked", "dispatches", "cancelled", f"input~{label_token(contract.input.name)}"]
    if contract.join:
        own.append(f"deadline~{label_token(contract.input.name)}")
    if contract.flow:
        own.append("replies")
    if contract.join or contract.flow:
        own += ["watch", *(f"watch~{label_token(label)}" for label in sorted(named_types(contract)))]
    return [f"{contract.name}~{purpose}" for purpose in own]


def _within_reach(own: Sequence[Contract], others: Sequence[Contract]) -> list[str]:
    """Return the other teams' agents whose steps a team may have to stop, as far as the contracts tell."""
    if any(contract.may_cancel for contract in own):
        return sorted({contract.name for contract in others})
    by_name = {name: contract for contract in others for name in contract.names}
    found, todo = set[str](), list(own)
    while todo:
        flow = (contract := todo.pop()).flow
        of_nodes = [name for node in flow.bodies for name in flow.fallbacks_of(node)] if flow else []
        for other in filter(None, map(by_name.get, (*contract.called, *contract.fallbacks, *of_nodes))):
            if other.name not in found:
                found.add(other.name)
                todo.append(other)
    return sorted(found)
