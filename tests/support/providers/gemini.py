"""Gemini's own API, `generateContent` and `streamGenerateContent`.

It follows the wire types of the `google.genai` package, the file types that `pydantic_ai` records, and:
- https://ai.google.dev/gemini-api/docs/thought-signatures
- https://github.com/envoyproxy/ai-gateway/pull/2399, for the last chunk of a stream
"""

import base64
import re

from support.providers.shared import Mock, decoded, fresh, need, parsed, pieces, subschemas, turns

MODEL = "gemini-3.8-flash"
FILES = r"(text|audio|video)/.+|image/(png|jpeg|gif|webp|heic|heif|avif|bmp|tiff)|application/(pdf|json|rtf|msword)"
FILES += r"|application/vnd\.(ms-excel|openxmlformats-.+)"
UNSIGNED = "Function call is missing a thought_signature in functionCall parts."
_RPC = "type.googleapis.com/google.rpc."
_STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}
_UNCHECKED = (b"skip_thought_signature_validator", b"context_engineering_is_the_way_to_go")
_FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "safetySettings"}
_FIELDS |= {"cachedContent", "serviceTier", "model", "store", "labels"}
_PART = {"text", "thought", "thoughtSignature", "functionCall", "functionResponse", "inlineData", "fileData"}
_PART |= {"mediaResolution", "videoMetadata"}
_NOT_OPENAPI = {"$ref", "$defs", "$schema", "additionalProperties", "const", "exclusiveMinimum", "exclusiveMaximum"}


def _exhausted(period):
    """A quota and a rate limit have the same message. Only the name of the quota tells them apart."""
    quota = {"@type": f"{_RPC}QuotaFailure", "violations": [{"quotaId": f"GenerateRequestsPer{period}PerProject"}]}
    details = [quota, {"@type": f"{_RPC}RetryInfo", "retryDelay": "1s"}]
    return 429, "You exceeded your current quota, please check your plan and billing details.", {"details": details}


FAILURES = {
    "key": (
        400,
        "API key not valid. Please pass a valid API key.",
        {"details": [{"@type": f"{_RPC}ErrorInfo", "reason": "API_KEY_INVALID", "domain": "googleapis.com"}]},
    ),
    "quota": _exhausted("Day"),
    "rate": _exhausted("Minute"),
    "context": (400, "The input token count (1048577) exceeds the maximum number of tokens allowed (1048576).", {}),
    "overloaded": (503, "The model is overloaded. Please try again later.", {}),
    "model": (404, "The model is not found for API version v1beta, or is not supported for generateContent.", {}),
}


def error(status, message, **details):
    return {"error": {"code": status, "message": message, "status": _STATUSES[status], **details}}


def check_known(unknown):
    need(not unknown, f'Invalid JSON payload received. Unknown name "{min(unknown, default="")}": Cannot find field.')


def check_name(name):
    need(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", name), f"Invalid function name: {name}")


def check_signature(mock, given):
    if given and given.encode() not in _UNCHECKED:
        need(decoded(given) in (*_UNCHECKED, *map(decoded, mock.state)), "Corrupted thought signature.")


def signature(reply):
    """A call is signed even when a test has the model spend nothing on thinking."""
    return reply.state or base64.b64encode(_UNCHECKED[0]).decode()


def _camel(message):
    """The API takes each field under either of its two names."""
    return {re.sub(r"_(.)", lambda found: found[1].upper(), key): value for key, value in (message or {}).items()}


def _config(body):
    return _camel(_camel(body).get("generationConfig"))


class Gemini(Mock):
    model, failures = MODEL, FAILURES
    paths = r"/v1(beta)?/models/[^/:]+:(generateContent|streamGenerateContent)"
    ends = {"stop": "STOP", "calls": "STOP", "length": "MAX_TOKENS", "broken": "OTHER", "refused": "SAFETY"}
    error = staticmethod(error)

    def authorized(self, headers):
        return headers.get("x-goog-api-key") == self.key

    def asked_for(self, request, body):
        return request.path.rpartition("/")[2].partition(":")[0]

    def streamed(self, request, body):
        return request.path.endswith(":streamGenerateContent")

    def limit(self, body):
        return _config(body).get("maxOutputTokens")

    def check(self, request, body):
        need(not self.streamed(request, body) or request.query.get("alt") == "sse", "The mock streams only as alt=sse.")
        check_known(_camel(body).keys() - _FIELDS)
        config = _config(body)
        need(config.get("maxOutputTokens", 1) > 0, "max_output_tokens must be positive.")
        level = _camel(config.get("thinkingConfig")).get("thinkingLevel", "low")
        need(level.lower() in ("low", "medium", "high"), f"Thinking level {level} is not supported for this model.")
        if config.keys() & {"responseSchema", "responseJsonSchema"}:
            need(config.get("responseMimeType") == "application/json", "A response schema needs application/json.")
        functions = [_camel(f) for tool in body.get("tools", []) for f in _camel(tool).get("functionDeclarations", [])]
        for function in functions:
            check_name(function["name"])
        for schema in (config.get("responseSchema"), *(function.get("parameters") for function in functions)):
            for _, node in subschemas(schema):  # Only the fields that are named for JSON Schema take all of it.
                check_known(node.keys() & _NOT_OPENAPI)
        need(body.get("contents"), "contents is not specified")
        for content in body["contents"]:
            check_known(content.keys() - {"role", "parts"})
            need(content.get("role", "user") in ("user", "model"), "Please use a valid role: user, model.")
            need(content.get("parts"), "contents.parts must not be empty.")
        waiting, unsigned = 0, False
        for role, given in turns(body["contents"], "parts"):
            parts = [_camel(part) for part in given]
            for part in parts:
                self._check_part(part)
            results = sum("functionResponse" in part for part in parts)
            need(results == waiting, "The number of function response parts must equal that of function call parts.")
            made = [part for part in parts if "functionCall" in part]
            waiting = len(made)
            if made:
                unsigned |= not made[0].get("thoughtSignature")
            elif role == "user" and not results:
                unsigned = False  # Only the current turn is checked.
        need(not waiting, "A function call turn must be followed by a function response turn.")
        need(not unsigned, UNSIGNED)

    def _check_part(self, part):
        check_known(part.keys() - _PART)
        check_signature(self, part.get("thoughtSignature"))
        if result := part.get("functionResponse"):
            need(result.get("name"), "function_response.name: Name cannot be empty.")
            need(isinstance(result["response"], dict), "Invalid value at 'function_response.response'.")
            for inner in result.get("parts", []):
                self._check_part(_camel(inner))
        if file := _camel(part.get("inlineData")):
            self.take(file["mimeType"], file["data"], FILES, f"Unsupported MIME type: {file['mimeType']}")

    def _chunks(self, reply, texts):
        """The parts of each chunk, and the finish reason. Only the first call, or else the last part, is signed."""
        chunks, end = [[{"text": text}] for text in texts if text], self.ends[reply.end]
        made = [{"functionCall": {"id": c.id, "name": c.name, "args": parsed(c.arguments)}} for c in reply.calls]
        if reply.end == "calls" and all(isinstance(part["functionCall"]["args"], dict) for part in made):
            made[0]["thoughtSignature"] = signature(reply)
            return [*chunks, made, [{"text": ""}]], end
        last = [{"text": "", "thoughtSignature": signature(reply)}] if chunks or reply.end == "stop" else []
        return [*chunks, last], "MALFORMED_FUNCTION_CALL" if reply.end == "calls" else end

    def _response(self, reply, id, parts, end=None):
        candidate = {"index": 0, "content": {"role": "model"} | ({"parts": parts} if parts else {})}
        usage = {"promptTokenCount": reply.input, "totalTokenCount": reply.input}
        if end:
            candidate["finishReason"] = end
            counts = {"candidatesTokenCount": reply.output - reply.thinking, "thoughtsTokenCount": reply.thinking}
            usage |= {key: count for key, count in counts.items() if count}
            usage["totalTokenCount"] += reply.output
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": self.model, "responseId": id}

    def whole(self, body, reply):
        (*chunks, last), end = self._chunks(reply, [reply.text])
        parts = [part for chunk in chunks for part in chunk] or last
        if reply.text:
            parts = [last[0] | {"text": reply.text}]
        return self._response(reply, fresh(""), parts, end)

    def events(self, body, reply):
        ((*chunks, last), end), id = self._chunks(reply, pieces(reply.text)), fresh("")
        return [*(self._response(reply, id, chunk) for chunk in chunks), self._response(reply, id, last, end)]
