"""A pytest plugin that notes each test's state as it changes, so that a kill loses nothing."""

import json

import pytest

from distops.testing.plugin import IS_RANK


def pytest_addoption(parser):
    parser.addoption("--progress", metavar="FILE", help="append each test's state, as JSON lines")


def pytest_configure(config):
    is_main = IS_RANK not in config.stash and not hasattr(config, "workerinput")
    if is_main and (path := config.getoption("progress")):
        config.pluginmanager.register(Progress(path))


class Progress:
    def __init__(self, path):
        self._path = path
        self._states = {}

    def _note(self, tests, state):
        changes = {test: state for test in tests if self._states.get(test) != "failed"}
        self._states |= changes
        with open(self._path, "a") as file:
            print(json.dumps(changes), file=file)

    def pytest_collection_finish(self, session):
        self._note([item.nodeid for item in session.items], "not run")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._note([test for test in ids if test not in self._states], "not run")

    def pytest_runtest_logstart(self, nodeid):
        self._note([nodeid], "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._note([report.nodeid], report.outcome)
