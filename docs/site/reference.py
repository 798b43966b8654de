"""This Sphinx extension appends the reference of the Python API to docs/api.md.

Griffe reads the signatures and docstrings from the source. Sphinx's own autodoc would take the docstrings for
reStructuredText, and they are Markdown. A name that is added to a public module's `__all__` appears by itself, and so
do the types that its signature mentions. A public name or method without a docstring draws a warning.
"""

import builtins
import re
from collections.abc import Iterator
from pathlib import Path

import griffe
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.typing import ExtensionMetadata

PAGE = "docs/api"

INTERNAL_PACKAGES = ("handfast.bus.", "handfast.core.", "handfast.engine.", "handfast.registry.")
"""A member whose signature mentions a type from one of these is for handfast's own use."""

INTERNAL_NAMES = re.compile(
    r"""
    .*\.(model_config|siblings|quotes_exception|up|down|part|offers|change|rung|from_pydantic)
    | Agent\.(?!name$|owner$).* | Flow\.(source|versions) | Blob\.(reference|from_reference) | Scale\.scaled
    | Mesh\.(asked_group|calls_of|model_of|schemas_of) | Service\.(attempts_under_way|stop_waiting|why_not_ready)
    | Script\.(close|complete|default_model|facts_of) | AgentTool\.contract | Http\.(?!allowing$).* | Probe
    | RemoteFailure | MapValues\.forward | Remove\.defaults
    """,
    re.VERBOSE,
)
"""These have no leading underscore only because other modules of handfast use them."""

PARTS_OF_THE_CONTEXT = ("Http", "LLM")
"""Users call these classes' methods without importing them. Other types in signatures show only their fields."""

logger = logging.getLogger(__name__)


def public_objects(module: griffe.Module) -> list[griffe.Object]:
    """Return what a module exports. One without `__all__` exports its exceptions, or else its functions."""
    if module.exports is not None:
        found = [_resolved(module.members[str(name)]) for name in module.exports]
    else:
        own = [one for one in module.members.values() if isinstance(one, griffe.Object) and one.is_public]
        found = [one for one in own if _is_exception(one)] or [one for one in own if one.is_function]
    return [one for one in found if not INTERNAL_NAMES.fullmatch(one.name)]


def _resolved(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def _is_exception(one: griffe.Object) -> bool:
    return isinstance(one, griffe.Class) and any("Exception" in map(str, base.bases) for base in (one, *one.mro()))


def _members(cls: griffe.Class) -> Iterator[griffe.Object]:
    """Yield a class's own public methods and fields, and the attributes that have a docstring."""
    for member in cls.members.values():
        if isinstance(member, griffe.Alias) or member.name.startswith("_"):
            continue
        if INTERNAL_NAMES.fullmatch(f"{cls.name}.{member.name}"):
            continue
        if any(path.startswith(INTERNAL_PACKAGES) for path in _mentioned_paths(member)):
            continue
        if member.docstring or _needs_an_entry(member, cls):
            yield member


def _needs_an_entry(member: griffe.Object, cls: griffe.Class) -> bool:
    """A member without a docstring is left out if a base class or the class's own signature already shows it."""
    if any(member.name in base.members for base in cls.mro()):
        return False
    if isinstance(member, griffe.Attribute):
        return member.annotation is not None and not any(member.name in one.parameters for one in _signatures(cls))
    return True


def _signatures(one: griffe.Object) -> list[griffe.Function]:
    """Return the forms in which a function or a class is called. A class that users never call has none."""
    if isinstance(one, griffe.Function):
        return list(one.overloads or [one])
    initializer = one.members.get("__init__")
    if isinstance(initializer, griffe.Function):
        is_internal = any(path.startswith(INTERNAL_PACKAGES) for path in _mentioned_paths(initializer))
        if not (is_internal or one.name in ("Agent", "Context", "FakeContext", *PARTS_OF_THE_CONTEXT)):
            return [initializer]
    return []


def _mentioned_paths(one: griffe.Object) -> Iterator[str]:
    """Yield the full name of each type in an object's annotations, or in the value of a type alias."""
    annotations: list[str | griffe.Expr | None] = []
    if isinstance(one, griffe.Attribute):
        annotations.append(one.annotation or (one.value if one.parent and one.parent.is_module else None))
    else:
        for function in _signatures(one):
            annotations += [function.returns, *(parameter.annotation for parameter in function.parameters)]
    for annotation in annotations:
        if isinstance(annotation, griffe.Expr):
            parts = annotation.iterate(flat=True)
            yield from (part.canonical_path for part in parts if isinstance(part, griffe.ExprName))


def _annotation(annotation: str | griffe.Expr | None) -> str:
    """Write handfast's own types with their full names, so that each links to the right one. A `~` hides the module."""
    if not isinstance(annotation, griffe.Expr):
        return str(annotation)
    written = []
    for part in annotation.iterate(flat=True):
        path = part.canonical_path if isinstance(part, griffe.ExprName) else ""
        written.append(f"~{path}" if path.startswith("handfast.") else str(part))
    return "".join(written)


def _markdown(docstring: griffe.Docstring | None) -> str:
    """Return a docstring, with the indented items under a heading such as `Args:` as a list."""

    def as_a_list(section: re.Match[str]) -> str:
        return f"{section[1]}\n\n" + re.sub(r"^ {4}([\w*.]+):", r"- `\1`:", section[2], flags=re.MULTILINE)

    text = docstring.value if docstring else ""
    return re.sub(r"^(Args:|Attributes:|Raises:)\n((?: {4}.*\n?)+)", as_a_list, text, flags=re.MULTILINE)


def _parameters(function: griffe.Function) -> str:
    kinds, written = griffe.ParameterKind, list[str]()
    for parameter in function.parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is kinds.keyword_only and not any(text.startswith("*") for text in written):
            written.append("*")
        stars = "*" if parameter.kind is kinds.var_positional else "**" if parameter.kind is kinds.var_keyword else ""
        annotation = f": {_annotation(parameter.annotation)}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not stars else ""
        written.append(f"{stars}{parameter.name}{annotation}{default}")
    return ", ".join(written)


class Reference:
    """This class writes the reference as MyST Markdown, and keeps track of the types that it has yet to describe."""

    def __init__(self, root: Path) -> None:
        self._package = griffe.load("handfast", search_paths=[root], allow_inspection=False)
        self._described: set[str] = set()
        self._mentioned: dict[str, griffe.Object] = {}

    def section(self, module_name: str) -> str:
        module = self._package.modules_collection[module_name]
        objects = [one for one in public_objects(module) if one.path not in self._described]
        # The decorators come first, since a reader looks for them most often.
        objects.sort(key=lambda one: (not one.is_function, one.name))
        body = "".join(self._describe(one, is_public=True) for one in objects)
        return f"\n## {module_name}\n\n```{{py:module}} {module_name}\n```\n{body}"

    def supporting_types(self) -> str:
        """Describe each type that a signature has mentioned, and then the types that those mention."""
        entries = []
        while waiting := [one for path, one in self._mentioned.items() if path not in self._described]:
            for one in waiting:
                module = f"\n```{{py:currentmodule}} {one.module.path}\n```\n"
                entries.append((one.name, module + self._describe(one, is_public=False)))
        return (
            "\n## Types in signatures\n\nYou get these from the functions above, or fill them in as keywords. "
            "You seldom need to import one, and its module may change.\n"
            + "".join(entry for _, entry in sorted(entries))
        )

    def _describe(self, one: griffe.Object, *, is_public: bool) -> str:
        self._described.add(one.path)
        self._note_mentioned(one)
        if is_public and not one.docstring and (one.is_class or one.is_function):
            logger.warning("%s is public, and has no docstring", one.path, location=f"{one.filepath}:{one.lineno}")
        text = _markdown(one.docstring)
        if isinstance(one, griffe.Class):
            return self._class(one, text, is_public=is_public)
        is_member = bool(one.parent and one.parent.is_class)
        if isinstance(one, griffe.Function):
            flags = "".join(f":{flag}:\n" for flag in ("async", "classmethod") if flag in one.labels)
            *others, last = [
                f"{one.name}({_parameters(form)}) -> {_annotation(form.returns)}" for form in _signatures(one)
            ]
            kind = "method" if is_member else "function"
            overloads = "".join(_directive(kind, form, f"{flags}:no-index:\n", "") for form in others)
            return overloads + _directive(kind, last, flags, text)
        assert isinstance(one, griffe.Attribute)
        if not is_member:
            return _directive("type", one.name, f":canonical: {_annotation(one.value)}\n", text)
        annotation = f":type: {_annotation(one.annotation)}\n" if one.annotation else ""
        return _directive("attribute", one.name, f"{annotation}:no-contents-entry:\n", text)

    def _class(self, cls: griffe.Class, text: str, *, is_public: bool) -> str:
        initializers = _signatures(cls)
        bases = [
            f"{{py:obj}}`~{base.path}`"
            for base in cls.resolved_bases
            if base.name != "Declared" and not base.name.startswith("_")
        ]
        paragraphs = [text, *(_markdown(one.docstring) for one in initializers)]
        if bases:
            paragraphs.append(f"It is a subclass of {' and '.join(bases)}.")
        for keyword in ("code", "name"):  # An error's class has a code, and an event's has a name.
            if keyword in cls.keywords:
                paragraphs.append("Its {} is `{}`.".format(keyword, str(cls.keywords[keyword]).strip("'")))
        has_public_methods = is_public or cls.name in PARTS_OF_THE_CONTEXT
        members = [member for member in _members(cls) if has_public_methods or not member.is_function]
        paragraphs += [self._describe(member, is_public=is_public) for member in members]
        signature = cls.name + "".join(f"({_parameters(one)})" for one in initializers)
        kind = "exception" if _is_exception(cls) else "class"
        return _directive(kind, signature, f":canonical: {cls.path}\n" if is_public else "", "\n\n".join(paragraphs))

    def _note_mentioned(self, one: griffe.Object) -> None:
        paths = [*_mentioned_paths(one), *(base.path for base in getattr(one, "resolved_bases", ()))]
        for path in paths:
            if path.startswith("handfast.") and not path.startswith(INTERNAL_PACKAGES):
                target = _resolved(self._package.modules_collection[path])
                value = str(getattr(target, "value", ""))
                is_a_variable = value.startswith(("TypeVar(", "ParamSpec("))
                if not (is_a_variable or target.name == "Declared" or target.name.startswith("_")):
                    self._mentioned[target.path] = target


def _directive(kind: str, signature: str, options: str, body: str) -> str:
    fence = "`" * max([3, *(len(inner) + 1 for inner in re.findall("`{3,}", body))])
    return f"\n{fence}{{py:{kind}}} {signature}\n{options}\n{body}\n{fence}\n"


def _append_reference(app: Sphinx, name: str, source: list[str]) -> None:
    """Describe each module that begins a row of the page's table, and link the row to its section."""
    if name == PAGE:
        row = re.compile(r"^\| `(handfast[\w.]*)`", re.MULTILINE)
        reference = Reference(Path(app.srcdir))
        sections = [reference.section(module) for module in row.findall(source[0])]
        source[0] = row.sub(r"| {py:mod}`\1`", source[0]) + "".join(sections) + reference.supporting_types()


def _unlink_built_in_types(app: Sphinx, document: nodes.document) -> None:
    """Sphinx would link the `type` of `type[Event]` to any field that has that name."""
    for link in list(document.findall(pending_xref)):
        if link.get("refdomain") == "py" and hasattr(builtins, link["reftarget"]):
            link.replace_self(nodes.Text(link["reftarget"]))


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("source-read", _append_reference)
    app.connect("doctree-read", _unlink_built_in_types)
    return {"parallel_read_safe": True}
