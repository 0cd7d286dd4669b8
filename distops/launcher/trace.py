"""Merging the ranks' records into one Chrome trace, and saying who kept whom waiting.

No collective moves data before all its members have entered it. So a rank waits until the last of
them enters, and that one is the cause.
"""

import json
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic_ns
from typing import Any

from distops import outputs
from distops.comm.tracing import KEPT_CALLS, Entry, Log, logs
from distops.errors import name_ranks

_ROWS = 16  # in each part of the summary; the trace has the rest

Event = dict[str, Any]


def merge(folder: Path, file: Path, leads: Mapping[int, int] | None = None) -> str:
    """Write the trace of the job that recorded in `folder`, which has ended. Return a summary.

    With several hosts, `leads` has the ranks whose records have come, each with the nanoseconds by
    which its clock is ahead of this host's.
    """
    job = _Job(logs(folder), leads)
    with outputs.open_output(file, outputs.TRACE, "--trace") as trace:
        trace.write(b'{"traceEvents": [')
        for count, event in enumerate(job.events()):
            trace.write((b",\n" if count else b"\n") + json.dumps(event).encode())
        trace.write(b"\n]}\n")
    if not (job.totals or job.transfers):
        return f"The trace in {file} is empty: no rank called a collective, sent or received."
    return "\n".join([f"Trace written to {file}. Open it at ui.perfetto.dev.", *job.summary()])


@dataclass(slots=True)
class _Collective:
    """What the members' entries say together."""

    entered: int = 0  # a bit for each rank of the job
    last: int = 0  # the rank
    last_start: int = 0
    last_end: int = 0


@dataclass
class _Totals:
    """A rank's totals, in nanoseconds."""

    calls: int = 0
    waiting: int = 0
    moving: int = 0
    caused: Counter[str] = field(default_factory=Counter)  # others' waiting, by their call


class _Job:
    """Reads the logs twice, one at a time, so that memory does not grow with the ranks."""

    def __init__(self, logs: list[Log], leads: Mapping[int, int] | None) -> None:
        self.totals: defaultdict[int, _Totals] = defaultdict(_Totals)
        self.transfers = 0
        self._logs, self._leads = logs, leads
        self._now = monotonic_ns()
        self._origin = min((log.opened - self._lead(log) for log in logs), default=0)
        self._calls: defaultdict[tuple[str, int | None], _Collective] = defaultdict(_Collective)
        self._kept_since: dict[int, int] = {}  # for each rank whose oldest calls were overwritten
        self._mishaps: defaultdict[str, set[int]] = defaultdict(set)
        for log in logs:
            entries = self._entries(log)
            if entries and log.is_full():
                self._kept_since[log.rank] = entries[0].start
            for entry in entries:
                if entry.order is None:
                    continue
                call = self._calls[entry.member.comm, entry.order]
                call.entered |= 1 << entry.member.rank
                call.last_end = max(call.last_end, entry.end or 0)
                if entry.start > call.last_start:
                    call.last, call.last_start = entry.member.rank, entry.start

    def _lead(self, log: Log) -> int:
        return (self._leads or {}).get(log.rank, 0)

    def _entries(self, log: Log) -> list[Entry]:
        """Return the calls of `log`, by this host's clock."""
        if not (lead := self._lead(log)):
            return log.entries()
        return [
            entry._replace(start=entry.start - lead, end=entry.end and entry.end - lead)
            for entry in log.entries()
        ]

    def events(self) -> Iterator[Event]:
        """Yield the trace's events, and add up the totals on the way."""
        for pid, log in enumerate(self._logs, 1):
            label = {"name": f"rank {log.rank}"}
            yield {"ph": "M", "pid": pid, "name": "process_name", "args": label}
            for entry in self._entries(log):
                if entry.order is None:
                    yield from self._transfer(pid, log, entry)
                    continue
                for name, start, end, details in self._spans(log, entry):
                    yield {
                        "ph": "X",
                        "pid": pid,
                        "tid": entry.thread,
                        "name": name,
                        "ts": self._microseconds(start),
                        "dur": self._microseconds(end) - self._microseconds(start),
                        "args": details,
                    }

    def _transfer(self, pid: int, log: Log, entry: Entry) -> Iterator[Event]:
        """Yield an asynchronous slice, since submitted transfers overlap without nesting."""
        self.transfers += 1
        both = {"cat": "transfer", "id": self.transfers, "pid": pid, "tid": entry.thread}
        both["name"] = entry.name
        details = self._details(log, entry)
        yield {"ph": "b", **both, "ts": self._microseconds(entry.start), "args": details}
        yield {"ph": "e", **both, "ts": self._microseconds(entry.end or self._now)}

    def _details(self, log: Log, entry: Entry) -> dict[str, Any]:
        """Return a call's arguments in the trace, and record it if its process ended inside it."""
        details: dict[str, Any] = {"at": entry.site, "ranks": str([*entry.member.world_ranks])}
        if entry.nbytes:
            details["bytes"] = entry.nbytes
        if entry.error or not entry.end:
            details["outcome"] = entry.error or "unfinished"
        if not entry.end:
            self._mishaps[f"ended inside {entry.name} at {entry.site}"].add(log.rank)
        return details

    def _microseconds(self, time: int) -> float:
        """Round to eighths, which floats hold exactly, so that no part outlasts its call."""
        return (time - self._origin) // 125 / 8

    def _spans(self, log: Log, entry: Entry) -> Iterator[tuple[str, int, int, dict[str, Any]]]:
        call, members = self._calls[entry.member.comm, entry.order], entry.member.world_ranks
        # A process that died left no time, so take that of its peers' leaving or of the job's end.
        end = entry.end or (call.last_end if call.last_end > entry.start else self._now)
        details = self._details(log, entry) | {"call": entry.order}
        yield entry.name, entry.start, end, details

        own, place = self.totals[log.rank], f"{entry.name} at {entry.site}"
        own.calls += 1
        missing = [rank for rank in members if not call.entered >> rank & 1]
        absent = [rank for rank in missing if self._would_have_kept(rank, entry.start)]
        if absent:
            self._mishaps[f"never entered {place}"].update(absent)
        elif missing:  # their entries were overwritten or lost, so the call cannot be divided
            return

        late = absent or [call.last]
        waited_until = end if absent else min(call.last_start, end)
        if waited := waited_until - entry.start:
            yield "waiting", entry.start, waited_until, {"for": name_ranks(late)}
            own.waiting += waited
            for rank in late:
                self.totals[rank].caused[place] += waited // len(late)
        if end > waited_until and "outcome" not in details:
            yield "moving data", waited_until, end, {}
            own.moving += end - waited_until

    def _would_have_kept(self, rank: int, time: int) -> bool:
        has_come = self._leads is None or rank in self._leads
        return has_come and self._kept_since.get(rank, 0) <= time

    def summary(self) -> Iterator[str]:
        worst = sorted(self.totals, key=lambda rank: -self.totals[rank].caused.total())
        if worst:
            yield "  rank    calls      waiting  moving data  kept others waiting"
        for rank in sorted(worst[:_ROWS]):
            own = self.totals[rank]
            waiting, moving, caused = map(_seconds, (own.waiting, own.moving, own.caused.total()))
            yield f"  {rank:4} {own.calls:8} {waiting:>12} {moving:>12} {caused:>20}"
        if len(worst) > _ROWS:
            yield f"  and {len(worst) - _ROWS} more, which kept the others waiting less"
        if self.transfers:
            yield f"Sends and receives, {self.transfers:,} in all, are on the timeline only."
        if self._kept_since:
            yield f"Only the last {KEPT_CALLS:,} calls of each rank are kept and counted."
        causes = self.totals[worst[0]].caused if worst else Counter()
        for place, time in causes.most_common(1):
            yield (
                f"Rank {worst[0]} kept the others waiting longest: {_seconds(causes.total())}, "
                f"of which {_seconds(time)} in {place}."
            )
        for mishap, ranks in list(self._mishaps.items())[:_ROWS]:
            yield f"{name_ranks(sorted(ranks)).capitalize()} {mishap}."


def _seconds(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e9:.4f} s"


if __name__ == "__main__":  # as the subreaper's last act, after the launcher was killed
    scratch, target = map(Path, sys.argv[1:3])
    own = range(*map(int, sys.argv[3:])) if sys.argv[3:] else None  # this host's ranks, of several
    if scratch.exists():
        try:
            merge(scratch, target, dict.fromkeys(own, 0) if own else None)
        finally:
            shutil.rmtree(scratch)
