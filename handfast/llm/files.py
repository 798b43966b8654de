"""This module says how many tokens to set aside for the pictures and files in a prompt."""

from __future__ import annotations

import base64
import io
import logging
from collections.abc import Mapping

from handfast.llm.prompts import content_type_of, is_text
from handfast.llm.tokens import Measure, measure, media_in
from handfast.llm.wire import Message, Request

_TEXT_ON_A_PAGE = 2000
"""Providers give a model each page of a PDF as a picture and as text."""
_BYTES_OF_SOUND_IN_A_TOKEN = 30
"""A second is at most 32 tokens, and takes 1,000 bytes at the lowest bit rate in use. Video is within this too."""
_BYTES_OF_WAV_IN_A_TOKEN = 250


def measure_with_files(request: Request, per_image: int) -> Measure:
    """This may read a PDF, so call it in a thread."""
    contents = [_content_of(part, request.files) for part in media_in(request.messages)]
    texts = [data.decode(errors="replace") for content_type, data in contents if is_text(content_type)]
    return measure(request, sum(_tokens(*one, per_image) for one in contents if not is_text(one[0])), texts)


def _content_of(part: Message, files: Mapping[str, bytes]) -> tuple[str, bytes]:
    given = part.get(kind := part["type"]) or {}
    if kind == "attachment":
        return content_type_of(given, data := files[given["sha256"]]).lower(), data
    if kind == "input_audio":
        return f"audio/{given.get('format')}", base64.b64decode(given.get("data", ""))
    if kind == "file" and "file_data" in given:
        return "application/pdf", base64.b64decode(given["file_data"].rpartition(",")[2])
    return "image/", b""


def _tokens(content_type: str, data: bytes, per_image: int) -> int:
    if content_type.startswith("image/"):
        return per_image
    if content_type.startswith(("audio/", "video/")):
        return len(data) // (_BYTES_OF_WAV_IN_A_TOKEN if "wav" in content_type else _BYTES_OF_SOUND_IN_A_TOKEN) + 100
    if content_type.startswith("application/pdf"):
        return _pages_in(data) * (per_image + _TEXT_ON_A_PAGE)
    return len(data)


def _pages_in(pdf: bytes) -> int:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    try:
        return len(pypdf.PdfReader(io.BytesIO(pdf)).pages)
    except Exception:  # The provider is the judge of whether it is a PDF.
        return len(pdf) // 5000 + 1
