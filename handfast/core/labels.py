"""A run's labels, which are the names and values by which people find and erase it. Only its first fact has them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, urlencode

from handfast.contracts.exceptions import UsageError

MOST_LABELS, LONGEST_VALUE = 16, 200
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,62}")

Labels = Mapping[str, str]


def checked(labels: Labels | None) -> dict[str, str]:
    """Return labels in the order of their names. Raises UsageError if one is not allowed."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise UsageError(f'labels must be a mapping such as {{"customer": "C-7"}}, and not {labels!r:.100}.')
    if len(labels) > MOST_LABELS:
        raise UsageError(f"there are {len(labels):,} labels, and a run can have {MOST_LABELS}.")
    for name, value in labels.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"{name!r:.100} cannot be a label's name, which is a letter and then up to 62 letters, digits, "
                "dots, hyphens and underscores."
            )
        if not isinstance(value, str):
            raise UsageError(f"the label {name} is {value!r:.100}, and must be text. Pass it through str().")
        if not 0 < len(value) <= LONGEST_VALUE:
            raise UsageError(f"the label {name} has {len(value):,} characters, and must have 1 to {LONGEST_VALUE}.")
    return {name: str.__str__(labels[name]) for name in sorted(labels)}


def from_pairs(pairs: Iterable[str] | None) -> dict[str, str]:
    """Read labels that are written as NAME=VALUE, as at the command line and in a URL. Raises UsageError."""
    labels: dict[str, str] = {}
    for pair in pairs or ():
        name, separator, value = pair.partition("=")
        if not separator:
            raise UsageError(f"a label is written as NAME=VALUE, such as customer=C-7, and not as {pair!r:.100}.")
        if labels.setdefault(name, value) != value:
            raise UsageError(f"the label {name!r:.100} is given twice, and a run has one value for each name.")
    return checked(labels)


def as_pairs(labels: Labels) -> str:
    return ", ".join(map("=".join, labels.items()))


def to_text(labels: Labels) -> str:
    """Return labels as a URL's query has them. Unlike JSON, that seldom has to be escaped in a header."""
    return urlencode(labels, errors="surrogatepass")


def from_text(text: str | None) -> dict[str, str]:
    """Read stored labels. Another program may have written something else there, and the run then has none."""
    if text:
        with contextlib.suppress(ValueError, UsageError):
            return checked(dict(parse_qsl(text, errors="surrogatepass", max_num_fields=MOST_LABELS)))
    return {}
