"""`make test-install`: a build that lacks something says what to install."""

import shutil
import sys

import pytest
from support.installs import CHECKOUT, attempt

COMMANDS = {
    "make": ["make", "run", f"PYTHON={sys.executable}"],
    "pip": [sys.executable, "-m", "pip", "wheel", "--no-deps", "."],
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """One for all tests, so each also shows that the failure before it has not stuck."""
    folder = tmp_path_factory.mktemp("copy")
    leftovers = shutil.ignore_patterns(".*", "build", "*.so", "__pycache__")
    return shutil.copytree(CHECKOUT, folder, ignore=leftovers, dirs_exist_ok=True)


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return str(path)


def complaint(command, folder, **variables):
    done = attempt(*command, cwd=folder, **variables)
    assert done.returncode != 0
    return done.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_no_compiler(copy, command):
    text = complaint(COMMANDS[command], copy, CXX="no-such-compiler")
    assert "no working C++ compiler was found" in text
    assert "apt install g++" in text


@pytest.mark.parametrize("command", COMMANDS)
def test_an_old_compiler(copy, command, tmp_path):
    old = script(tmp_path / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=9 "$@"')
    text = complaint(COMMANDS[command], copy, CXX=old)
    assert f"needs GCC 11 or Clang 14, or later, but {old} is version 9." in text
