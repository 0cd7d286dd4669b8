"""Which tests may run side by side under `pytest -n`, as in `make test`.

Most tests use one core or wait for a process, so the workers share them out. Ranks poll, and a
bound on time needs a free core, so one worker runs those tests last, while the others are idle.
"""

import fcntl
import os

import pytest

from distops.testing.marks import needs_ranks


def pytest_configure(config):
    config.addinivalue_line("markers", "alone: polls or has a tight time bound")
    config.addinivalue_line("markers", "slow: takes both cores for long, so left to make test-slow")
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Turns(os.path.dirname(config.option.basetemp)))


def is_alone(item):
    return needs_ranks(item) or item.get_closest_marker("alone") is not None


def shares_a_fixture_with_its_file(item):
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(each[-1].scope == "module" for each in definitions)


class Turns:
    """A worker's hold on the machine: a lock on a folder that all workers know."""

    def __init__(self, folder):
        self._lock = os.open(folder, os.O_RDONLY)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        grouped, single, alone = [], [], []  # the long pieces first, so the workers end together
        for item in items:
            if is_alone(item):
                item.add_marker(pytest.mark.xdist_group("alone"))
                alone.append(item)
            elif shares_a_fixture_with_its_file(item):
                item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
                grouped.append(item)
            else:
                single.append(item)
        items[:] = grouped + single + alone

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        fcntl.flock(self._lock, fcntl.LOCK_EX if is_alone(item) else fcntl.LOCK_SH)
        return (yield)

    def pytest_sessionfinish(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # the process stays until all workers have finished
