"""Running a test on ranks in place of pytest's own process."""

import itertools
import re
import warnings
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import pytest

from distops.errors import DistopsError
from distops.testing import listing, marks, verdict
from distops.testing.messages import START_SECONDS, Listing, Task, Warned, address_of
from distops.testing.pool import Pool

_NAME_LENGTH = 30  # of a test's name in its temporary directory, as in pytest


def _successors(items: list[pytest.Item]) -> dict[pytest.Item, pytest.Item]:
    """Map each test to the next that runs in the same ranks."""
    by_crew = defaultdict(list)
    for item in filter(marks.needs_ranks, items):
        with suppress(TypeError, ValueError):  # reported when its turn comes
            by_crew[marks.crew(item)].append(item)
    return dict(pair for tests in by_crew.values() for pair in itertools.pairwise(tests))


def _refusal(item: pytest.Item, error: Exception) -> list[pytest.TestReport]:
    reason = f"{type(error).__name__}: {error}"
    return [verdict.new_report(item, "setup", reason), verdict.new_report(item, "teardown")]


def _pass_on_warnings(
    node: pytest.Item | pytest.File, record: verdict.Record, losses: list[str]
) -> None:
    line = (node.location[1] or 0) + 1 if isinstance(node, pytest.Item) else 1
    when = "runtest" if isinstance(node, pytest.Item) else "collect"
    planned = [Warned(text, UserWarning, str(node.path), line) for text in losses]
    for text, category, filename, lineno in [*record.warnings, *planned]:
        message = warnings.WarningMessage(category(text), category, filename, lineno)
        node.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": node.nodeid,
                "when": when,
                "location": None,
            }
        )


class Dispatcher:
    """Keeps a pool of ranks for each crew, from the first test that needs it to the last."""

    def __init__(self, session: pytest.Session) -> None:
        self._config = session.config
        self._session = session
        self._pools: dict[marks.Crew, Pool] = {}
        factory: pytest.TempPathFactory = session.config._tmp_path_factory  # type: ignore[attr-defined]
        self._temporary = factory.mktemp("ranks")
        self._numbers = itertools.count()

    @cached_property
    def _successors(self) -> dict[pytest.Item, pytest.Item]:
        return _successors(self._session.items)

    def collect(self, file: pytest.File) -> pytest.CollectReport:
        """Have the ranks of `--ranks` import `file`, and stand proxies for its tests."""
        crew = marks.of_option(self._config.option).crew
        try:
            losses = self._prepare(crew)
        except DistopsError as error:
            raise pytest.UsageError(f"--ranks: {error}") from None
        record = self._pools[crew].list_tests(Listing(file.path, type(file).__name__))
        report = verdict.collection(file, record, START_SECONDS)
        if report.failed or not record.is_intact():
            self._pools.pop(crew).close()
        if report.passed:
            report.result = list(listing.proxies(file, record.listed[0].tests))
        _pass_on_warnings(file, record, losses)
        return report

    def _prepare(self, crew: marks.Crew) -> list[str]:
        """See that `crew` has a pool that is ready, and describe the ranks lost from its last."""
        losses = self._pools[crew].prepare() if crew in self._pools else []
        if losses:
            self._pools.pop(crew).close()
        if crew not in self._pools:
            self._pools[crew] = Pool(self._config, crew, self._temporary)
        return losses

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hook = item.session.gethookproxy(item.path)
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            settings = marks.settings(item)
        except (TypeError, ValueError) as error:
            reports = _refusal(item, error)
        else:
            reports = self._run_on_ranks(item, settings)
        # Earlier tests of this process left their wider fixtures standing for this one.
        state = item.session._setupstate
        call = pytest.CallInfo.from_call(
            lambda: state.teardown_exact(nextitem), "teardown", reraise=KeyboardInterrupt
        )
        if call.excinfo and not reports[-1].failed:
            reports[-1] = pytest.TestReport.from_item_and_call(item, call)
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _run_on_ranks(self, item: pytest.Item, settings: marks.Settings) -> list[pytest.TestReport]:
        crew = marks.crew(item)
        try:
            losses = self._prepare(crew)
        except DistopsError as error:
            return _refusal(item, error)
        successor = self._successors.get(item)
        following = address_of(successor) if successor else None
        record = self._pools[crew].run(
            Task(address_of(item), following, settings, self._name_tmp_path(item))
        )
        reports = verdict.reports(item, record, settings.timeout)
        if following is None or not record.is_intact() or any(report.failed for report in reports):
            self._pools.pop(crew).close()
        _pass_on_warnings(item, record, losses)
        return reports

    def _name_tmp_path(self, item: pytest.Item) -> Path:
        name = re.sub(r"\W", "_", item.name)[:_NAME_LENGTH]
        return self._temporary / f"{name}-{next(self._numbers)}"

    def close(self) -> None:
        with ExitStack() as stack:
            while self._pools:
                stack.callback(self._pools.popitem()[1].close)
