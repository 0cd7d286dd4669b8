"""Under `--ranks` only the ranks import a test file, since that may make collective calls.

They describe its tests, and pytest's own process holds a proxy for each, to choose and report.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NoReturn

import pytest

from distops.testing import marks, messages
from distops.testing.messages import Address, Described

_PLAIN = (str, int, float, bool)  # of a mark's arguments, all that `-m` can ask for


def _plain(value: object) -> object:
    """Anything else may not be picklable, or would import the suite's modules."""
    return value if type(value) in _PLAIN else None


def describe(item: pytest.Item, address: Address) -> Described:
    chain = item.listchain()
    file = max(index for index, node in enumerate(chain) if isinstance(node, pytest.File))
    described_marks = [
        (mark.name, tuple(map(_plain, mark.args)), {k: _plain(v) for k, v in mark.kwargs.items()})
        for mark in item.iter_markers()
    ]
    function = getattr(item, "function", None)
    keywords = {*item.listextrakeywords(), *getattr(function, "__dict__", ())}
    settings: marks.Settings | TypeError | ValueError
    try:
        settings = marks.settings(item)
    except (TypeError, ValueError) as error:
        settings = error
    else:
        if settings.size != marks.option(item.config):  # other ranks than these will run it
            address = address._replace(position=None)
    path, line, title = item.reportinfo()
    names = [node.name for node in chain[file + 1 :]]
    return Described(
        address, names, (os.fspath(path), line, title), described_marks, keywords, settings
    )


def proxies(
    parent: pytest.Collector, tests: Sequence[Described], depth: int = 0
) -> Iterator[pytest.Item | pytest.Collector]:
    """Yield the children of `parent`, which `depth` of each test's names lead to."""
    for name, members in groupby(tests, lambda test: test.names[:-1][depth : depth + 1]):
        if name:
            yield Class.from_parent(parent, name=name[0], tests=list(members), depth=depth + 1)
        else:
            yield from (Test.from_parent(parent, name=it.names[-1], test=it) for it in members)


class Class(pytest.Collector):
    def __init__(self, *, tests: list[Described], depth: int, **options: Any) -> None:
        super().__init__(**options)
        self._tests, self._depth = tests, depth

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        return list(proxies(self, self._tests, self._depth))


class Test(pytest.Item):
    def __init__(self, *, test: Described, **options: Any) -> None:
        super().__init__(**options)
        self._place = test.place
        self.stash[marks.LISTED] = test.settings
        self.stash[messages.ADDRESS] = test.address
        self.extra_keyword_matches |= test.keywords
        # Not by add_marker, which would warn a second time of those that are not registered.
        self.own_markers += (pytest.Mark(*mark, _ispytest=True) for mark in test.marks)
        self.keywords.update({mark.name: mark for mark in self.own_markers})

    @property
    def ihook(self) -> Any:
        return OwnHooks(self.config)

    def reportinfo(self) -> tuple[str, int | None, str]:
        return self._place

    def runtest(self) -> NoReturn:
        pytest.fail("another plugin has taken this test from --ranks. Turn it off with -p no:NAME.")


class OwnHooks:
    """Calls only pytest's own and xdist's. The others expect real tests, and run in the ranks."""

    def __init__(self, config: pytest.Config) -> None:
        self._manager = config.pluginmanager

    def __getattr__(self, name: str) -> Any:
        others = [
            each.plugin
            for each in getattr(self._manager.hook, name).get_hookimpls()
            if not each.function.__module__.startswith(("_pytest.", "xdist."))
        ]
        return self._manager.subset_hook_caller(name, others)
