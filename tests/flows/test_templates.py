"""An expression is given only the parts of its variables that it reads, and that never changes its value."""

import pytest

from handfast.contracts import expressions
from handfast.contracts.errors import FlowError
from handfast.flows import templates

INPUT = {
    "rate": 2,
    "lines": [{"sku": f"s{number}", "cents": number} for number in range(500)],
    "prices": {f"s{number}": number for number in range(500)},
    "name": "size(input.lines)",
    "nothing": None,
}
VARIABLES = {"input": INPUT, "item": INPUT["lines"][7], "index": 7}
SMALL = [
    "item.cents * input.rate",
    "input.lines[index].cents + input.lines[index + 1].cents",
    "input.prices[item.sku] * 2",
    "input.prices['s3']",
    "item.sku in input.prices ? input.prices[item.sku] : 0",
    "input.name in input.prices || false",
    "index == size(input.lines) - 1",
    "input.prices.size() + size( input.lines ) + size(input.name)",
    "has(input.missing) ? size(input.missing) : input.rate",
    "input.name + ' size(input.lines) input.lines[0]'",
    "input.nothing == null ? 1 : input.nothing[index]",
]
LARGE = [
    "input.lines.map(one, one.cents * input.rate)[3]",
    "[1, 2].map(i, input.lines[i].sku)",
    "size(input.lines + [item]) + input.lines[0].cents",
    "input.lines[input.lines[index].cents].sku",
    "item in input.lines",
    "'s' + item.sku in input.prices",
    "size(input)",
]


@pytest.mark.parametrize("expression", SMALL + LARGE)
def test_the_value_is_what_cel_gives_with_all_the_variables(expression):
    assert templates.evaluate(expression, VARIABLES.__getitem__) == expressions.evaluate(expression, VARIABLES)


@pytest.mark.parametrize("expression", SMALL)
def test_an_item_does_not_cost_the_whole_input(expression, monkeypatch):
    given, evaluate = [], expressions.evaluate
    monkeypatch.setattr(expressions, "evaluate", lambda text, values: given.append(values) or evaluate(text, values))
    templates.evaluate(expression, VARIABLES.__getitem__)
    assert len(str(given)) < 300


@pytest.mark.parametrize("expression", ["input.lines[500]", "input.lines[-1]", "input.prices['x']", "input.rate[0]"])
def test_what_is_not_there_has_no_value(expression):
    with pytest.raises(FlowError):
        templates.evaluate(expression, VARIABLES.__getitem__)


def test_an_integer_of_more_than_64_bits_is_never_rounded():
    wei = 20_000_000_000_000_001_234
    variables = {"input": {"xs": [{"wei": wei}], "wei": wei, "large": 1e30}}.__getitem__
    for expression, value in {"input.wei": wei, "input.xs[0].wei > 5": True, "input.large * 1.0": 1e30}.items():
        assert templates.evaluate(expression, variables) == value
    for expression in ("input.xs[0].wei", "input.xs.filter(x, true)", "string(input.wei)", "[input.wei]"):
        with pytest.raises(FlowError, match="would round an integer of 65 bits"):
            templates.evaluate(expression, variables)
