"""Making one test's reports from what all of its ranks did."""

import re
import time
from collections import defaultdict
from typing import Literal, NamedTuple

import pytest

from distops.errors import name_ranks
from distops.launcher.events import Exited
from distops.launcher.output import STDOUT
from distops.testing import messages

When = Literal["setup", "call", "teardown"]
_PHASES: tuple[When, ...] = ("setup", "call", "teardown")
_UNEXPECTED_PASS = ("[XPASS(strict)]", "Unexpected success")  # pytest's words, and unittest's
_STOPPED = "had not finished and had to be stopped"
# In the stack of a rank that was stopped, these would bury the few lines that are the test's.
_RUNNER_FRAME = re.compile(
    r'^  File "(.*/(_pytest/.*|pluggy/.*|distops/testing/(worker|collection).py)'
    r'|<string>|<frozen importlib.*>)", line \d+ in .*\n',
    re.MULTILINE,
)


class _Entry(NamedTuple):
    rank: int
    report: pytest.TestReport
    is_secondary: bool
    is_mismatch: bool


class _Failure(NamedTuple):
    when: When
    summary: str
    detail: str = ""


class Record:
    """What the ranks did in one test."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.started = 0.0  # when the first rank began, by the monotonic clock
        self.entries: list[_Entry] = []
        self.exits: list[Exited] = []
        self.collapse = ""  # how mpiexec ended, if it did
        self.struck: set[int] = set()  # killed or frozen on purpose
        self.unfinished: list[int] = []
        self.is_spent = False
        self.listed: dict[int, messages.Listed] = {}
        self.output: dict[tuple[int, int], bytearray] = defaultdict(bytearray)
        self.warnings: dict[messages.Warned, None] = {}  # in order, each once

    def add(
        self, rank: int, report: pytest.TestReport, is_secondary: bool, is_mismatch: bool
    ) -> None:
        self.entries.append(_Entry(rank, report, is_secondary, is_mismatch))

    def is_intact(self) -> bool:
        """Tell whether every rank is waiting for another test."""
        is_broken = self.exits or self.collapse or self.struck or self.unfinished
        return bool(self.started) and not (is_broken or self.is_spent)

    def failed_ranks(self) -> set[int]:
        """Return the ranks whose end fails the test, whatever the others do."""
        raised = {e.rank for e in self.entries if e.report.failed and not _is_weak(e)}
        return raised | {event.rank for event in self.exits}

    def phase_of(self, rank: int) -> When:
        """Return the phase that `rank` was last in."""
        reports = [entry.report for entry in self.entries if entry.rank == rank]
        if not reports:
            return "setup"
        return "call" if reports[-1].when == "setup" and reports[-1].passed else "teardown"


def _is_skip(report: pytest.TestReport) -> bool:
    return report.skipped and report.when != "teardown" and not hasattr(report, "wasxfail")


def _is_weak(entry: _Entry) -> bool:
    """Tell whether another rank's skip or expected failure would explain this failure."""
    is_unexpected_pass = str(entry.report.longrepr).startswith(_UNEXPECTED_PASS)
    return entry.is_secondary or is_unexpected_pass


def _is_excused(entry: _Entry, record: Record) -> bool:
    """Tell whether a skip or an expected failure does explain this weak failure."""
    skippers = {
        e.rank
        for e in record.entries
        if e.report.skipped and (e.report.when != "teardown" or entry.report.when == "teardown")
    }
    if not entry.is_mismatch:
        return bool(skippers)
    # Only if the call met one that a rank made in its teardown, having skipped the rest.
    return any(
        e.is_mismatch and e.report.when == "teardown" and e.rank in skippers for e in record.entries
    )


def _describe(entry: _Entry, size: int) -> _Failure:
    report = entry.report
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = (crash.message if crash else report.longreprtext).splitlines() or ["failed"]
    summary = lines[0] if crash or len(lines) == 1 else "failed"
    detail = "" if report.longreprtext == summary else report.longreprtext
    return _Failure(report.when, f"rank {entry.rank} of {size}: {summary}", detail)


def _failures(record: Record, timeout: float) -> list[_Failure]:
    """Return what went wrong, causes before secondary failures, each in order of time."""
    failed = sorted((e for e in record.entries if e.report.failed), key=lambda e: e.report.stop)
    failures = [
        _Failure(record.phase_of(end.rank), f"rank {end.rank} of {record.size} {end.describe()}")
        for end in record.exits
    ]
    failures += [_describe(entry, record.size) for entry in failed if not _is_weak(entry)]
    if record.collapse:
        failures.append(_Failure(record.phase_of(0), record.collapse))
    if late := record.unfinished:
        if failures:
            fate = _STOPPED
        elif record.started:
            fate = f"did not finish within timeout={timeout:g} s"
        else:
            fate = f"did not start within {messages.START_SECONDS:g} s"
        when = record.phase_of(late[0])
        failures.append(_Failure(when, f"{name_ranks(late)} of {record.size} {fate}"))
    if len(record.struck) == record.size:
        fate = "every rank was killed or frozen on purpose, so none finished the test"
        failures.append(_Failure(record.phase_of(0), fate))
    weak = [entry for entry in failed if _is_weak(entry)]
    if failures or not all(_is_excused(entry, record) for entry in weak):
        failures += [_describe(entry, record.size) for entry in weak]
    return failures


def _join(failures: list[_Failure]) -> str:
    """Write the failures out, giving a traceback that several ranks share only once."""
    paragraphs, shown = [], {""}
    for failure in failures:
        paragraphs.append(failure.summary)
        if failure.detail not in shown:
            shown.add(failure.detail)
            paragraphs.append(failure.detail)
    return "\n\n".join(paragraphs)


def _sections(record: Record) -> list[tuple[str, str]]:
    sections = [
        (
            f"Captured {'stdout' if stream == STDOUT else 'stderr'} rank {rank}",
            _RUNNER_FRAME.sub("", text.decode(errors="replace")),
        )
        for (rank, stream), text in sorted(record.output.items())
    ]
    latest = {entry.rank: entry.report.sections for entry in record.entries}
    for rank in sorted(latest):
        sections += [(f"{title} rank {rank}", text) for title, text in latest[rank]]
    return sections


def new_report(item: pytest.Item, when: When, failure: str | None = None) -> pytest.TestReport:
    outcome: Literal["passed", "failed"] = "passed" if failure is None else "failed"
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    now = time.time()
    return pytest.TestReport(
        item.nodeid, item.location, keywords, outcome, failure, when, start=now, stop=now
    )


def collection(file: pytest.File, record: Record, timeout: float) -> pytest.CollectReport:
    """Return the report, as yet without tests, of the ranks' import of `file`."""
    if failures := _failures(record, timeout):
        return pytest.CollectReport(file.nodeid, "failed", _join(failures), [], _sections(record))
    counts = [len(record.listed[rank].tests) for rank in range(record.size)]
    if len(set(counts)) > 1:
        reason = (
            f"The ranks collected different numbers of tests: {counts}. Each test runs in all "
            "ranks at once, so define it on all, and skip it where it does not apply."
        )
        return pytest.CollectReport(file.nodeid, "failed", reason, [])
    skip = record.listed[0].skip
    return pytest.CollectReport(file.nodeid, "skipped" if skip else "passed", skip, [])


def reports(item: pytest.Item, record: Record, timeout: float) -> list[pytest.TestReport]:
    """Return the reports that pytest would have made, had the ranks been one process."""
    failures = _failures(record, timeout)
    may_skip = not failures or failures[0].when == "teardown"
    sections = _sections(record)
    merged: list[pytest.TestReport] = []
    for when in _PHASES:
        if when == "call" and not merged[0].passed:
            continue
        entries = [entry for entry in record.entries if entry.report.when == when]
        entries.sort(
            key=lambda e: (not _is_skip(e.report), e.report.passed, e.is_secondary, e.rank)
        )
        sound = [e.report for e in entries if e.report.passed or (e.report.skipped and may_skip)]
        if failures and failures[0].when == when:
            report = new_report(item, when, _join(failures))
        else:
            report = sound[0] if sound else new_report(item, when)
        if entries:
            report.duration = max(entry.report.duration for entry in entries)
            report.user_properties = entries[0].report.user_properties
        report.sections = list(sections)
        merged.append(report)
    return merged
