"""OpenAI, with Chat Completions and Responses on one server.

It follows the wire types of the `openai` package, the limits of strict schemas that `pydantic_ai` records, and:
- https://developers.openai.com/api/docs/guides/file-inputs
- https://github.com/BerriAI/litellm/pull/34569, for tools while reasoning is on
- https://github.com/vercel/ai/issues/7543, for reasoning items that were not stored

With `store` false, the mock wants the reasoning item of each call that it made in this turn. OpenAI is only known to
want it when the call comes back with its item id. The mock does not continue from a `previous_response_id`.
"""

import re
import time

from support.providers.chat import Chat, check_json_is_named, check_pairs, format_of, this_turn
from support.providers.shared import FORMATS, IMAGES, REFUSAL, fresh, is_a, need, parts, pieces, subschemas

DOCUMENTS = r"text/.+|application/(pdf|json|xml|rtf|msword|vnd\.(ms-|openxmlformats-|oasis\.opendocument\.).+)"
BROKEN = (500, "The server had an error while processing your request.", {"type": "server_error"})
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas", "uniqueItems"}
_NOT_STRICT |= {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties", "contains"}
_FOREIGN = {"reasoning_content", "extra_content", "signature", "thought_signature"}


def check_schema(what, named, schema):
    """`named` is a function or a response format."""
    name, code = named["name"], "invalid_function_parameters" if what == "function" else "invalid_json_schema"
    need(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"Invalid {what} name '{name}'.", code="invalid_value")

    def rule(condition, path, why):
        need(condition, f"Invalid schema for {what} '{name}': In context={path}, {why}.", code=code)

    if schema and (named.get("strict") or what == "function"):
        rule(schema.get("type") == "object" and "anyOf" not in schema, (), "schema must be of 'type: \"object\"'")
    for path, node in subschemas(schema) if named.get("strict") else ():
        rule(not (keys := node.keys() & _NOT_STRICT), path, f"{sorted(keys)} is not permitted")
        rule(node.keys() & {"type", "$ref", "anyOf", "enum", "const"}, path, "schema must have a 'type' key")
        rule("$ref" not in node or len(node) == 1 or not path, path, "$ref cannot have keywords")
        rule(node.get("format", "date") in FORMATS, path, f"'{node.get('format')}' is not a valid format")
        rule(not re.search(r"\(\?<?[=!]", node.get("pattern", "")), path, "regex lookaround is not supported")
        rule("items" in node or not is_a(node, "array"), path, "array schema missing items")
        if is_a(node, "object"):
            rule(path.count("properties") < 10, path, "there are more than 10 levels of nesting")
            rule(node.get("additionalProperties") is False, path, "'additionalProperties' is required to be false")
            required = set(node.get("required", ()))
            rule(required == set(node.get("properties", ())), path, "'required' must have every key in properties")


def unsupported(body, *keys):
    for key in keys:
        message = f"Unsupported parameter: '{key}' is not supported with this model."
        allowed = (None, 1) if key in ("temperature", "top_p") else (None,)
        need(body.get(key) in allowed, message, param=key, code="unsupported_parameter")


def unknown(keys):
    need(not keys, f"Unknown parameter: '{min(keys, default='')}'.", code="unknown_parameter")


class OpenAI(Chat):
    model, paths = "gpt-5.6-terra", "/v1/(chat/completions|responses)"
    ends = Chat.ends | {"refused": "stop"}
    failures = {
        "key": (401, "Incorrect API key provided.", {"code": "invalid_api_key"}),
        "quota": (429, "You exceeded your current quota.", dict.fromkeys(("type", "code"), "insufficient_quota")),
        "rate": (
            429,
            "Rate limit reached on tokens per min (TPM). Please try again in 1s.",
            {"type": "tokens", "code": "rate_limit_exceeded", "headers": {"retry-after": "1"}},
        ),
        "context": (400, "Your input exceeds the context window of this model.", {"code": "context_length_exceeded"}),
        "overloaded": (503, "The engine is currently overloaded, please try again later.", {"type": "server_error"}),
        "model": (404, "The model does not exist or you do not have access to it.", {"code": "model_not_found"}),
    }

    def __init__(self):
        super().__init__()
        self._reasoning, self._stored = {}, set()  # The encrypted content of each item by its id, and the stored ids.

    def effort(self, body):
        return body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort") or "medium"

    def thinks(self, body):
        return self.effort(body) != "none"

    def limit(self, body):
        return body.get("max_output_tokens") or body.get("max_completion_tokens")

    def check(self, request, body):
        need(self.effort(body) != "minimal", "This model does not support 'minimal'.", code="unsupported_value")
        unsupported(body, "max_tokens", *(("temperature", "top_p") if self.thinks(body) else ()))
        if request.path.endswith("responses"):
            self._check_responses(body)
        else:
            super().check(request, body)
            self._check_chat(body)

    def _check_chat(self, body):
        unknown(body.keys() & {"input", "max_output_tokens", "reasoning", "thinking"})
        need(
            not (body.get("tools") and self.thinks(body)),
            f"Function tools with reasoning_effort are not supported for {self.model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
            param="reasoning_effort",
        )
        need(body.get("tools") or not body.get("tool_choice"), "'tool_choice' is only allowed with 'tools'.")
        check_pairs(body["messages"])
        for tool in body.get("tools") or []:
            check_schema("function", tool["function"], tool["function"].get("parameters"))
        if format_of(body) == "json_schema":
            wanted = body["response_format"]["json_schema"]
            check_schema("response_format", wanted, wanted["schema"])
        if format_of(body) == "json_object":
            check_json_is_named(body["messages"])

    def check_part(self, part):
        need(
            part["type"] in ("image_url", "file", "refusal"), f"Invalid value: '{part['type']}'.", code="invalid_value"
        )
        if part["type"] == "image_url":
            self._take_image(part["image_url"]["url"])
        elif part["type"] == "file":
            self._take_file(part["file"], "application/pdf")

    def _take_image(self, url):
        self.take_url(url, IMAGES, "You uploaded an unsupported image.", code="invalid_image_format")

    def _take_file(self, file, allowed):
        need(file.get("filename"), "Missing required parameter: 'filename'.", code="missing_required_parameter")
        self.take_url(file["file_data"], allowed, "Invalid file data: unsupported MIME type.", code="invalid_value")

    def _check_responses(self, body):
        unknown(body.keys() & {"messages", "max_completion_tokens", "response_format", "reasoning_effort", "thinking"})
        need(not body.get("previous_response_id"), "Previous response not found.", code="previous_response_not_found")
        limit = body.get("max_output_tokens")
        small = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
        need(limit is None or limit >= 16, small, param="max_output_tokens", code="integer_below_min_value")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        for tool in body.get("tools") or []:
            if tool["type"] == "function":
                check_schema("function", tool, tool.get("parameters"))
        wanted = (body.get("text") or {}).get("format") or {}
        if wanted.get("type") == "json_schema":
            check_schema("response_format", wanted, wanted["schema"])
        if wanted.get("type") == "json_object":
            check_json_is_named(items)
        for item in items:
            self._check_item(item)
        made, answered = (
            {item["call_id"] for item in items if item.get("type") == kind}
            for kind in ("function_call", "function_call_output")
        )
        need(made <= answered, f"No tool output found for function call {', '.join(made - answered)}.")
        need(answered <= made, f"No tool call found for function call output {', '.join(answered - made)}.")
        back = {item.get("encrypted_content") or self._reasoning.get(item.get("id")) for item in items}
        for item in this_turn(items):
            if item.get("type") == "function_call" and (item.get("id") or body.get("store") is False):
                message = f"Item '{item['call_id']}' was provided without its required 'reasoning' item."
                need(self.issued.get(item["call_id"]) in {None, *back}, message)

    def _check_item(self, item):
        unknown(item.keys() & _FOREIGN)
        kind = item.get("type", "message")
        prefix = {"message": "msg", "function_call": "fc", "reasoning": "rs"}.get(kind, "")
        need((item.get("id") or prefix).startswith(prefix), f"Expected an ID that begins with '{prefix}'.")
        if kind == "reasoning":
            need("summary" in item, "Missing required parameter: 'summary'.", code="missing_required_parameter")
            if content := item.get("encrypted_content"):
                message = "The encrypted content could not be verified."
                need(content in self.state, message, code="invalid_encrypted_content")
            else:
                message = (
                    f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false."
                )
                need(item["id"] in self._stored, message, 404)
            return
        content = item.get("content") or item.get("output")
        said = item.get("role") == "assistant"
        for part in [] if isinstance(content, str) else parts(content):
            kinds = ("output_text", "refusal") if said else ("input_text", "input_image", "input_file")
            need(part["type"] in kinds, f"Invalid value: '{part['type']}'.", code="invalid_value")
            if part["type"] == "input_image":
                self._take_image(part["image_url"])
            elif part["type"] == "input_file":
                self._take_file(part, DOCUMENTS)

    def deltas(self, body, reply):
        return [{"refusal": REFUSAL}] if reply.end == "refused" else super().deltas(body, reply)

    def closing(self, head, body, reply):
        if reply.end == "broken":
            return [self.error(*BROKEN[:2], **BROKEN[2])]
        return super().closing(head, body, reply)

    def whole(self, body, reply):
        if "input" in body:
            return self._response(body, reply)
        return BROKEN if reply.end == "broken" else super().whole(body, reply)

    def events(self, body, reply):
        if "input" not in body:
            return super().events(body, reply)
        events = enumerate(_response_events(self._response(body, reply)))
        return ({"type": f"response.{kind}", "sequence_number": number} | more for number, (kind, more) in events)

    def _response(self, body, reply):
        status = {"length": "incomplete", "broken": "failed"}.get(reply.end, "completed")
        done, output = {"status": "completed" if status == "completed" else "incomplete"}, []
        if reply.state:
            output.append({"type": "reasoning", "id": (id := fresh("rs_")), "summary": []})
            output[0]["encrypted_content"] = self._reasoning[id] = reply.state
            if body.get("store") is not False:
                self._stored.add(id)
        if reply.text or reply.end in ("stop", "refused"):
            text = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
            part = {"type": "refusal", "refusal": REFUSAL} if reply.end == "refused" else text
            output.append({"type": "message", "id": fresh("msg_"), "role": "assistant", "content": [part]} | done)
        for call in reply.calls:
            function = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
            output.append({"type": "function_call", "id": fresh("fc_")} | function | done)
        usage = {
            "input_tokens": reply.input,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output,
            "output_tokens_details": {"reasoning_tokens": reply.thinking},
            "total_tokens": reply.input + reply.output,
        }
        return {
            "id": fresh("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "output": output,
            "usage": None if status == "failed" else usage,
            "tools": body.get("tools", []),
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "error": {"code": "server_error", "message": BROKEN[1]} if status == "failed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        }


def _response_events(response):
    begun = response | {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty = {
            "reasoning": {"encrypted_content": item.get("encrypted_content", "")[:8]},  # It is whole only when done.
            "message": {"content": [], "status": "in_progress"},
            "function_call": {"arguments": "", "status": "in_progress"},
        }
        yield "output_item.added", {"output_index": index, "item": item | empty[item["type"]]}
        if item["type"] == "function_call":
            yield from (("function_call_arguments.delta", at | {"delta": p}) for p in pieces(item["arguments"]))
            yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
        for part in item.get("content", []):
            at |= {"content_index": 0}
            key, more = ("text", {"logprobs": []}) if "text" in part else ("refusal", {})
            yield "content_part.added", at | {"part": part | {key: ""}}
            yield from ((f"{part['type']}.delta", at | more | {"delta": piece}) for piece in pieces(part[key]))
            yield f"{part['type']}.done", at | more | {key: part[key]}
            yield "content_part.done", at | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
