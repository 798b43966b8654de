"""The replies that a test scripts, and the bookkeeping that every mock shares."""

import base64
import dataclasses
import itertools
import json
import math
import re
import secrets
from typing import NamedTuple

from aiohttp import web

FAILURES = ("key", "quota", "rate", "context", "overloaded", "model")
IMAGES = r"image/(png|jpeg|gif|webp)"
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
REFUSAL = "I cannot help with that."
_NOT_TEXT = {"model", "role", "type", "data", "file_data", "image_url", "signature", "encrypted_content"}
_NOT_TEXT |= {"thoughtSignature", "thought_signature", "include"}


class Call(NamedTuple):
    name: str
    arguments: str
    id: str = ""


@dataclasses.dataclass
class Reply:
    """`end` is "stop", "calls", "length", "broken", "refused" or a failure. A mock fills in the fields after it."""

    text: str = ""
    calls: tuple = ()
    end: str = "stop"
    state: str = ""
    input: int = 0
    thinking: int = 0
    output: int = 0  # This includes the thinking.


def says(value):
    return Reply(_text(value))


def calls(*pairs):
    return Reply(calls=tuple(Call(tool, _text(arguments)) for tool, arguments in pairs), end="calls")


def breaks_off(text=""):
    return Reply(_text(text), end="broken")


def runs_out(text=""):
    return Reply(_text(text), end="length")


def refuses():
    return Reply(end="refused")


def fails(kind):
    assert kind in FAILURES, kind
    return Reply(end=kind)


class Refused(Exception):
    """Its arguments are those of `Mock.error`."""


def need(condition, message, status=400, **details):
    if not condition:
        raise Refused(status, message, details)


class Mock:
    """A subclass has `model`, `paths`, `failures`, `error`, `authorized`, `check`, `limit`, `whole` and `events`."""

    base = ""  # What the provider's SDK wants after the host.
    call_prefix = "call_"

    def __init__(self):
        self.key, self.thinking_tokens, self.tokens = fresh("key-"), 100, (0, 0)
        self.answer = lambda body: says("hello")
        self.requests, self.refused, self.files, self.state = [], [], [], []
        self.issued = {}  # The state that went out with each call, by the call's id.

    def in_turn(self, *replies):
        remaining = list(replies)
        self.answer = lambda _: remaining.pop(0)

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        self._files = []
        try:
            need(request.method == "POST" and re.fullmatch(self.paths, request.path), f"No {request.path} here.", 404)
            if not self.authorized(request.headers):
                raise Refused(*self.failures["key"])
            if self.asked_for(request, body) != self.model:
                raise Refused(*self.failures["model"])
            self.check(request, body)
        except (Refused, KeyError) as refusal:
            why = refusal.args if isinstance(refusal, Refused) else (400, f"Missing required field: {refusal}.", {})
            self.refused.append((body, why[1]))
            return self._fail(*why)
        self.requests.append(body)
        self.files += self._files
        reply = self.answer(body)
        if reply.end in FAILURES:
            return self._fail(*self.failures[reply.end])
        reply = self._generate(body, reply)
        if not self.streamed(request, body):
            whole = self.whole(body, reply)
            return self._fail(*whole) if isinstance(whole, tuple) else web.json_response(whole)
        events = list(self.events(body, reply))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            await response.write(f"{name}data: {_text(event)}\n\n".encode())
        return response

    def asked_for(self, request, body):
        return body["model"]

    def streamed(self, request, body):
        return body.get("stream")

    def thinks(self, body):
        return True

    def take(self, content_type, data, allowed, message, **details):
        """Note a file that is in base64, if its type matches the pattern `allowed`."""
        need(re.fullmatch(allowed, content_type), message, **details)
        self._files.append((content_type, decoded(data)))

    def take_url(self, url, allowed, message, **details):
        """The same for a data URL. A mock fetches nothing, so it refuses any other URL."""
        need(found := re.fullmatch(r"data:([^;,]+)[^,]*;base64,(.*)", url), "Expected a base64-encoded data URL.")
        self.take(*found.groups(), allowed, message, **details)

    def _fail(self, status, message, details):
        details = dict(details)
        headers = details.pop("headers", None)
        return web.json_response(self.error(status, message, **details), status=status, headers=headers)

    def _generate(self, body, reply):
        """Think, and then say as much of the reply as the request's limit leaves room for."""
        limit = self.limit(body) or 10**9
        wanted = self.thinking_tokens if self.thinks(body) else 0
        thinking = min(wanted, limit)
        state = base64.b64encode(secrets.token_hex(18).encode()).decode() if thinking else ""
        room = (limit - thinking) * 4
        text, made = reply.text[:room], []
        left = room - len(reply.text)
        for call in reply.calls:
            if left > 0:
                made.append(Call(call.name, call.arguments[:left], fresh(self.call_prefix)))
            left -= len(call.arguments)
        output = thinking + math.ceil((room - max(left, 0)) / 4)
        end = "length" if left < 0 or wanted > limit else reply.end
        reply = Reply(text, tuple(made), end, state, input_tokens(body), thinking, output)
        if state:
            self.state.append(state)
            self.issued |= {call.id: state for call in made}
        self.tokens = (self.tokens[0] + reply.input, self.tokens[1] + reply.output)
        return reply


def _text(value):
    return value if isinstance(value, str) else json.dumps(value)


def _characters(value):
    if isinstance(value, dict):
        return sum(_characters(inner) for key, inner in value.items() if key not in _NOT_TEXT)
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def input_tokens(body):
    return math.ceil(_characters(body) / 4)


def fresh(prefix):
    return prefix + secrets.token_hex(12)


def decoded(data):
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise Refused(400, "Invalid base64 data.", {}) from None


def parsed(arguments):
    """A call's arguments as a value, or None if they are cut short or malformed."""
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def pieces(text):
    """A text as it is streamed, a word at a time."""
    return re.findall(r"\S+\s*|\s+", text)


def parts(content):
    """A message's content as a list, however it was given."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def turns(messages, key):
    """The role and the parts of each turn. Messages in a row that have the same role are one turn."""
    rows = itertools.groupby(messages, lambda message: message.get("role", "user"))
    return [(role, [part for message in row for part in parts(message[key])]) for role, row in rows]


def subschemas(schema, path=()):
    """A schema and each one inside it, with its path. References are not followed."""
    if not isinstance(schema, dict):
        return
    yield path, schema
    for key in ("properties", "$defs", "definitions"):
        for name, inner in schema.get(key, {}).items():
            yield from subschemas(inner, (*path, key, name))
    for key in ("anyOf", "allOf", "oneOf", "prefixItems"):
        for index, inner in enumerate(schema.get(key, [])):
            yield from subschemas(inner, (*path, key, index))
    yield from subschemas(schema.get("items"), (*path, "items"))


def is_a(schema, kind):
    kinds = schema.get("type")
    return kind in kinds if isinstance(kinds, list) else kind == kinds
