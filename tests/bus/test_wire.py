"""Users' text stays text in subjects and headers."""

import re

from hypothesis import given
from hypothesis import strategies as st

from handfast.bus.wire import from_block, to_block
from handfast.core.facts import run_token

any_text = st.text(st.characters() | st.sampled_from('\r\n %".*>:\ud800'))


@given(any_text)
def test_any_attribute_survives_as_one_printable_line(text):
    block = to_block({"correlationid": text, "id": "1"})
    assert re.fullmatch(r"ce-correlationid: [!-~]*\r\nce-id: 1\r\n", block)
    assert from_block(block) == {"correlationid": text, "id": "1"}


def test_header_names_are_read_in_any_case():
    assert from_block("NATS/1.0\r\nCE-Type:a.b\r\nOther: x\r\nce-id: %ff\r\n\r\n") == {"type": "a.b", "id": "%ff"}


@given(any_text, any_text)
def test_each_run_id_gets_a_subject_token_of_its_own(one, other):
    assert re.fullmatch(r"[\w=-]{1,64}", run_token(one), re.ASCII)
    assert (run_token(one) == run_token(other)) == (one == other)
    assert run_token(run_token(one)) != run_token(one) or run_token(one) == one
