"""Running plain pytest on a suite written for the occasion."""

import subprocess
import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree


class Suite(NamedTuple):
    directory: object
    output: str
    cases: dict  # each test's name to its outcome and text


def run_suite(directory, files, *options):
    for name, source in (files | {"pytest.ini": "[pytest]"}).items():
        (directory / name).write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "--junitxml=junit.xml", "--basetemp=temp", *options]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    cases = {}
    for case in ElementTree.parse(directory / "junit.xml").iter("testcase"):
        outcomes = [(child.tag, f"{child.text}\n{child.get('message')}") for child in case]
        assert case.get("name") not in cases
        [cases[case.get("name")]] = outcomes or [("passed", "")]
    return Suite(directory, result.stdout + result.stderr, cases)


def assert_output_is_shown_by_rank(suite):
    """For a suite whose ranks print "said by RANK" in a failure, and "last words" in a crash."""
    lines = [line.strip("- ") for line in suite.output.splitlines()]
    for rank in (0, 1):
        assert lines[lines.index(f"said by {rank}") - 1] == f"Captured stdout rank {rank}", lines
    assert "last words" in lines, lines
