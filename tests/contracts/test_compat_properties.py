"""Verdicts on random pairs, checked against real validation."""

import json
from collections import Counter
from random import Random

import jsonschema_rs
import pytest

from handfast.contracts import compare
from handfast.contracts.compat import compare_stored
from handfast.contracts.schema.json_schema import schema_of

from support.mutations import VALUES, build, messages, mutate, random_model, random_schema


def reads(model, text):
    try:
        model.model_validate_json(text)
    except (ValueError, TypeError):
        return False
    return True


def examples(comparison):
    return [finding.example for finding in comparison.findings if finding.verdict == "breaking"]


def check_models(seed):
    random = Random(seed)
    old = random_model(random)
    specs = [old, mutate(random, old)]
    random.shuffle(specs)
    writer, reader = map(build, specs)
    refused = [text for text in messages(random, specs[0], writer, 40) if not reads(reader, text)]
    live = compare(writer, reader)
    for result in (live, compare_stored(schema_of(writer, "serialization"), schema_of(reader, "validation"))):
        if all(finding.verdict == "lossy" for finding in result.findings):
            assert not refused, seed
        assert not any(reads(reader, json.dumps(example)) for example in examples(result)), seed
    return live.verdict


def check_schemas(seed):
    random = Random(seed)
    schemas = [random_schema(random), random_schema(random)]
    if all(isinstance(schema, dict) for schema in schemas) and random.random() < 0.6:
        schemas[1] = schemas[0] | schemas[1]
        random.shuffle(schemas)
    writes, accepts = (jsonschema_rs.validator_for(schema, offline=True).is_valid for schema in schemas)
    result = compare(*schemas)
    if result.verdict == "compatible":
        assert all(accepts(value) for value in VALUES if writes(value)), seed
    assert all(writes(example) and not accepts(example) for example in examples(result)), seed
    return result.verdict


@pytest.mark.parametrize(("check", "pairs"), [(check_models, 400), (check_schemas, 900)])
def test_verdicts_agree_with_real_validation(check, pairs):
    verdicts = Counter(map(check, range(pairs)))
    assert min(verdicts["compatible"], verdicts["breaking"]) > pairs / 5
    assert verdicts["unproven"] < pairs / 10
