"""One connection to NATS that outlives the server's restarts, and requests that are retried until they are answered."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import logging
import re
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import nats.errors
import tenacity
from nats.aio.client import RawCredentials

from handfast.bus.failover import Failover
from handfast.bus.refusals import NoResponders, TooBusy, TooFewNodes, parse_answer
from handfast.bus.refusals import NotPermitted as NotPermitted
from handfast.bus.refusals import Refused as Refused
from handfast.bus.versions import Version, check_version
from handfast.bus.window import Window
from handfast.bus.wire import Received, WireClient
from handfast.contracts.exceptions import BusError, BusUnavailable, StoreFull, UsageError
from handfast.settings import Settings

logger = logging.getLogger("handfast")
T = TypeVar("T")
Check = Callable[[dict[str, Any]], None]
"""Sees JetStream's answer, and raises BusUnavailable if that is to count as none."""

# Python 3.11 says this whenever a connection that was upgraded to TLS ends.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))

REQUEST_TIMEOUT = 5.0
ACK = b"+ACK"
_RECONNECT_WAIT = 0.25
_SHORT_TIMEOUT, _SHORT_TRIES = 1.0, 12
_ANSWERS_AT_ONCE = 256
_BETWEEN_EXPIRIES = 0.1


class Listener:
    """A subscription that is made again if the client has to be replaced."""

    def __init__(self, connection: Connection, subject: str, callback: Callable[[Received], None], queue: str) -> None:
        self._connection, self.subject, self._callback, self._queue = connection, subject, callback, queue
        self.on_reconnect: Callable[[], None] | None = None
        self.attach()

    def attach(self) -> None:
        self._client = self._connection.client
        self._id = self._client.listen(self.subject, self._queue, self._callback)

    def stop(self) -> None:
        self._connection.listeners.discard(self)
        self._client.stop_listening(self._id)

    async def drain(self) -> None:
        """Stop listening, once what the server has already sent has been received."""
        self._connection.listeners.discard(self)
        if self._client.is_connected:
            with contextlib.suppress(nats.errors.Error, TimeoutError):
                await self._client.drain_one(self._id)
        self.stop()


class Connection:
    """With `patient`, requests are retried for ever, as a service wants; otherwise for `bus_timeout`."""

    def __init__(self, settings: Settings, *, patient: bool = False) -> None:
        self.settings, self.patient = settings, patient
        self.client = WireClient()
        self.listeners: set[Listener] = set()
        self.epoch = 0
        """Goes up whenever the link drops or comes back: whatever was only listened for may have been missed."""
        self.has_checked_syncing = False
        self._inbox = self.new_inbox()
        self._private_inbox, self._pings = f"{self._inbox}.p", f"{settings.namespace}.ping."
        self._deaf: str | None = None
        """Why no answer can be heard, if the inbox was refused."""
        self._failover = Failover()
        self._window = Window()
        self._numbers = itertools.count()
        self._asked: dict[str, tuple[str, asyncio.Future[bytes], float]] = {}
        """The subject, the answer and the deadline of each request, by the subject that its answer comes on."""
        self._expiry: asyncio.TimerHandle | None = None
        self._last_error: Exception | None = None
        self._answering: set[asyncio.Task[None]] = set()
        self._closing = False
        self._replacing: asyncio.Task[None] | None = None
        self.on_reconnect: list[Callable[[], None]] = []
        self.loop: asyncio.AbstractEventLoop | None = None
        """While the connection is open, this is the event loop on which it may be used."""

    def new_inbox(self) -> str:
        """Under the namespace, so that permissions can keep one mesh's answers from another's users."""
        return f"_INBOX.{self.settings.namespace}.{secrets.token_hex(8)}"

    @property
    def server(self) -> dict[str, Any]:
        """What the server said of itself."""
        return self.client.server_info

    @property
    def version(self) -> Version:
        return Version.parse(self.server["version"])

    @property
    def is_clustered(self) -> bool:
        return "cluster" in self.client.server_info

    async def open(self) -> None:
        if self.patient:
            await self.retry(self._connect)
        else:
            await self._connect()
        self.listen(f"{self._inbox}.>", self._answered)
        self.loop = asyncio.get_running_loop()

    async def close(self) -> None:
        self._closing, self.loop = True, None
        for task in filter(None, [self._replacing, *self._answering]):
            task.cancel()
        await self.flush()
        if self.client.options:
            with contextlib.suppress(nats.errors.Error, OSError, RuntimeError):
                await self.client.close()

    async def flush(self) -> None:
        """Wait until the server has received what was sent, unless the link is down."""
        if self.client.is_connected:
            with contextlib.suppress(nats.errors.Error):
                await self.client.flush(2)

    def listen(self, subject: str, callback: Callable[[Received], None], queue: str = "") -> Listener:
        self.listeners.add(listener := Listener(self, subject, callback, queue))
        return listener

    def answer(self, subject: str, respond: Callable[[str, bytes], Awaitable[bytes]]) -> Listener:
        """Answer requests, each of which reaches one of the processes that do so."""

        async def answer_one(request: Received) -> None:
            try:
                await self.send(request.reply, await respond(request.subject, request.data))
            except Exception:
                logger.exception("cannot answer a request on %s", subject)

        def heard(request: Received) -> None:
            # A reply goes to an inbox. Any other address would have us write to a stream for somebody else.
            if request.reply.startswith("_INBOX") and len(self._answering) < _ANSWERS_AT_ONCE:
                self._answering.add(task := asyncio.create_task(answer_one(request)))
                task.add_done_callback(self._answering.discard)

        return self.listen(subject, heard, "handfast")

    async def send(self, subject: str, data: bytes = b"") -> None:
        """Publish something whose loss does no harm."""
        with contextlib.suppress(nats.errors.Error):
            await self.client.publish(subject, data)

    def acknowledge(self, subject: str, data: bytes) -> None:
        """Answer a delivery. If the answer is lost, the server delivers the message again."""
        if data == ACK:
            self.client.post_soon(subject, data)
        else:
            self.client.post(subject, "", "", data)

    def request(
        self, subject: str, data: bytes = b"", headers: str = "", timeout: float = REQUEST_TIMEOUT
    ) -> asyncio.Future[bytes]:
        """Ask once. Unlike nats-py's own request, this gives up at once if the link drops or permission is refused."""
        self._check_the_link()
        answer: asyncio.Future[bytes] = asyncio.Future()
        # Teams answer pings, and their permissions end at that length of subject. So they can forge no other answer.
        inbox = self._inbox if subject.startswith(self._pings) else self._private_inbox
        self.client.post(subject, reply := f"{inbox}.{next(self._numbers)}", headers, data)
        self._asked[reply] = subject, answer, time.monotonic() + timeout
        if self._expiry is None:
            self._expiry = answer.get_loop().call_later(_BETWEEN_EXPIRIES, self._expire_requests)
        return answer

    def _check_the_link(self) -> None:
        if self._closing:
            raise BusError("the connection to NATS is closed")
        if self._deaf:
            raise NotPermitted(self._deaf)
        if not self.client.is_connected:
            raise BusUnavailable("not connected")

    def _expire_requests(self) -> None:
        """One timer serves all requests, which is much cheaper than a timer for each."""
        now = time.monotonic()
        for reply, (_, answer, deadline) in list(self._asked.items()):
            if answer.done() or deadline <= now:
                if not answer.done():
                    self._window.turn_away("no answer in time")
                _fail(answer, BusUnavailable, "no answer in time")
                del self._asked[reply]
        later = asyncio.get_running_loop().call_later
        self._expiry = later(_BETWEEN_EXPIRIES, self._expire_requests) if self._asked else None

    async def api(
        self, operation: str, request: dict[str, Any] | None = None, check: Check | None = None
    ) -> dict[str, Any]:
        return await self.jetstream(f"$JS.API.{operation}", json.dumps(request).encode() if request else b"", "", check)

    async def jetstream(
        self, subject: str, data: bytes, headers: str = "", check: Check | None = None
    ) -> dict[str, Any]:
        """Send a write or an API call until JetStream gives a definite answer."""
        # A cluster drops requests while it chooses a leader, so there the first tries are short.
        short_tries = _SHORT_TRIES if self.is_clustered else 0
        try:  # Setting tenacity up costs as much as the request, so it starts at the second try.
            timeout = _SHORT_TIMEOUT if short_tries else REQUEST_TIMEOUT
            return await self._watched(subject, data, timeout, headers, check)
        except (BusUnavailable, StoreFull):
            timeouts = itertools.repeat(_SHORT_TIMEOUT, short_tries - 1)

            async def again() -> dict[str, Any]:
                return await self._watched(subject, data, next(timeouts, REQUEST_TIMEOUT), headers, check)

            return await self.retry(again)

    async def ask_once(self, subject: str, data: bytes, timeout: float) -> dict[str, Any]:
        return parse_answer(await self.request(subject, data, "", timeout))

    async def try_writes(self, writes: Iterable[tuple[str, bytes, str]]) -> list[int]:
        """Send each subject, data and headers once, without waiting for answers while the window has room.

        Return each sequence, or 0 where none is known. The server may drop any of them and store the next.
        """
        window, writes = self._window, list(writes)
        answers: list[asyncio.Future[bytes]] = []
        seqs = [0] * len(writes)

        def answered(place: int, size: int, sent_in_round: int, answer: asyncio.Future[bytes]) -> None:
            try:
                seqs[place] = parse_answer(answer.result())["seq"]
                window.widen()
            except TooBusy:
                window.narrow(sent_in_round)
            except (BusError, asyncio.CancelledError):
                pass
            finally:
                window.leave(size)

        with contextlib.suppress(BusUnavailable):
            for place, (subject, data, headers) in enumerate(writes):
                if not window.try_enter(size := len(data) + len(headers)):
                    await window.enter(size)
                try:
                    answers.append(self.request(subject, data, headers))
                except BaseException:
                    window.leave(size)
                    raise
                answers[-1].add_done_callback(functools.partial(answered, place, size, window.round))
        await asyncio.gather(*answers, return_exceptions=True)
        await asyncio.sleep(0)  # The callback of an answer that has only just come has yet to run.
        return seqs

    async def try_batch(self, writes: Sequence[tuple[str, bytes, str]]) -> int:
        """Send each subject, data and headers once, as an atomic batch, which is stored in order or not at all.

        Return the last sequence, or 0 unless the batch is known to be stored.
        """
        window, size = self._window, sum(len(data) + len(headers) for _, data, headers in writes)
        batch, seq = f"Nats-Batch-Id: {secrets.token_hex(8)}\r\nNats-Batch-Sequence:", 0
        with contextlib.suppress(BusError):
            if not window.try_enter(size):
                await window.enter(size)
            try:
                self._check_the_link()
                for place, (subject, data, headers) in enumerate(writes[:-1], 1):
                    self.client.post(subject, "", f"{headers}{batch} {place}\r\n", data)
                subject, data, headers = writes[-1]
                commit = f"{headers}{batch} {len(writes)}\r\nNats-Batch-Commit: 1\r\n"
                seq = parse_answer(await self.request(subject, data, commit))["seq"]
            finally:
                window.leave(size)
        return seq

    async def check_node(self, subject: str) -> None:
        """Write to a stream once, only to find out whether this node has lost the others."""
        with contextlib.suppress(BusError):
            await self._watched(subject, b"", _SHORT_TIMEOUT, "")

    async def _watched(
        self, subject: str, data: bytes, timeout: float, headers: str, check: Check | None = None
    ) -> dict[str, Any]:
        is_write, window, size = not subject.startswith("$JS.API"), self._window, len(data) + len(headers)
        if is_write and not window.try_enter(size):
            await window.enter(size)
        asked_at, sent_in_round = time.monotonic(), window.round
        try:
            try:
                answer = parse_answer(await self.request(subject, data, headers, timeout))
            except TooBusy:
                window.narrow(sent_in_round)
                raise
            finally:
                if is_write:
                    window.leave(size)
            if check:
                check(answer)
        except TooBusy:  # The node is in touch with the stream's leader, so another would be no better.
            self._failover.answered(is_write=is_write)
            raise
        except BusUnavailable:
            # One address may be a balancer's, with every node behind it.
            has_choice = self.is_clustered or len(self.client.servers) > 1
            if self._failover.failed(asked_at, time.monotonic(), is_write=is_write) and has_choice:
                await self.client.force_reconnect()
            raise
        self._failover.answered(is_write=is_write)
        if is_write:
            window.widen()
        return answer

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((BusUnavailable, StoreFull) if self.patient else BusUnavailable),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=0.5),
            stop=tenacity.stop_never if self.patient else tenacity.stop_after_delay(self.settings.bus_timeout),
            before_sleep=self._report_trouble,
        )
        try:
            return await retrying(attempt)
        except tenacity.RetryError as error:
            if isinstance(last := error.last_attempt.exception(), TooFewNodes):
                raise last from None
            if isinstance(last, TooBusy):
                raise BusUnavailable(
                    f"NATS at {self.settings.address} was too busy to take a write for {self.settings.bus_timeout:g} s."
                    " Send less at once, or raise the server's max_buffered_msgs and max_buffered_size."
                ) from None
            raise BusUnavailable(
                f"NATS at {self.settings.address} did not answer within {self.settings.bus_timeout:g} s "
                f"({last}). Check that the server is running."
            ) from None

    def _report_trouble(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        never_connected = not self.listeners
        if (never_connected or isinstance(error, StoreFull)) and state.attempt_number % 100 == 1:
            logger.warning("waiting: %s", error)

    async def _connect(self) -> None:
        settings, client = self.settings, WireClient()
        try:
            await client.connect(
                settings.servers,
                name="handfast",
                inbox_prefix=f"_INBOX.{settings.namespace}",
                user=settings.nats_user,
                password=settings.nats_password.get_secret_value() if settings.nats_password else None,
                token=settings.nats_token.get_secret_value() if settings.nats_token else None,
                user_credentials=_credentials(settings),
                nkeys_seed_str=settings.nats_nkey.read_text("utf-8-sig") if settings.nats_nkey else None,
                tls=settings.tls(),
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=2,
                max_outstanding_pings=3,
                error_cb=self._errored,
                disconnected_cb=self._disconnected,
                reconnected_cb=self._reconnected,
                closed_cb=self._closed,
            )
            self._check_version(client)
        except Exception as error:
            with contextlib.suppress(Exception):
                await client.close_silently()
            raise self._cannot_connect(error) from None
        # Given to connect(), these would make the first attempt endless and hide a wrong password.
        client.options.update(allow_reconnect=True, max_reconnect_attempts=-1, reconnect_time_wait=_RECONNECT_WAIT)
        client.options["dont_randomize"] = True  # So that a reconnection tries the other nodes first.
        self.client, self._deaf = client, None

    def _cannot_connect(self, error: Exception) -> Exception:
        if isinstance(error, BusError | UsageError):
            return error
        cause = self._last_error if isinstance(error, nats.errors.NoServersError) else error
        start = f"cannot connect to NATS at {self.settings.address}: {str(cause) or 'no answer in time'}."
        if isinstance(cause, ssl.SSLError | nats.errors.SecureConnWantedError):
            return BusError(f"{start} Check HANDFAST_TLS_CA, HANDFAST_TLS_CERT and HANDFAST_TLS_KEY.")
        if "authoriz" in str(cause).lower() or not isinstance(cause, OSError | nats.errors.Error):
            return BusError(f"{start} Check HANDFAST_NATS_USER and _PASSWORD, or _TOKEN, _CREDS or _NKEY.")
        return BusUnavailable(f"{start} Start a server with `handfast dev`, or set HANDFAST_URL.")

    def _check_version(self, client: WireClient) -> None:
        check_version(Version.parse(client.server_info["version"]), self.settings.address)

    def _answered(self, message: Received) -> None:
        if (asked := self._asked.pop(message.subject, None)) is None or asked[1].done():
            return
        if message.headers and message.status == "503":
            asked[1].set_exception(NoResponders("nothing answers on the server"))
        else:
            asked[1].set_result(message.data)

    async def _errored(self, error: Exception) -> None:
        self._last_error = error
        denied = re.search(r'permissions violation for (\w+) to "(.*?)"', str(error))
        # Leave to answer a request ends with the connection that the request came on, and the asker tries again.
        if not denied or (denied[1] == "publish" and denied[2].startswith("_inbox.")):
            logger.log(
                logging.WARNING if isinstance(error, nats.errors.SlowConsumerError) else logging.DEBUG,
                "NATS: %r",
                error,
            )
            return
        fix = "`handfast admin permissions` prints what it needs."
        # nats-py has put the subject in lower case.
        subject = next((asked for asked, *_ in self._asked.values() if asked.lower() == denied[2]), denied[2])
        message = f"this NATS user has no permission for {denied[1]} to {subject}. {fix}"
        if denied[2] == f"{self._inbox}.>".lower():
            self._deaf = message
        refused = [answer for asked, answer, _ in self._asked.values() if self._deaf or asked.lower() == denied[2]]
        for answer in refused:
            _fail(answer, NotPermitted, message)
        if not refused and not self._deaf:
            logger.error(message)

    async def _disconnected(self) -> None:
        self.epoch += 1
        if self.patient and not self._closing:
            logger.warning("lost the connection to NATS at %s; reconnecting", self.settings.address)
        self._window.turn_away("the connection dropped")
        for _, answer, _ in self._asked.values():
            _fail(answer, BusUnavailable, "the connection dropped")

    async def _reconnected(self) -> None:
        try:
            self._check_version(self.client)
        except BusError:
            self._replacing = asyncio.create_task(self.client.close())
            return
        self.epoch += 1
        self._deaf = None
        if self.patient:
            logger.info("reconnected to NATS")
        for callback in filter(None, [*self.on_reconnect, *(listener.on_reconnect for listener in self.listeners)]):
            callback()

    async def _closed(self) -> None:
        if not self._closing:
            self._replacing = asyncio.create_task(self._replace_client())

    async def _replace_client(self) -> None:
        """nats-py gives up for good on most errors that a server sends, such as a revoked user."""
        while True:
            try:
                await self._connect()
                break
            except (BusError, UsageError) as error:
                logger.warning("waiting: %s", error)
                await asyncio.sleep(2)
        for listener in list(self.listeners):
            listener.attach()
        await self._reconnected()


def _credentials(settings: Settings) -> RawCredentials | None:
    """Read here, because nats-py misreads a file with CRLF, and loops for ever on one with no JWT in it."""
    if not settings.nats_creds:
        return None
    text = settings.nats_creds.read_text("utf-8-sig")
    if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
        raise UsageError(f"HANDFAST_NATS_CREDS: {settings.nats_creds} does not hold a user's JWT and seed.")
    return RawCredentials(text)


def _fail(answer: asyncio.Future[bytes], kind: type[BusError], message: str) -> None:
    if not answer.done():
        answer.set_exception(kind(message))
