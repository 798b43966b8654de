"""From two models or schemas to findings: prove what can be proved, and look for an example of the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeGuard

import jsonschema_rs
from pydantic import BaseModel

from handfast.contracts.compat.lost import lost_fields
from handfast.contracts.compat.nodes import Document
from handfast.contracts.compat.prover import Prover
from handfast.contracts.compat.results import OUT_OF_STEPS, TOO_LARGE, Comparison, Doubt, Finding, dotted, gathered
from handfast.contracts.compat.samples import Sampler
from handfast.contracts.compat.witnesses import Judge, ModelJudge
from handfast.contracts.exceptions import UsageError
from handfast.contracts.schema.budget import TooLarge, limit
from handfast.contracts.schema.leaves import Json
from handfast.contracts.schema.stored import of_one_model, of_one_structure, schemas_of

STEPS_TO_PROVE = 800_000
STEPS_FOR_EXAMPLES = 400_000
_STEPS_FOR_ONE_EXAMPLE = 250_000


def compare(writer: type[BaseModel] | Json | bool, reader: type[BaseModel] | Json | bool) -> Comparison:
    """Compare two Pydantic models, or two plain JSON Schemas."""
    if _is_model(writer) and _is_model(reader):
        return _compare_models(writer, reader)
    if not isinstance(writer, dict | bool) or not isinstance(reader, dict | bool):
        raise UsageError(
            f"compare takes two Pydantic model classes or two JSON Schemas, not {_sort(writer)} and {_sort(reader)}."
        )
    for role, schema in (("writer", writer), ("reader", reader)):
        _require_schema(role, schema)
    documents = Document(writer), Document(reader)
    return _judged(_doubts(*documents, Prover(Sampler(as_input=False))), Judge(*documents))


def compare_stored(
    emits: Json | bool, accepts: Json | bool, *, ignore_extras: bool = False, earlier: Sequence[Json] = ()
) -> Comparison:
    """Compare the schemas of two contracts. An object of the writer's has only the keys that it lists.

    With `ignore_extras`, a model that allows untyped extras is taken to send none that the reader declares.
    `earlier` holds what the writer used to emit. An optional field that one of those always sent, and that is no longer
    sure to be sent, is a loss.
    """
    for role, schema in (("writer", emits), ("reader", accepts)):
        if not isinstance(schema, dict) or "x-pydantic" not in schema:
            _require_schema(role, schema)
    writer, *before = (
        Document(one, stored=True, writer=True, ignore_extras=ignore_extras) for one in (emits, *earlier)
    )
    reader, prover = Document(accepts, stored=True), Prover(Sampler(as_input=False))
    return _judged(_doubts(writer, reader, prover, before), Judge(writer, reader))


def _compare_models(writer: type[BaseModel], reader: type[BaseModel]) -> Comparison:
    for model in (writer, reader):
        if model is BaseModel or (not model.__pydantic_complete__ and not model.model_rebuild(raise_errors=False)):
            raise UsageError(f"{model.__name__} is not fully defined. Define the types that it names first.")
    (emits, _), (_, accepts) = schemas_of(writer), schemas_of(reader)
    documents = Document(emits, stored=True, writer=True), Document(accepts, stored=True)
    sampler = Sampler(as_input=True)
    judge = ModelJudge(writer, reader, sampler)
    comparison = _judged(_doubts(*documents, Prover(sampler)), judge)
    if (
        comparison.findings
        or of_one_model(emits, accepts)
        or not any(word in str(emits) for word in ("x-validators", "x-serializer"))
    ):
        return comparison
    # The proof took the writer's code to keep to its declared types. With that code at hand, put it to the test.
    problem = "is changed by the writer's own code into something that the reader refuses"
    probe = _judged([Doubt("validator", problem, partial(sampler.of_term, (documents[0].root,)))], judge)
    return probe if probe.verdict == "breaking" else comparison


def _is_model(candidate: object) -> TypeGuard[type[BaseModel]]:
    return isinstance(candidate, type) and issubclass(candidate, BaseModel)


def _sort(thing: object) -> str:
    return f"the class {thing.__name__}" if isinstance(thing, type) else f"a value of type {type(thing).__name__}"


def _require_schema(role: str, schema: Any) -> None:
    if not isinstance(schema, dict | bool):
        raise UsageError(f"the {role} must be a JSON Schema, as a dict or a bool, and is {_sort(schema)}.")
    try:
        jsonschema_rs.meta.validate(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise UsageError(f"the {role} is not a valid JSON Schema: {str(error).splitlines()[0]}") from None


def _doubts(writer: Document, reader: Document, prover: Prover, earlier: Sequence[Document] = ()) -> list[Doubt]:
    emits, accepts = writer.schema, reader.schema
    is_accepted = False
    if writer.pydantic and isinstance(emits, dict) and isinstance(accepts, dict):
        is_accepted = of_one_structure(emits, accepts)
        if is_accepted and of_one_model(emits, accepts):
            return []
    with limit(STEPS_TO_PROVE):
        try:
            found = gathered(_proof(writer, reader, prover))
            if earlier and not any(doubt.problem == OUT_OF_STEPS.problem for doubt in found):
                found += gathered(lost_fields(prover, writer.root, [one.root for one in earlier], reader.root))
        except RecursionError:
            return [TOO_LARGE]
    return _with_one_stop([doubt for doubt in found if doubt.is_about_meaning or not is_accepted])


def _proof(writer: Document, reader: Document, prover: Prover) -> Iterator[Doubt]:
    yield from prover.doubts((writer.root,), reader.root)


def _with_one_stop(doubts: list[Doubt]) -> list[Doubt]:
    """When work runs out, each enclosing place says so. Keep the deepest, and the outermost, which covers the rest."""
    stops = sorted((doubt for doubt in doubts if doubt.problem == OUT_OF_STEPS.problem), key=lambda one: len(one.path))
    return [doubt for doubt in doubts if doubt.problem != OUT_OF_STEPS.problem] + stops[:1] + stops[1:][-1:]


def _judged(doubts: list[Doubt], judge: Judge) -> Comparison:
    with limit(STEPS_FOR_EXAMPLES):
        findings = {(f.path, f.message): f for f in (_finding(doubt, judge) for doubt in doubts)}
    return Comparison(
        tuple(sorted(findings.values(), key=lambda finding: (finding.path, finding.kind, finding.message)))
    )


def _finding(doubt: Doubt, judge: Judge) -> Finding:
    path, other = dotted(doubt.path), dotted(doubt.other) if doubt.other else None
    sentence = f"{path or 'The message'} {doubt.problem}"
    if other:
        sentence += f"; the writer seems to send it as {other}"
    if doubt.is_about_meaning:
        return Finding(path, f"{sentence}.", "lossy" if doubt.lossy else "unproven", doubt.kind, other)
    with contextlib.suppress(TooLarge, RecursionError), limit(_STEPS_FOR_ONE_EXAMPLE):
        for example in judge.examples(doubt):
            return Finding(path, f"{sentence}.", "breaking", doubt.kind, other, example)
    return Finding(path, f"{sentence}, though no message was found that shows it.", "unproven", doubt.kind, other)
