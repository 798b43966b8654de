"""A loopback server that speaks the OpenAI protocol, and answers as a test says."""

import asyncio
import contextlib
import inspect
import json

from aiohttp import web

from support import on_loopback


def says(text="", *, finish="stop", usage=(10, 5), pause=0, **delta):
    """A streamed answer, a word to a chunk."""

    async def stream(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        whole = text if isinstance(text, str) else json.dumps(text)
        pieces = [delta, *({"content": word} for word in whole.replace(" ", " \0").split("\0") if word)]
        chunks = [{"choices": [{"index": 0, "delta": piece}]} for piece in pieces]
        chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}] * bool(finish)
        if usage and (await request.json())["stream_options"]["include_usage"]:
            chunks.append({"choices": [], "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}})
        for chunk in chunks:
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            await asyncio.sleep(pause)
        await response.write(b"data: [DONE]\n\n")
        return response

    return stream


def calls(tool, arguments):
    function = {"name": tool, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    return says(finish="tool_calls", tool_calls=[{"index": 0, "id": "call_1", "function": function}])


def error(status, code=None, message="no", **headers):
    body = {"error": {"message": message, "code": code, "type": code}}
    return lambda _: web.json_response(
        body, status=status, headers={k.replace("_", "-"): v for k, v in headers.items()}
    )


class Server:
    """`answer` gets each request's JSON, and gives one of the above. Any path is answered, so it is any API."""

    def __init__(self):
        self.answer = lambda body: says("hello")
        self.requests, self.raw = [], []

    def in_turn(self, *answers):
        remaining = list(answers)
        self.answer = lambda _: remaining.pop(0)

    async def _handle(self, request):
        self.raw.append(request)
        self.requests.append(body := await request.json() if request.can_read_body else None)
        response = self.answer(body)(request)
        return await response if inspect.isawaitable(response) else response


@contextlib.asynccontextmanager
async def serving():
    server = Server()
    async with on_loopback(server._handle) as server.url:
        yield server
