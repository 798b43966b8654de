import compileall
import subprocess

import pytest

from support import ROOT, EarlierStack

RELEASE = "cccb074"
"""The commit of release 0.2.0."""


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "handfast"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    compileall.compile_dir(folder, quiet=1)  # Where Python may not write bytecode, each process would compile it.
    return folder


@pytest.fixture
def new(stack):
    return stack


@pytest.fixture
def old(stack, checkout):
    return EarlierStack(stack, checkout)
