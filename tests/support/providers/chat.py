"""The Chat Completions format, and the providers other than OpenAI that speak it.

The format follows the wire types of the `openai` package. The providers follow these pages and reports:
- https://api-docs.deepseek.com/guides/thinking_mode and https://api-docs.deepseek.com/guides/vision
- https://ai.google.dev/gemini-api/docs/thought-signatures and https://github.com/googleapis/python-genai/issues/2868
- https://github.com/vllm-project/vllm/issues/42474

The DeepSeek mock wants its own reasoning back unchanged, where the provider may only look for the field. The vLLM
mock is a text model served without a reasoning parser. It thinks even under a schema, which guided decoding would
prevent. vLLM has no quota or rate limit, so those failures are what a gateway in front of it might send.
"""

import json
import re
import time

from support.providers import gemini
from support.providers.shared import IMAGES, REFUSAL, Mock, fresh, input_tokens, need, parts, pieces

UNANSWERED = "An assistant message with 'tool_calls' must be followed by tool messages responding to each of them."
UNASKED = "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'."


def format_of(body):
    return (body.get("response_format") or {}).get("type")


def this_turn(messages):
    """The messages since the user last spoke."""
    return messages[max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=0) :]


def check_pairs(messages):
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            need(message["tool_call_id"] in waiting, UNASKED)
            waiting.remove(message["tool_call_id"])
        else:
            need(not waiting, UNANSWERED)
            waiting = {call["id"] for call in message.get("tool_calls") or []}
    need(not waiting, UNANSWERED)


def check_json_is_named(messages):
    message = "Prompt must contain the word 'json' in some form to use 'response_format' of type 'json_object'."
    need("json" in json.dumps(messages).lower(), message)


class Chat(Mock):
    """A subclass has `check_part` for content that is not text, and may change `deltas` and `usage`."""

    base, paths = "/v1", "/v1/chat/completions"
    ends = {"stop": "stop", "calls": "tool_calls", "length": "length", "refused": "content_filter"}

    def authorized(self, headers):
        return headers.get("Authorization") == f"Bearer {self.key}"

    def error(self, status, message, type="invalid_request_error", param=None, code=None):
        return {"error": {"message": message, "type": type, "param": param, "code": code}}

    def limit(self, body):
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def check(self, request, body):
        need(body["messages"], "'messages' must not be empty.")
        need(body.get("stream") or not body.get("stream_options"), "'stream_options' needs 'stream' to be true.")
        for key in ("max_tokens", "max_completion_tokens"):
            need(body.get(key) is None or body[key] >= 1, f"'{key}' must be at least 1.")
        for message in body["messages"]:
            for part in parts(message.get("content")):
                if part["type"] != "text":
                    self.check_part(part)

    def deltas(self, body, reply):
        yield from ({"content": piece} for piece in pieces(reply.text))
        for index, call in enumerate(reply.calls):
            function = {"name": call.name, "arguments": ""}
            yield {"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]}
            yield from (
                {"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in pieces(call.arguments)
            )

    def finish(self, body, reply):
        return self.ends[reply.end]

    def usage(self, reply):
        return {
            "prompt_tokens": reply.input,
            "completion_tokens": reply.output,
            "total_tokens": reply.input + reply.output,
            "completion_tokens_details": {"reasoning_tokens": reply.thinking},
        }

    def _head(self, kind):
        return {"id": fresh("chatcmpl-"), "object": kind, "created": int(time.time()), "model": self.model}

    def whole(self, body, reply):
        message = {"role": "assistant", "content": None if reply.calls or reply.end == "refused" else ""}
        for delta in self.deltas(body, reply):
            for call in delta.pop("tool_calls", []):
                if "id" in call:
                    message.setdefault("tool_calls", []).append({k: v for k, v in call.items() if k != "index"})
                else:
                    message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
            message |= {key: (message.get(key) or "") + piece for key, piece in delta.items()}
        choice = {"index": 0, "message": message, "finish_reason": self.finish(body, reply)}
        return self._head("chat.completion") | {"choices": [choice], "usage": self.usage(reply)}

    def events(self, body, reply):
        head = self._head("chat.completion.chunk")
        for delta in ({"role": "assistant", "content": ""}, *self.deltas(body, reply)):
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield from self.closing(head, body, reply)

    def closing(self, head, body, reply):
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self.finish(body, reply)}]}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield head | {"choices": [], "usage": self.usage(reply)}
        yield "[DONE]"


class GeminiCompatible(Chat):
    model, failures, call_prefix = gemini.MODEL, gemini.FAILURES, "function-call-"
    base, paths = "/v1beta/openai/", "/v1beta/openai/chat/completions"
    ends = Chat.ends | {"broken": "content_filter: OTHER", "refused": "content_filter: PROHIBITED_CONTENT"}

    def error(self, status, message, **details):
        return [gemini.error(status, message, **details)]

    def check(self, request, body):
        super().check(request, body)
        gemini.check_known(body.keys() & {"store", "thinking", "frequency_penalty", "logit_bias"})
        check_pairs(body["messages"])
        for tool in body.get("tools") or []:
            gemini.check_name(tool["function"]["name"])

        def signature(call):
            return ((call.get("extra_content") or {}).get("google") or {}).get("thought_signature")

        for message in body["messages"]:
            for call in message.get("tool_calls") or []:
                gemini.check_signature(self, signature(call))
        for message in this_turn(body["messages"]):
            for first in (message.get("tool_calls") or [])[:1]:
                need(signature(first), gemini.UNSIGNED)

    def check_part(self, part):
        need(part["type"] in ("image_url", "input_audio"), f"Invalid content part type: {part['type']}")
        if audio := part.get("input_audio"):
            self.take(f"audio/{audio['format']}", audio["data"], "audio/(wav|mp3)", "Invalid audio format.")
        else:
            self.take_url(part["image_url"]["url"], gemini.FILES, "Unsupported MIME type.")

    def deltas(self, body, reply):
        yield from ({"content": piece} for piece in pieces(reply.text))
        for index, call in enumerate(reply.calls if reply.end == "calls" else ()):
            function = {"name": call.name, "arguments": call.arguments}
            signed = {} if index else {"extra_content": {"google": {"thought_signature": gemini.signature(reply)}}}
            yield {"tool_calls": [{"index": 0, "id": call.id, "type": "function", "function": function} | signed]}

    def whole(self, body, reply):
        completion = super().whole(body, reply)
        if reply.end == "refused":
            del completion["choices"][0]["message"]
        return completion

    def finish(self, body, reply):
        return "stop" if reply.end == "calls" and body.get("stream") else self.ends[reply.end]

    def usage(self, reply):
        said = reply.output - reply.thinking
        return {"prompt_tokens": reply.input, "completion_tokens": said, "total_tokens": reply.input + reply.output}


class DeepSeek(Chat):
    model, base, paths = "deepseek-flash", "", "(/v1)?/chat/completions"
    ends = Chat.ends | {"broken": "insufficient_system_resource"}
    failures = {
        "key": (401, "Authentication Fails, Your api key is invalid", {"type": "authentication_error"}),
        "quota": (402, "Insufficient Balance", {"type": "unknown_error"}),
        "rate": (429, "Rate Limit Reached", {"type": "rate_limit_error"}),
        "context": (400, "This model's maximum context length is 1048576 tokens. However, you requested more.", {}),
        "overloaded": (503, "Server Overloaded", {"type": "service_unavailable_error"}),
        "model": (400, "Model Not Exist", {}),
    }

    def error(self, status, message, **details):
        return super().error(status, message, code="invalid_request_error", **details)

    def limit(self, body):
        return body.get("max_tokens")  # It ignores `max_completion_tokens` without saying so.

    def thinks(self, body):
        return (body.get("thinking") or {}).get("type") != "disabled" and body.get("reasoning_effort") != "none"

    def check(self, request, body):
        super().check(request, body)
        messages = body["messages"]
        check_pairs(messages)
        need(all(message["role"] != "developer" for message in messages), "role: unknown variant `developer`")
        need(format_of(body) != "json_schema", "This response_format type is unavailable now")
        if format_of(body) == "json_object":
            check_json_is_named(messages)
        for tool in body.get("tools") or []:
            need(re.fullmatch(r"[a-zA-Z0-9_-]+", tool["function"]["name"]), "Invalid 'function.name'.")
        if not self.thinks(body):
            return
        need(body.get("tool_choice") in (None, "auto", "none"), "Thinking mode does not support this tool_choice")
        missing = "The `reasoning_content` in the thinking mode must be passed back to the API."
        for message in this_turn(messages):
            need(not message.get("tool_calls") or message.get("reasoning_content") is not None, missing)
        for message in messages if body.get("tools") else []:
            for call in message.get("tool_calls") or []:
                need(self.issued.get(call["id"]) in (None, message.get("reasoning_content")), missing)

    def check_part(self, part):
        need(part["type"] in ("image_url", "file"), f"unknown variant `{part['type']}`")
        url = part["image_url"]["url"] if "image_url" in part else part.get("file", part)["file_data"]
        self.take_url(url, IMAGES, "The supported formats are JPEG, PNG, GIF and WebP.")

    def deltas(self, body, reply):
        if reply.state:
            yield from ({"reasoning_content": half} for half in (reply.state[:9], reply.state[9:]))
        yield from super().deltas(body, reply)

    def usage(self, reply):
        return super().usage(reply) | {"prompt_cache_hit_tokens": 0, "prompt_cache_miss_tokens": reply.input}


class Vllm(Chat):
    model, length, call_prefix = "Qwen/Qwen3-32B", 32768, "chatcmpl-tool-"
    ends = Chat.ends | {"broken": "abort", "refused": "stop"}
    failures = {
        "key": (401, "Unauthorized", {}),
        "quota": (402, "The quota is used up.", {"type": "PaymentRequiredError"}),
        "rate": (429, "Too many requests.", {"type": "TooManyRequestsError"}),
        "context": (400, f"This model's maximum context length is {length} tokens. However, you requested more.", {}),
        "overloaded": (503, "The server is overloaded.", {"type": "ServiceUnavailableError"}),
        "model": (404, "The model does not exist.", {"type": "NotFoundError"}),
    }

    def error(self, status, message, type="BadRequestError"):
        return {"error": message} if status == 401 else super().error(status, message, type, code=status)

    def thinks(self, body):
        return (body.get("chat_template_kwargs") or {}).get("enable_thinking", body.get("reasoning_effort") != "none")

    def check(self, request, body):
        super().check(request, body)
        prompt, limit = input_tokens(body), self.limit(body) or 1
        need(
            prompt + limit <= self.length,
            f"This model's maximum context length is {self.length} tokens. However, you requested {limit} output "
            f"tokens and your prompt contains at least {prompt} input tokens, for a total of at least "
            f"{prompt + limit} tokens.",
        )
        need(body.get("tools") or body.get("tool_choice") in (None, "none"), "`tool_choice` needs `tools` to be set.")

    def check_part(self, part):
        need(False, f"{self.model} is not a multimodal model")

    def deltas(self, body, reply):
        if reply.state:
            yield from ({"content": piece} for piece in ("<think>", "\n", reply.state))
            if reply.end != "length" or reply.output > reply.thinking:
                yield from ({"content": piece} for piece in ("\n", "</think>", "\n\n"))
        if reply.end == "refused":  # An open model has no way to refuse but to say so.
            yield {"content": REFUSAL}
        yield from super().deltas(body, reply)

    def usage(self, reply):
        return {key: count for key, count in super().usage(reply).items() if key != "completion_tokens_details"}
