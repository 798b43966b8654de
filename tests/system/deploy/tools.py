"""What the tests of deploy/ share."""

import contextlib
import json
import socket
import subprocess

import yaml

from support import ROOT

DEPLOY = ROOT / "deploy"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rendered(values):
    """The objects that the chart makes of these values, in a release named legal."""
    text = run("helm", "template", "legal", DEPLOY / "chart", "-f", "-", input=json.dumps(values))
    return list(filter(None, yaml.safe_load_all(text)))


def listening(address):
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError), socket.create_connection((host, int(port))):
        return True
    return False
