"""The words for how a job ended. The cause comes last, where the eye lands."""

import re
from collections import defaultdict
from collections.abc import Iterable

from distops.errors import name_ranks
from distops.launcher.events import exit_code
from distops.launcher.failures import Supervisor
from distops.launcher.ranks import Ranks
from distops.launcher.stacks import parse, with_source


def fate(job: Supervisor, ranks: Ranks, rank: int) -> str:
    """Return what became of `rank`, to follow its name."""
    if rank in job.raised:
        return f"raised an exception:\n{job.raised[rank].traceback.rstrip()}"
    if rank in job.vanished:
        return job.vanished[rank]
    if job.deserter and job.deserter.rank == rank:
        return f"exited with code 0 without calling {job.deserter.call}, which the others need"
    return job.exits[rank].describe() + crash(ranks, rank)


def crash(ranks: Ranks, rank: int) -> str:
    """Return where a signal such as SIGSEGV struck `rank`, to follow the signal's name."""
    _, crashed, dump = ranks.dump(rank).rpartition("Fatal Python error")
    return f", here:\n{stack}" if crashed and (stack := with_source(parse(dump))) else ""


def other_exceptions(job: Supervisor, cause: int | None, told: Iterable[int]) -> list[str]:
    """Describe the exceptions besides the cause's: each once, and secondary ones in a line."""
    groups = defaultdict(list)
    for rank in sorted(job.raised.keys() - {cause, *told}):
        raised = job.raised[rank]
        if cause in job.raised and _gist(raised.traceback) == _gist(job.raised[cause].traceback):
            groups[f"raised the same exception as rank {cause}"].append(rank)
        elif raised.kind == "DeadlockError" and _has_the_report_of(job, cause, raised.traceback):
            groups["raised the same DeadlockError"].append(rank)
        elif raised.is_secondary and (cause is not None or job.is_stopping):
            groups[f"raised {raised.kind} as a result"].append(rank)
        else:
            groups[f"raised an exception:\n{raised.traceback.rstrip()}"].append(rank)
    return [f"{name_ranks(group)} {text}" for text, group in groups.items()]


def other_exits(job: Supervisor, ranks: Ranks, signals: Iterable[int]) -> list[str]:
    """Describe the ranks that went wrong after `signals`, other than by obeying them."""
    expected = {0, *(status for sig in signals for status in (-sig, exit_code(-sig)))}
    told = {*job.failed, *job.raised, *job.killed}
    return [
        f"rank {rank} of {ranks.size} {fate(job, ranks, rank)}"
        for rank, end in sorted(job.exits.items())
        if end.status not in expected and rank not in told and not (job.failed or job.abort)
    ]


def _has_the_report_of(job: Supervisor, cause: int | None, text: str) -> bool:
    rows = re.findall(r"^  ranks? \d.*", text, re.MULTILINE)
    return cause in job.raised and all(row in job.raised[cause].traceback for row in rows)


def _gist(text: str) -> str:
    return re.sub(r" on rank \d+", "", text)


def stacks(job: Supervisor, ranks: Ranks) -> list[str]:
    """Describe where the ranks were that ran past the time limit, or kept a failed rank waiting."""
    late = [rank for rank in sorted(job.late) if job.abort or job.made_others_fail(rank)]
    groups = defaultdict(list)
    for rank in job.overdue or job.stranded or late:
        groups[rank in job.was_stopped, with_source(parse(ranks.dump(rank)))].append(rank)
    paragraphs = []
    for (was_stopped, stack), group in groups.items():
        were = "was" if len(group) == 1 else "were"
        text = f"{name_ranks(group)} did not {'finish' if job.overdue else 'arrive'}, and"
        if was_stopped:
            text += f" {were} stopped by a signal"
        if stack:
            text += f"{'' if was_stopped else ' ' + were} here:\n{stack}"
        else:
            text += f"{' but' if was_stopped else ''} gave no Python stack"
        paragraphs.append(text)
    return paragraphs + [f"at the time limit:\n{job.table}"] * bool(job.table)
