"""Messages are read as the server sent them, and users' text stays text in subjects and headers."""

import asyncio
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.errors import BadSubjectError, ProtocolError

from handfast.bus.wire import Received, WireClient, from_block, to_block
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


subjects = st.text(st.sampled_from("a.é\x0b\x1c\xa0"), min_size=1, max_size=8)
bodies = st.lists(st.sampled_from([b"\r\n", b"MSG a 1 0\r\n", b"PING\r\n", b"\xff", b"x"]), max_size=5).map(b"".join)
messages = st.builds(
    Received, subjects, st.just("") | subjects, bodies, st.sampled_from(["", "NATS/1.0\r\na: é\r\n\r\n"])
)


def as_sent(message, sid):
    subject, reply, data, headers = message
    sizes = [len(headers.encode())] * bool(headers) + [len(headers.encode()) + len(data)]
    words = ["HMSG" if headers else "MSG", subject, sid, *filter(None, [reply]), *sizes]
    return f"{' '.join(map(str, words))}\r\n{headers}".encode() + data + b"\r\n"


@given(st.lists(messages, max_size=20), st.integers(1, 200))
def test_messages_arrive_whole_and_in_order_however_the_bytes_are_split(sent, size):
    async def read():
        client, heard = WireClient(), []
        sid, for_nats_py = client.listen("any", "", heard.append), Received("b", "", b"MSG a 1 0\r\n", "")
        stream = b"".join(as_sent(one, sid) + b"+OK\r\n" + as_sent(for_nats_py, sid + 1) for one in sent)
        for start in range(0, len(stream), size):
            await client._ps.parse(stream[start : start + size])
        return heard, client.stats["in_msgs"]

    assert asyncio.run(read()) == (sent, len(sent))


@pytest.mark.parametrize("line", [b"MSG a\r\n", b"HMSG a 1 x 2\r\n", b"WHAT\r\n"])
async def test_a_line_that_is_not_nats_is_a_protocol_error(line):
    with pytest.raises(ProtocolError):
        await WireClient()._ps.parse(line)


@pytest.mark.parametrize("subject", ["", "a b", "a\tb", "a\r\nPUB b 0"])
async def test_a_subject_cannot_hold_another_command(subject):
    with pytest.raises(BadSubjectError):
        WireClient().post(subject, "", "", b"")
    with pytest.raises(BadSubjectError):
        WireClient().listen(subject, "", print)
