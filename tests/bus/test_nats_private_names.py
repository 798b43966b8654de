"""These tests fail when nats-py changes a private name that handfast/bus/wire.py relies on."""

import ast
import inspect
import re
import tomllib
from importlib.metadata import version

from nats.aio.client import Client
from nats.aio.transport import TcpTransport
from nats.protocol.command import hpub_cmd, pub_cmd
from nats.protocol.parser import Parser

from support import ROOT

CLIENT_ATTRIBUTES = {
    "_sid": 0,
    "_subs": {},
    "_pending": [],
    "_pending_data_size": 0,
    "_flush_queue": None,
    "_transport": None,
    "_server_info": {},
    "_closed_cb": None,
    "_disconnected_cb": None,
}
OUR_OWN = {
    "_framer",
    "_deliveries",
    "_send",
    "_send_soon",
    "_send_queued",
    "_send_delayed",
    "_is_sending_now",
    "_is_sending_soon",
}
NAMES = {*CLIENT_ATTRIBUTES, "_ps", "_attempt_reconnect", "_bare_io_writer"}


def private_names(path):
    """Return the private attributes that a file uses. Outside wire.py, those of `self` are the file's own."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)]
    if path.name != "wire.py":
        nodes = [node for node in nodes if ast.unparse(node.value) != "self"]
    return {node.attr for node in nodes if re.match("_[a-z]", node.attr)}


def test_the_private_attributes_exist():
    client = Client()
    assert {name: getattr(client, name) for name in CLIENT_ATTRIBUTES} == CLIENT_ATTRIBUTES


def test_the_client_still_reads_through_its_parser():
    assert type(Client()._ps) is Parser
    assert "await self._ps.parse(" in inspect.getsource(Client._read_loop)


def test_the_client_still_reconnects_in_one_place_and_keeps_its_socket():
    for method in (Client.force_reconnect, Client._process_op_err):
        assert "self._attempt_reconnect()" in inspect.getsource(method)
    assert TcpTransport()._bare_io_writer is None


def test_the_publish_command_keeps_its_arguments():
    assert hpub_cmd("a", "b", b"head", b"body") == b"HPUB a b 4 8\r\nheadbody\r\n"
    assert pub_cmd("a", "b", b"body") == b"PUB a b 4\r\nbody\r\n"


def test_only_the_wire_module_uses_private_names_and_all_of_them_are_checked():
    bus = ROOT / "handfast" / "bus"
    assert not OUR_OWN & set(dir(Client()))
    assert private_names(bus / "wire.py") - OUR_OWN == NAMES
    for path in (ROOT / "handfast").rglob("*.py"):
        if path != bus / "wire.py":
            assert not private_names(path) & NAMES, path


def test_the_minor_version_is_pinned():
    major, minor = map(int, version("nats-py").split(".")[:2])
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert f"nats-py[nkeys]>={major}.{minor},<{major}.{minor + 1}" in dependencies
