"""This module makes the tool calls that a model asks for: it checks each, has it approved, and runs it once."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from handfast.contracts import errors, jsontext
from handfast.contracts.blobs import OWN_RUN
from handfast.contracts.references import first_missing, references_among
from handfast.core.effects import Claim
from handfast.core.entries import TOOL, Memo
from handfast.core.facts import digest
from handfast.llm.context import StepContext
from handfast.llm.history import ToolCall
from handfast.llm.tools import COPY_A_FILE, Checked, LostResult, Offer, ToolError
from handfast.llm.wire import ToolRequest
from handfast.telemetry import traces
from handfast.telemetry.secrets import MASK, Concealer
from handfast.threads import containing_exits, to_the_end


@dataclass
class ToolCaller:
    """A tool caller makes the tool calls of one conversation."""

    context: StepContext
    claim: Claim
    tools: dict[str, Offer]
    most_output: int
    time_left: Callable[[], float]

    def __post_init__(self) -> None:
        self._host, self._concealer = self.context._host, Concealer()

    async def call(self, key: str, wanted: ToolRequest, *, may_be_stored: bool) -> ToolCall:
        async with self._host.lock(key):  # An earlier attempt's thread may still be running this tool call.
            if may_be_stored and (stored := await self._host.recall(key)):
                return ToolCall.model_validate_json(stored)
        call = ToolCall(tool=wanted.name, arguments=wanted.arguments)
        try:
            if (offer := self.tools.get(wanted.name)) is None:
                raise ToolError(f"there is no such tool. There are: {', '.join(self.tools) or 'none'}")
            with containing_exits():
                checked = await self._permitted(key, offer, call)
        except ToolError as error:
            call.error = self._bounded(str(error))
            return await self._kept(key, call)
        using = self._use(key, offer, checked, call)
        return await (to_the_end(using) if offer.in_a_thread else using)

    async def _permitted(self, key: str, offer: Offer, call: ToolCall) -> Checked:
        checked = offer.check(text := call.arguments.strip() or "{}")
        written = jsontext.loads(text.encode(errors="replace"), as_written=True)
        if MASK in self._concealer.whole(shown := jsontext.as_text(checked.shown, ensure_ascii=False)):
            raise ToolError("the arguments hold a credential, which may not be passed on")
        await _require_attachments(written)
        await self.context._effects.confirm(self.claim)
        if offer.approval:
            # A generated default may differ on each attempt, so run with the arguments that the approver first saw.
            first = await self._host.keep(f"{key}.arguments", shown.encode())
            approved = jsontext.loads(first, as_written=True)
            if checked.shown != approved:
                checked = offer.check(jsontext.as_text(_restored(written, checked.shown, approved)))
            if checked.shown != approved:
                raise ToolError("the arguments are no longer the ones that approval was asked for")
        call.arguments = checked.shown
        if offer.approval and (why := await self._host.approve(key, offer.approval, offer.name, checked.shown)):
            raise ToolError(f"it was not approved: {why}")
        return checked

    async def _use(self, key: str, offer: Offer, checked: Checked, call: ToolCall) -> ToolCall:
        in_flight = self.context._effects.in_flight
        async with self._host.lock(key):
            await in_flight.admit()
            with nullcontext() if offer.is_a_call else in_flight.effect():
                try:
                    with containing_exits():
                        call.result = self._bounded(await self._run(offer, checked.given, key))
                except ToolError as error:
                    call.error = self._bounded(str(error))
                except LostResult as error:  # A later attempt must not run the tool again.
                    call.result = "(The tool has run, but its result could not be passed on.)"
                    await self._kept(key, call)
                    raise errors.InvalidOutput(str(error)) from None
                return await self._kept(key, call)

    async def _kept(self, key: str, call: ToolCall) -> ToolCall:
        data = call.model_dump_json(exclude_defaults=True).encode()
        return ToolCall.model_validate_json(await to_the_end(self._host.keep(key, data, Memo(topic=TOOL))))

    async def _run(self, offer: Offer, arguments: Any, key: str) -> str:
        if self.context.stopped:
            raise asyncio.CancelledError
        own = self.context._for_tool(digest(self.context.idempotency_key, key), in_a_thread=offer.in_a_thread)
        left = self.time_left()
        try:
            async with asyncio.timeout(offer.timeout and min(offer.timeout, left)) as limit:
                with _tool_span(offer.name), own._effects.making(own._effects.claim_key(key, offer.name)):
                    own._effects.begun.add(key)
                    return await offer.run(arguments, own)
        except TimeoutError:
            if not limit.expired():
                raise
            raise ToolError("it ran out of time, and may or may not have had its effect") from None

    def _bounded(self, text: str) -> str:
        most = self.most_output
        cut = f"\n(cut off: {len(text) - most:,} more characters)" if len(text) > most else ""
        return self._concealer.whole(text[: most + 1000])[:most].encode(errors="replace").decode() + cut


async def _require_attachments(arguments: Any) -> None:
    """Raise ToolError if the model has written a reference whose bytes the run does not have."""
    if OWN_RUN.get() is None:  # A test is calling the handler directly, so there is no run.
        return
    if blob := await first_missing(reference.blob for reference in references_among(arguments)):
        raise ToolError(f"the arguments are wrong: this run has no file {blob.name!r} like that. {COPY_A_FILE}")


def _restored(written: Any, shown: Any, approved: Any) -> Any:
    """Return what the model wrote, with the approved value in each place where `shown` now has another.

    The approved arguments cannot be checked as a whole, because their validators have changed them once already.
    """
    if shown == approved:
        return written
    if all(isinstance(one, dict) for one in (written, shown, approved)):
        changed = (key for key in approved if key not in shown or shown[key] != approved[key])
        return written | {key: _restored(written.get(key), shown.get(key), approved[key]) for key in changed}
    if all(isinstance(one, list) for one in (written, shown, approved)) and len(written) == len(shown) == len(approved):
        return list(map(_restored, written, shown, approved))
    return approved


def _tool_span(name: str) -> traces.Span:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return traces.span(f"execute_tool {name}", "INTERNAL", attributes)
