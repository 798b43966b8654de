"""Anthropic's Messages API, for a model that thinks unless it is told not to.

It follows the wire types of the `anthropic` package, the limits that `pydantic_ai` records, and these pages under
https://platform.claude.com/docs/en/:
- api/errors
- build-with-claude/structured-outputs/schema-rules
- build-with-claude/thinking/reference/tool-use and build-with-claude/thinking/turn-off/troubleshooting
- build-with-claude/preserved-thinking/prefix-checks

The pages say that a thinking block must come back with its tool use, and the mock refuses a turn that lacks one. The
provider may carry on without it. A tool use that the mock did not make needs no thinking block.
"""

import re

from support.providers.shared import FORMATS, IMAGES, Mock, fresh, is_a, need, parsed, parts, pieces, subschemas, turns

_TYPES = {400: "invalid_request", 401: "authentication", 404: "not_found", 429: "rate_limit", 529: "overloaded"}
_UNSUPPORTED = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_UNSUPPORTED |= {"minLength", "maxLength", "maxItems", "uniqueItems", "prefixItems", "contains"}
_FOREIGN = {"reasoning_content", "extra_content", "thought_signature", "encrypted_content", "tool_calls"}
_FOREIGN |= {"max_completion_tokens", "response_format", "reasoning_effort", "stream_options", "store"}
_BLOCKS = ("text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking")


def check_schemas(schemas):
    """The limits are on all the strict schemas of a request together."""
    optional = unions = 0
    for schema in schemas:
        for path, node in subschemas(schema):
            at = f"Invalid schema at {path}:"
            need(not (keys := node.keys() & _UNSUPPORTED), f"{at} {sorted(keys)} is not supported")
            need(node.keys() & {"type", "$ref", "anyOf", "allOf", "enum", "const"}, f"{at} a type is required")
            need("anyOf" not in node or not node.keys() & {"type", "properties"}, f"{at} 'anyOf' must stand alone")
            need(node.get("minItems", 0) <= 1, f"{at} 'minItems' values other than 0 or 1 are not supported")
            need(node.get("format", "uri") in {*FORMATS, "uri"}, f"{at} the format is not supported")
            need(not re.search(r"\(\?<?[=!]|\\[bB1-9]", node.get("pattern", "")), f"{at} the regex is not supported")
            closed = node.get("additionalProperties") is False
            need(closed or not is_a(node, "object"), f"{at} 'additionalProperties' must be explicitly set to false")
            optional += len(node.get("properties", {}).keys() - set(node.get("required", ())))
            unions += "anyOf" in node or isinstance(node.get("type"), list)
        _check_references(schema, schema, ())
    need(optional <= 24, f"Schemas contain too many optional parameters ({optional}). The limit is 24.")
    need(unions <= 16, f"Schemas contain too many parameters with union types ({unions}). The limit is 16.")


def _check_references(root, schema, above):
    for path, node in subschemas(schema):
        if (reference := node.get("$ref")) and path[:1] not in (("$defs",), ("definitions",)):
            need(reference.startswith("#"), "External references are not supported.")
            need(reference not in above, "Recursive schemas are not supported.")
            target = root
            for key in reference.split("/")[1:]:
                target = target[key]
            _check_references(root, target, (*above, reference))


def _prefix(body, earlier):
    """What a thinking block is bound to. Cache markers and the blocks before it that think are no part of it."""

    def plain(blocks):
        kept = (block for block in blocks if block.get("type") != "thinking")
        return [{key: value for key, value in block.items() if key != "cache_control"} for block in kept]

    earlier = [(role, plain(blocks)) for role, blocks in earlier]
    return plain(parts(body.get("system"))), plain(body.get("tools") or []), earlier


class Anthropic(Mock):
    model, paths, call_prefix = "claude-sonnet-5-5", "/v1/messages", "toolu_"
    ends = {"stop": "end_turn", "calls": "tool_use", "length": "max_tokens", "refused": "refusal"}
    failures = {
        "key": (401, "invalid x-api-key", {}),
        "quota": (400, "Your credit balance is too low to access the Anthropic API.", {}),
        "rate": (429, "This request would exceed your rate limit.", {"headers": {"retry-after": "1"}}),
        "context": (400, "prompt is too long: 1000001 tokens > 1000000 maximum", {}),
        "overloaded": (529, "Overloaded", {}),
        "model": (404, f"model: {model}", {}),
    }

    def __init__(self):
        super().__init__()
        self._signed = {}  # The text and the prefix of each thinking block, by its signature.

    def authorized(self, headers):
        return headers.get("x-api-key") == self.key or headers.get("Authorization") == f"Bearer {self.key}"

    def error(self, status, message):
        error = {"type": f"{_TYPES[status]}_error", "message": message}
        return {"type": "error", "error": error, "request_id": fresh("req_")}

    def limit(self, body):
        return body["max_tokens"]

    def thinks(self, body):
        return (body.get("thinking") or {}).get("type") != "between_tools"

    def check(self, request, body):
        need(request.headers.get("anthropic-version"), "anthropic-version: header is required")
        need("max_tokens" in body, "max_tokens: Field required")
        need(1 <= body["max_tokens"] <= 128_000, "max_tokens: must be between 1 and 128000 for this model")
        need(not (keys := body.keys() & _FOREIGN), f"{sorted(keys)}: Extra inputs are not permitted")
        sampled = body.get("temperature", 1) != 1 or body.get("top_p", 1) < 0.99 or "top_k" in body
        need(not sampled, "`temperature`, `top_p` and `top_k` are not supported for this model.")
        mode = (body.get("thinking") or {}).get("type", "adaptive")
        need(mode in ("adaptive", "between_tools"), f'"thinking.type.{mode}" is not supported for this model.')
        forced = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
        need(not forced, 'tool_choice: type "tool" and "any" are not supported for this model.')
        tools = body.get("tools") or []
        need(len({tool["name"] for tool in tools}) == len(tools), "tools: Tool names must be unique.")
        for tool in tools:
            need(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", tool["name"]), "tools.name: String should match the pattern")
            need(tool["input_schema"].get("type") == "object", "tools.input_schema.type: Input should be 'object'")
        strict = [tool["input_schema"] for tool in tools if tool.get("strict")]
        need(len(strict) <= 20, "Too many strict tools. The limit is 20.")
        wanted = (body.get("output_config") or {}).get("format")
        check_schemas([*strict, wanted["schema"]] if wanted else strict)
        for block in parts(body.get("system") or None):
            self._check_block("system", block)
        self._check_messages(body, body["messages"])

    def _check_messages(self, body, messages):
        need(messages and messages[-1]["role"] != "assistant", "The conversation must end with a user message.")
        for message in messages:
            need(not (keys := message.keys() & _FOREIGN), f"messages.{sorted(keys)}: Extra inputs are not permitted")
            need(message["content"], "messages: all messages must have non-empty content")
        waiting, lacking, messages = set(), None, turns(messages, "content")
        for index, (role, blocks) in enumerate(messages):
            at = f"messages.{index}"
            need(role in ("user", "assistant") or (index and role == "system"), f'{at}: Unexpected role "{role}"')
            for block in blocks:
                self._check_block(at, block)
                if block["type"] == "thinking":
                    self._check_thinking(at, body, block, _prefix(body, messages[:index]))
            results = {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}
            need(results <= waiting, f"{at}: unexpected `tool_use_id` found in `tool_result` blocks")
            first = {block.get("tool_use_id") for block in blocks[: len(waiting)]}
            need(first == waiting, f"{at}: `tool_use` ids were found without `tool_result` blocks immediately after")
            waiting = {block["id"] for block in blocks if block["type"] == "tool_use"}
            if {self.issued.get(id) for id in waiting} - {None, *(block.get("signature") for block in blocks)}:
                lacking = at
            elif role == "user" and not results:
                lacking = None  # An earlier turn may leave its thinking out.
        need(
            not lacking, f"{lacking}.content.0.type: Expected `thinking` or `redacted_thinking`, but found `tool_use`."
        )

    def _check_thinking(self, at, body, block, prefix):
        invalid = f"{at}.content.0: Invalid `signature` in `thinking` block."
        need(block["signature"] in self._signed, invalid)
        text, bound = self._signed[block["signature"]]
        need(block["thinking"] == text, f"{at}.content.0: `thinking` blocks cannot be modified.")
        binding = (body.get("thinking") or {}).get("block_binding") or {}
        dropped = binding.get("prefix_mismatch_behavior") == "drop_block"
        need(prefix == bound or dropped, f"{invalid} The block is bound to a different conversation.")

    def _check_block(self, at, block):
        kind = block["type"]
        need(kind in _BLOCKS, f"{at}: Input tag '{kind}' does not match any of the expected tags")
        need(kind != "redacted_thinking", f"{at}: Invalid `data` in `redacted_thinking` block")
        need(not (keys := block.keys() & _FOREIGN), f"{at}.{sorted(keys)}: Extra inputs are not permitted")
        if kind == "text":
            need(block["text"].strip(), f"{at}: text content blocks must be non-empty")
        elif kind == "tool_use":
            need(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{at}.tool_use.id: String should match the pattern")
            need(isinstance(block["input"], dict), f"{at}.tool_use.input: Input should be a valid dictionary")
        elif kind == "tool_result":
            for inner in parts(block.get("content") or None):
                self._check_block(at, inner)
        elif kind == "document" and block["source"]["type"] == "text":
            need(block["source"]["media_type"] == "text/plain", f"{at}.source.media_type: Input should be 'text/plain'")
            self._files.append(("text/plain", block["source"]["data"].encode()))
        elif kind in ("image", "document"):
            source, allowed = block["source"], IMAGES if kind == "image" else "application/pdf"
            self.take(source["media_type"], source["data"], allowed, f"{at}.media_type: Input should be '{allowed}'")

    def _message(self, body, reply):
        content = []
        if reply.state:
            text = "Let me think." if (body.get("thinking") or {}).get("display") == "summarized" else ""
            self._signed[reply.state] = text, _prefix(body, turns(body["messages"], "content"))
            content.append({"type": "thinking", "thinking": text, "signature": reply.state})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for call in reply.calls:
            content.append(
                {"type": "tool_use", "id": call.id, "name": call.name, "input": parsed(call.arguments) or {}}
            )
        usage = {"input_tokens": reply.input, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
        usage |= {"output_tokens": reply.output, "output_tokens_details": {"thinking_tokens": reply.thinking}}
        head = {"id": fresh("msg_"), "type": "message", "role": "assistant", "model": self.model}
        return head | {
            "content": content,
            "stop_reason": self.ends.get(reply.end),
            "stop_sequence": None,
            "usage": usage,
        }

    def whole(self, body, reply):
        return self.failures["overloaded"] if reply.end == "broken" else self._message(body, reply)

    def events(self, body, reply):
        message, arguments = self._message(body, reply), {call.id: call.arguments for call in reply.calls}
        usage = message["usage"] | {"output_tokens": 1, "output_tokens_details": None}
        yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": usage}}
        yield {"type": "ping"}
        for index, block in enumerate(message["content"]):
            if block["type"] == "tool_use":
                empty = {"input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": p} for p in ("", *pieces(arguments[block["id"]]))
                ]
            else:
                empty = {key: "" for key in block if key != "type"}
                deltas = [{"type": f"{key}_delta", key: piece} for key in empty for piece in pieces(block[key])]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            if reply.end != "broken" or block["type"] != "text":
                yield {"type": "content_block_stop", "index": index}
        if reply.end == "broken":
            yield self.error(529, "Overloaded")
            return
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": message["usage"]}
        yield {"type": "message_stop"}
