"""The words for how a job ended. The cause comes last, where the eye lands."""

import re
import traceback
from collections import defaultdict
from collections.abc import Iterable

from distops.errors import name_ranks
from distops.launcher.events import exit_code
from distops.launcher.failures import Supervisor
from distops.launcher.ranks import Ranks

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)


def fate(job: Supervisor, ranks: Ranks, rank: int) -> str:
    """Return what became of `rank`, to follow its name."""
    if rank in job.raised:
        return f"raised an exception:\n{job.raised[rank].traceback.rstrip()}"
    if job.deserter and job.deserter.rank == rank:
        return f"exited with code 0 without calling {job.deserter.call}, which the others need"
    return job.exits[rank].describe() + crash(ranks, rank)


def crash(ranks: Ranks, rank: int) -> str:
    """Return where a signal such as SIGSEGV struck `rank`, to follow the signal's name."""
    _, crashed, dump = ranks.dump(rank).rpartition("Fatal Python error")
    return f", here:\n{stack}" if crashed and (stack := _format(dump)) else ""


def other_exceptions(job: Supervisor, cause: int | None, told: Iterable[int]) -> list[str]:
    """Describe the exceptions besides the cause's: each once, and secondary ones in a line."""
    groups = defaultdict(list)
    for rank in sorted(job.raised.keys() - {cause, *told}):
        raised = job.raised[rank]
        if cause in job.raised and _gist(raised.traceback) == _gist(job.raised[cause].traceback):
            groups[f"raised the same exception as rank {cause}"].append(rank)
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


def _gist(text: str) -> str:
    return re.sub(r" on rank \d+", "", text)


def stacks(job: Supervisor, ranks: Ranks) -> list[str]:
    """Describe where the ranks were that ran past the time limit, or kept a failed rank waiting."""
    late = [rank for rank in sorted(job.late) if job.abort or job.made_others_fail(rank)]
    groups = defaultdict(list)
    for rank in job.overdue or job.stranded or late:
        groups[rank in job.was_stopped, _format(ranks.dump(rank))].append(rank)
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
    return paragraphs


def _format(dump: str) -> str:
    """Rewrite faulthandler's stacks as tracebacks read: with source, the innermost call last."""
    threads = []
    for thread in _THREAD.split(dump)[1:]:
        frames = [
            traceback.FrameSummary(_unescape(file), int(line), _unescape(function))
            for file, line, function in reversed(_FRAME.findall(thread))
        ]
        if frames:
            threads.append("".join(traceback.format_list(frames)))
    if len(threads) > 1:  # faulthandler lists the main thread last
        *others, main = threads
        threads = [
            *(f" In a thread:\n{other}" for other in others),
            f" In the main thread:\n{main}",
        ]
    return "".join(threads).rstrip()


def _unescape(name: str) -> str:
    """faulthandler writes ASCII alone."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))"
    return re.sub(escape, lambda match: chr(int("".join(match.groups("")), 16)), name)
