"""Reading the `ranks` mark: which tests run on ranks, and on how many."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pytest

from distops.errors import in_call

HELP = (
    'ranks(*sizes, timeout=60, transport="auto"): run the test and its fixtures in every rank of '
    "a distops job, once for each size"
)

DEFAULT_TIMEOUT = 60.0
# What the ranks have read of a test that only they have collected.
LISTED: "pytest.StashKey[Settings | TypeError | ValueError]" = pytest.StashKey()
# Gives the words that go before each rank's command, and is left once the ranks have ended. Tests
# whose wrappers are equal share their ranks. Only distops' own suite has any, for its test hosts.
Wrapper = Callable[[], AbstractContextManager[Sequence[str]]]
WRAPPER = pytest.StashKey[Wrapper]()

_DEFAULT_SIZE = 2
_SIZE_PARAMETER = "_distops_size"


class Crew(NamedTuple):
    """What tests must have in common to run in the same ranks."""

    size: int
    under_mpi: bool
    is_bare: bool
    wrapper: Wrapper | None = None


class Settings(NamedTuple):
    size: int
    timeout: float
    transport: str
    is_bare: bool = False  # only `--ranks` puts it on ranks, so it gets no communicator

    @property
    def crew(self) -> Crew:
        is_auto = self.transport == "auto"
        transport = os.environ.get("DISTOPS_TRANSPORT") if is_auto else self.transport
        return Crew(self.size, transport == "mpi", self.is_bare)


def option(config: pytest.Config) -> int | None:
    """Return the N of `--ranks N`."""
    size: int | None = config.getoption("distops_ranks")
    return size


def of_option(options: Any) -> Settings:
    """Return how the tests run that ask for nothing, given pytest's parsed options."""
    size = options.distops_ranks or _DEFAULT_SIZE
    return Settings(size, options.distops_timeout, "auto", is_bare=True)


def needs_ranks(item: pytest.Item) -> bool:
    return option(item.config) is not None or _asks_for_ranks(item)


def _asks_for_ranks(item: pytest.Item) -> bool:
    return isinstance(item, pytest.Function) and (
        item.get_closest_marker("ranks") is not None or _uses_our_comm(item)
    )


def _uses_our_comm(item: pytest.Function) -> bool:
    """A suite's own `comm` hides ours, unless it is built on it."""
    for fixture in reversed(item._fixtureinfo.name2fixturedefs.get("comm", ())):
        if fixture.func.__module__ == "distops.testing.plugin":
            return True
        if "comm" not in fixture.argnames:
            break
    return False


def _read(mark: pytest.Mark | None, usual: Settings) -> list[Settings]:
    """Return the settings of each run that `mark` asks for."""
    from distops.launcher.settings import check_size, check_timeout

    sizes, options = (mark.args, mark.kwargs) if mark else ((), {})
    defaults: dict[str, Any] = {"timeout": usual.timeout, "transport": usual.transport}
    for name in options.keys() - defaults.keys():
        raise TypeError(f"there is no option {name!r}. It takes sizes, timeout= and transport=.")
    chosen = defaults | dict(options)
    timeout = check_timeout(chosen["timeout"])
    return [
        Settings(check_size(size), timeout, chosen["transport"]) for size in sizes or [usual.size]
    ]


def _ids(node: pytest.Item | pytest.Collector) -> list[str]:
    """Return an id for each size that `node` is marked with, if there are several."""
    mark = node.get_closest_marker("ranks")
    return [f"{size}ranks" for size in mark.args] if mark and len(mark.args) > 1 else []


def parametrize_by_size(metafunc: pytest.Metafunc) -> None:
    if ids := _ids(metafunc.definition):
        metafunc.fixturenames.append(_SIZE_PARAMETER)
        metafunc.parametrize(_SIZE_PARAMETER, range(len(ids)), ids=ids)


def repeat_by_size(
    node: pytest.Item | pytest.Collector,
) -> Sequence[pytest.Item | pytest.Collector]:
    """Return what takes the place of a collected node: unittest's methods are not parametrized."""
    if ids := _ids(node):
        from distops.testing import testcases  # other suites do not depend on pytest's insides

        if testcases.is_method(node):
            return testcases.repeat(node, _SIZE_PARAMETER, ids)
    return [node]


def crew(item: pytest.Item) -> Crew:
    return settings(item).crew._replace(wrapper=item.stash.get(WRAPPER, None))


def settings(item: pytest.Item) -> Settings:
    """Return how to run `item`. A bad mark is a `ValueError` or a `TypeError`."""
    if isinstance(listed := item.stash.get(LISTED, None), Exception):
        raise listed
    if listed:
        return listed
    usual = of_option(item.config.option)
    if not _asks_for_ranks(item):
        return usual
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    try:
        runs = _read(item.get_closest_marker("ranks"), usual)
        if _SIZE_PARAMETER in parameters:
            index: int = parameters[_SIZE_PARAMETER]
            return runs[index]
        if len(runs) > 1:
            raise ValueError(
                "pytest cannot repeat this test for several sizes. Give one size, or put the "
                "mark on the test function itself, its class or its module."
            )
    except (TypeError, ValueError) as error:
        in_call(error, "pytest.mark.ranks")
        raise
    return runs[0]
