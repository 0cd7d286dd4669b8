"""A rank: a pytest session of its own, which runs the tests that it is sent."""

import faulthandler
import os
import pickle
import sys
import time
import warnings
from collections.abc import Generator
from pathlib import Path

import pytest
from _pytest._code.code import ExceptionRepr
from _pytest.config import create_terminal_writer

import distops
from distops import job, mpi4py_alias
from distops.comm import shutdown, world
from distops.errors import BROKEN, secondary_roots
from distops.launcher.channel import RankEnd
from distops.testing import faults, listing, messages, neighbours, plugin
from distops.testing.collection import Collection
from distops.testing.messages import Invocation, Listing, Task

# Choosing tests and reporting on them is the business of the session that started this one.
_OPTIONS = {
    "capture": "no",  # the launcher reads the streams, so that a crash loses nothing
    "cacheclear": False,
    "deselect": None,
    "dist": "no",
    "distload": False,
    "keyword": "",
    "lf": False,
    "log_file": os.devnull,
    "markexpr": "",
    "maxfail": 0,
    "numprocesses": 0,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "trace": False,
    "usepdb": False,
    "xmlpath": None,
    **neighbours.COVERAGE_OPTIONS,
}
_CACHE_WRITERS = ("lfplugin", "nfplugin")


def _is_broken(comm: distops.Communicator) -> bool:
    try:
        comm.probe(wait=False)
    except BROKEN:
        return True
    return False


def _open_communicators() -> set[distops.Communicator]:
    known = (comm for comm in list(shutdown.enrolled) if isinstance(comm, distops.Communicator))
    return {comm for comm in known if comm.size > 1 and not comm.closed}


def _is_unusable(is_bare: bool) -> bool:
    """Tell whether the next test needs fresh ranks: COMM_WORLD cannot be made anew."""
    ours = sys.modules.get("distops.MPI")
    if any(mpi and mpi.Is_finalized() for mpi in (ours, mpi4py_alias.real_mpi())):
        return True
    return bool(ours or is_bare) and any(map(_is_broken, _open_communicators()))


class _Worker:
    def __init__(self, launcher: RankEnd, invocation: Invocation, tests: Collection) -> None:
        self._launcher = launcher
        self._invocation = invocation
        self._tests = tests
        self._task: Task | None = None
        self._error: BaseException | None = None  # of the phase that is being reported
        self._made_by_test: set[distops.Communicator] = set()
        self._has_passed = True
        self._is_spent = False
        self._has_warned = False
        self._is_listing = False

    def _send(self, message: object) -> None:
        self._launcher.send(pickle.dumps(message))

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        early_config.stash[plugin.IS_RANK] = True
        vars(early_config.known_args_namespace).update(_OPTIONS)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_OPTIONS)
        config.option.basetemp = self._invocation.temporary / f"rank{job.current().rank}"
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        manager = session.config.pluginmanager
        for name in filter(manager.has_plugin, _CACHE_WRITERS):
            manager.unregister(name=name)
        # Silenced, not removed: rewritten asserts ask it how to format values.
        if reporter := manager.get_plugin("terminalreporter"):
            nowhere = open(os.devnull, "w")  # noqa: SIM115
            session.config.add_cleanup(nowhere.close)
            reporter._tw = create_terminal_writer(session.config, nowhere)
        manager.register(_SharedFixtures(self))
        if "PYTEST_XDIST_WORKER" in os.environ:
            manager.register(neighbours.XdistFixtures())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        coverage = neighbours.RankCoverage(session.config)
        faults.before_loss += coverage.save, lambda: self._send(messages.Struck())
        while task := pickle.loads(self._launcher.receive()):
            if isinstance(task, Listing):
                self._list(task)
            else:
                self._task = task
                self._run(session, task)
                self._task = None
            self._warn_of_lone_worlds()
            faults.pending.clear()
            coverage.save()  # now, since the next test may crash
            is_bare = isinstance(task, Listing) or task.settings.is_bare
            self._send(messages.Finished(self._is_spent or _is_unusable(is_bare)))
        return True

    def _list(self, wanted: Listing) -> None:
        self._send(messages.Started())
        self._is_listing = True
        tests = [listing.describe(*pair) for pair in self._tests.tests_of(wanted).items()]
        self._is_listing, skip = False, None
        for report in self._tests.problems_of(wanted.file):
            if report.failed:
                self._refuse(report.nodeid, report.longreprtext)
            elif isinstance(report.longrepr, tuple) and not tests:
                skip = report.longrepr
        self._send(messages.Listed(tests, skip))

    def _warn_of_lone_worlds(self) -> None:
        if self._has_warned or not mpi4py_alias.real_mpi():
            return
        self._has_warned, place = True, job.current()
        if place.size > 1 and not place.under_mpi:
            text = mpi4py_alias.explain_lone_worlds(place.size)
            self._send(messages.Warned(text, RuntimeWarning, "mpi4py", 0))

    def _run(self, session: pytest.Session, task: Task) -> None:
        item = self._tests.find(task.test)
        if item is None:
            return self._refuse(task.test.nodeid, self._tests.explain_absence(task.test))
        following = task.following and self._tests.find(task.following)
        session._setupstate.teardown_exact(item)  # in case another test was foretold
        self._has_passed = True
        if task.settings.is_bare:  # as under mpiexec, communicators are the suite's own business
            self._send(messages.Started())
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            self._made_by_test.clear()
            return None
        world.leave()  # the test's file may have called init() as it was imported
        try:
            comm = distops.init(task.settings.transport, timeout=messages.START_SECONDS)
        except (distops.DistopsError, TypeError, ValueError) as error:
            self._error = error
            return self._refuse(task.test.nodeid, f"{type(error).__name__}: {error}")
        comm.timeout = task.settings.timeout
        self._send(messages.Started())
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        world.leave()  # the test may have replaced its communicator
        self._close_leftovers()
        return None

    def _close_leftovers(self) -> None:
        """A traceback keeps the test's groups open, and peers may be waiting in them."""
        leftovers, self._made_by_test = self._made_by_test, set()
        if "distops.MPI" in sys.modules:  # some may be its own, such as COMM_WORLD's
            if self._has_passed:
                return
            self._is_spent |= any(not comm.closed for comm in leftovers)
        for comm in leftovers:
            comm.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        earlier = _open_communicators()
        try:
            yield
        finally:
            self._made_by_test |= _open_communicators() - earlier
        if faults.pending:
            pytest.fail(faults.pending[0].explain_absence(), pytrace=False)

    def _refuse(self, nodeid: str, reason: str) -> None:
        place, now = (nodeid, None, nodeid), time.time()
        report = pytest.TestReport(nodeid, place, {}, "failed", reason, "setup", stop=now)
        self.pytest_runtest_logreport(report)

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._error = call.excinfo.value if call.excinfo else None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "context") and not report.failed:
            return  # a subtest's pass or skip is not the test's
        self._has_passed &= report.passed
        if report.failed and (advice := mpi4py_alias.advice(report.longreprtext)):
            if isinstance(report.longrepr, ExceptionRepr):
                report.longrepr.addsection("distops", advice)
            else:
                report.longrepr = f"{report.longreprtext}\n{advice}"
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        error, self._error = self._error, None
        roots = secondary_roots(error) if error else []
        is_mismatch = any(isinstance(root, distops.MismatchError) for root in roots)
        self._send(messages.Phase(data, bool(roots), is_mismatch))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" or self._is_listing:
            category = warning_message.category
            # The other side may be unable to import the category, or slow to.
            builtin = next(base for base in category.__mro__ if base.__module__ == "builtins")
            prefix = "" if builtin is category else f"{category.__name__}: "
            place = warning_message.filename, warning_message.lineno
            self._send(messages.Warned(f"{prefix}{warning_message.message}", builtin, *place))

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def shared_directory(self) -> Path | None:
        assert self._task is not None
        if self._task.settings.is_bare:
            return None
        self._task.tmp_path.mkdir(mode=0o700, exist_ok=True)
        return self._task.tmp_path


class _SharedFixtures:
    """Registered after pytest's own plugins, so as to override them."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker

    @pytest.fixture
    def tmp_path(self, request: pytest.FixtureRequest) -> Path:
        """The test's temporary directory: one for all ranks, but each one's own by --ranks."""
        return self._worker.shared_directory() or request.getfixturevalue("tmp_path")


def main() -> None:
    faulthandler.register(messages.STACK_SIGNAL, all_threads=False)
    launcher = RankEnd()
    invocation: Invocation = pickle.loads(launcher.receive())
    tests = Collection()
    code = pytest.main(invocation.arguments, [tests, _Worker(launcher, invocation, tests)])
    launcher.close()
    sys.exit(code)
