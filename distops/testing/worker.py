"""A rank: a pytest session of its own, which runs the tests that it is sent."""

import faulthandler
import os
import pickle
import sys
import warnings
from collections.abc import Generator
from pathlib import Path

import pytest
from _pytest.config import create_terminal_writer

import distops
from distops import job
from distops.comm import shutdown, world
from distops.errors import secondary_roots
from distops.launcher.channel import RankEnd
from distops.testing import faults, messages, neighbours, plugin
from distops.testing.messages import Address, Invocation, Task

# Choosing tests and reporting on them is the business of the session that started this one.
_OPTIONS = {
    "capture": "no",  # the launcher reads the streams, so that a crash loses nothing
    "cacheclear": False,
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


class _Collection:
    """Finds the session's files at once, and imports each when a test of it is first wanted."""

    def __init__(self) -> None:
        self._files: dict[Path, list[pytest.Collector]] = {}
        self._items: dict[Address, pytest.Item] = {}
        self._errors: dict[str, str] = {}
        self._is_listing = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self._session = session
        session.perform_collect([argument.partition("::")[0] for argument in session.config.args])
        self._is_listing = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not (self._is_listing and isinstance(collector, pytest.File)):
            return None
        self._files.setdefault(collector.path, []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors[report.nodeid] = report.longreprtext

    def find(self, address: Address) -> pytest.Item | None:
        session = self._session
        for file in self._files.pop(address.file, []):
            items = list(session.genitems(file))
            # On a copy: hooks may add marks here, but the choice of tests has been made.
            session.config.hook.pytest_collection_modifyitems(
                session=session, config=session.config, items=list(items)
            )
            self._items |= {messages.address_of(item): item for item in items}
        return self._items.get(address)

    def explain_absence(self, address: Address) -> str:
        causes = [text for node, text in self._errors.items() if address.nodeid.startswith(node)]
        return "\n".join(causes) or (
            f"This rank did not collect {address.nodeid}. A test's name and parameter ids must "
            "be the same in every process."
        )


class _Worker:
    def __init__(self, launcher: RankEnd, invocation: Invocation, tests: _Collection) -> None:
        self._launcher = launcher
        self._invocation = invocation
        self._tests = tests
        self._task: Task | None = None
        self._error: BaseException | None = None  # of the phase that is being reported
        self._made_by_test: list[distops.Communicator] = []

    def _send(self, message: object) -> None:
        self._launcher.send(pickle.dumps(message))

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config
    ) -> Generator[None, None, None]:
        vars(early_config.known_args_namespace).update(_OPTIONS)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.stash[plugin.IS_RANK] = True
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
            self._task = task
            self._run(session, task)
            self._task = None
            faults.pending.clear()
            coverage.save()  # now, since the next test may crash
            self._send(messages.Finished())
        return True

    def _run(self, session: pytest.Session, task: Task) -> None:
        item = self._tests.find(task.test)
        if item is None:
            return self._refuse(task, self._tests.explain_absence(task.test))
        following = task.following and self._tests.find(task.following)
        session._setupstate.teardown_exact(item)  # in case another test was foretold
        world.leave()  # the test's file may have called init() as it was imported
        try:
            comm = distops.init(task.settings.transport, timeout=messages.START_SECONDS)
        except (distops.DistopsError, TypeError, ValueError) as error:
            self._error = error
            return self._refuse(task, f"{type(error).__name__}: {error}")
        comm.timeout = task.settings.timeout
        self._send(messages.Started())
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        world.leave()  # the test may have replaced its communicator
        while self._made_by_test:  # a traceback keeps them open, and peers may be waiting in them
            self._made_by_test.pop().close()
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        earlier = set(shutdown.enrolled)
        try:
            yield
        finally:
            self._made_by_test += (
                comm
                for comm in set(shutdown.enrolled) - earlier
                if isinstance(comm, distops.Communicator) and comm.size > 1
            )
        if faults.pending:
            pytest.fail(faults.pending[0].explain_absence(), pytrace=False)

    def _refuse(self, task: Task, reason: str) -> None:
        nodeid = task.test.nodeid
        report = pytest.TestReport(nodeid, (nodeid, None, nodeid), {}, "failed", reason, "setup")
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
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        error, self._error = self._error, None
        roots = secondary_roots(error) if error else []
        is_mismatch = any(isinstance(root, distops.MismatchError) for root in roots)
        self._send(messages.Phase(data, bool(roots), is_mismatch))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            category = warning_message.category
            # The other side may be unable to import the category, or slow to.
            builtin = next(base for base in category.__mro__ if base.__module__ == "builtins")
            prefix = "" if builtin is category else f"{category.__name__}: "
            place = warning_message.filename, warning_message.lineno
            self._send(messages.Warned(f"{prefix}{warning_message.message}", builtin, *place))

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def shared_directory(self) -> Path:
        assert self._task is not None
        self._task.tmp_path.mkdir(mode=0o700, exist_ok=True)
        return self._task.tmp_path


class _SharedFixtures:
    """Registered after pytest's own plugins, so as to override them."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker

    @pytest.fixture
    def tmp_path(self) -> Path:
        """The test's temporary directory, the same on every rank."""
        return self._worker.shared_directory()


def main() -> None:
    faulthandler.register(messages.STACK_SIGNAL, all_threads=False)
    launcher = RankEnd()
    invocation: Invocation = pickle.loads(launcher.receive())
    tests = _Collection()
    code = pytest.main(invocation.arguments, [tests, _Worker(launcher, invocation, tests)])
    launcher.close()
    sys.exit(code)
