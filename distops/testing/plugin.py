"""The pytest plugin: the `ranks` mark and the `comm` fixture.

Pytest loads this in every suite, so the rest of the harness is imported only by a test that needs
ranks. `dispatch` is this process's side of it, and `worker` is a rank's.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

import distops
from distops.testing import marks

if TYPE_CHECKING:
    from distops.testing.dispatch import Dispatcher

IS_RANK = pytest.StashKey[bool]()
_DISPATCHER: "pytest.StashKey[Dispatcher]" = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", marks.HELP)


class _Fixtures:
    @pytest.fixture
    def comm(self, request: pytest.FixtureRequest) -> "distops.Communicator":
        """A fresh communicator. The test runs in two ranks, or as many as `ranks` says."""
        if IS_RANK not in request.config.stash:
            pytest.fail(
                "comm was requested after the test had begun outside any rank. "
                "Name it as an argument, or add @pytest.mark.ranks(2).",
                pytrace=False,
            )
        return distops.init()


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Offer `comm` as this plugin is loaded, unless that would hide an earlier plugin's."""
    others = (getattr(plugin, "comm", None) for plugin in pluginmanager.get_plugins())
    if not any(isinstance(other, type(_Fixtures.comm)) for other in others):
        pluginmanager.register(_Fixtures(), "distops-fixtures")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks.parametrize_by_size(metafunc)


@pytest.hookimpl(wrapper=True, trylast=True)  # inside the wrapper by which --lf chooses
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Class):
        report.result = [item for node in report.result for item in marks.repeat_by_size(node)]
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    stash = item.config.stash
    if IS_RANK in stash or not marks.needs_ranks(item):
        return None
    if _DISPATCHER not in stash:
        from distops.testing import dispatch

        stash[_DISPATCHER] = dispatch.Dispatcher(item.session)
    stash[_DISPATCHER].run(item, nextitem)
    return True


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """End the ranks before pytest-cov, which wraps this, gathers their data."""
    try:
        return (yield)
    finally:
        if dispatcher := session.config.stash.get(_DISPATCHER, None):
            dispatcher.close()
