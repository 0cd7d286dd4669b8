"""The pytest plugin: the `ranks` mark, the `comm` fixture and `--ranks`.

Pytest loads this in every suite, so the rest of the harness is imported only by a test that needs
ranks. `dispatch` is this process's side of it, and `worker` is a rank's.
"""

import argparse
import os
import sys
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
    if marks.option(config) is not None and IS_RANK not in config.stash:
        config.pluginmanager.register(_CollectInRanks(), "distops-collection")


def _dispatcher(session: pytest.Session) -> "Dispatcher":
    stash = session.config.stash
    if _DISPATCHER not in stash:
        from distops.testing import dispatch

        stash[_DISPATCHER] = dispatch.Dispatcher(session)
        session.config.add_cleanup(stash[_DISPATCHER].close)  # collection may be interrupted
    return stash[_DISPATCHER]


class _CollectInRanks:
    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.File):
            return None
        return _dispatcher(collector.session).collect(collector)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        from distops.testing import listing

        proxies, items[:] = list(items), []  # out of the sight of the suite's own hooks
        yield
        items[:] = proxies
        hooks = listing.OwnHooks(config)  # for -k, -m, --lf and so on
        hooks.pytest_collection_modifyitems(session=session, config=config, items=items)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This process loads conftest.py too, for its options, and may have no other mpi4py."""
    options = early_config.known_args_namespace
    if options.distops_ranks is None or IS_RANK in early_config.stash or "mpi4py" in sys.modules:
        return
    from distops import mpi4py_alias

    try:
        is_wanted = mpi4py_alias.is_wanted(os.environ)
    except distops.DistopsError as error:
        raise pytest.UsageError(error) from None
    if is_wanted and not marks.of_option(options).crew.under_mpi:
        sys.path[:] = mpi4py_alias.import_path(sys.path, with_alias=True)
        mpi4py_alias.install()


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


def _size(text: str) -> int:
    from distops.launcher.settings import check_size

    try:
        return check_size(int(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _timeout(text: str) -> float:
    from distops.launcher.settings import check_timeout

    try:
        return check_timeout(float(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("distops")
    group.addoption(
        "--ranks",
        dest="distops_ranks",
        type=_size,
        metavar="N",
        help="run every test in N ranks, as `mpiexec -n N pytest` would, with one report",
    )
    group.addoption(
        "--ranks-timeout",
        dest="distops_timeout",
        type=_timeout,
        default=marks.DEFAULT_TIMEOUT,
        metavar="S",
        help="the seconds for a test on ranks, unless its mark says (default: %(default)g)",
    )
    # Offer `comm` as this plugin is loaded, unless that would hide an earlier plugin's.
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
    if IS_RANK in item.config.stash or not marks.needs_ranks(item):
        return None
    _dispatcher(item.session).run(item, nextitem)
    return True


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """End the ranks before pytest-cov, which wraps this, gathers their data."""
    try:
        return (yield)
    finally:
        if dispatcher := session.config.stash.get(_DISPATCHER, None):
            dispatcher.close()
