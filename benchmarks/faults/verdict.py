"""What is wrong with a run of the fault campaign, by its plan and by NumPy alone."""

import json
import re
import signal
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from benchmarks.faults.job import Outcome
from benchmarks.faults.plan import REDUCTIONS, TRANSFERS, Call, Plan
from benchmarks.faults.rank import digest
from distops.arrays import Array

Record = dict[str, Any]

_NOTICE_SECONDS = 1.0  # in which a lost rank must be named
_DEADLOCK_SECONDS = 3.0
_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def records(outcome: Outcome, event: str) -> list[Record]:
    every = map(json.loads, outcome.stdout.splitlines())
    return [record for record in every if record["event"] == event]


def notice_seconds(outcome: Outcome) -> list[float]:
    """Return the time from the fault to each PeerLostError of another rank."""
    return [
        error["time"] - fault["time"]
        for fault in records(outcome, "fault")
        for error in records(outcome, "error")
        if error["type"] == "PeerLostError" and error["rank"] != fault["rank"]
    ]


def problems(plan: Plan, outcome: Outcome) -> Iterator[str]:
    if outcome.code is None:
        yield "hang: the job did not end"
    if outcome.orphans:
        yield f"orphan: processes {outcome.orphans} outlived the job"
    if outcome.files:
        yield f"file left: {', '.join(outcome.files)}"
    if [record["rank"] for record in records(outcome, "fault")] != [plan.victim]:
        yield "no fault: the planned fault did not happen"
    yield from _wrong_results(plan, outcome)
    yield from _wrong_errors(plan, outcome)
    yield from _wrong_ending(plan, outcome)


def expected_results(call: Call, members: list[int]) -> list[Array | None]:
    """Return each member's result."""
    size, root = len(members), call.root % len(members)
    inputs = [call.input(member) for member in members]
    if call.name == "barrier":
        return [None] * size
    if call.name in TRANSFERS:
        sent_to = {call.peers(rank, size)[0]: x for rank, x in enumerate(inputs)}
        return [sent_to.get(rank) for rank in range(size)]
    if call.name == "scan":
        return [reduce(_FOLDS[call.op], inputs[: rank + 1]) for rank in range(size)]
    if call.name == "alltoall":
        sent = [np.array_split(x, size) for x in inputs]
        return [np.concatenate([pieces[rank] for pieces in sent]) for rank in range(size)]
    if call.name in REDUCTIONS:
        whole = reduce(_FOLDS[call.op], inputs)
    else:
        whole = np.concatenate(inputs) if call.name in ("allgather", "gather") else inputs[root]
    if call.name in ("reduce_scatter", "scatter"):
        return list(np.array_split(whole, size))
    to_all = call.name not in ("reduce", "gather")
    return [whole if to_all or rank == root else None for rank in range(size)]


def _wrong_results(plan: Plan, outcome: Outcome) -> Iterator[str]:
    everyone = list(range(plan.size))
    returned = records(outcome, "result")
    for members in [everyone, plan.survivors] if plan.shrinks else [everyone]:
        must_finish = plan.fault == "mismatch" or members != everyone
        for index, call in enumerate(plan.calls):
            digests = {
                record["rank"]: record["digest"]
                for record in returned
                if (record["call"], record["members"]) == (index, members)
            }
            if must_finish and sorted(digests) != members:
                yield f"no result: of ranks {members} only {sorted(digests)} finished call {index}"
            if not digests:
                continue
            for rank, result in zip(members, expected_results(call, members), strict=True):
                if rank in digests and digests[rank] != digest(result):
                    yield f"wrong result: rank {rank} in call {index}, {call}"


def _wrong_errors(plan: Plan, outcome: Outcome) -> Iterator[str]:
    errors = records(outcome, "error")
    usual = {
        "freeze": "CollectiveTimeout",
        "mismatch": "MismatchError",
        "deadlock": "DeadlockError",
    }
    wanted = dict.fromkeys(plan.survivors, usual.get(plan.fault, "PeerLostError"))
    if plan.fault == "mismatch":
        wanted[plan.victim] = "ValueError" if plan.mismatch == "argument" else "MismatchError"
    if plan.fault == "deadlock":
        wanted[plan.victim] = "DeadlockError"
        faults = records(outcome, "fault")
        if any(
            each["time"] > fault["time"] + _DEADLOCK_SECONDS for fault in faults for each in errors
        ):
            yield f"slow: the deadlock was not named within {_DEADLOCK_SECONDS:g} s"
    for rank, name in wanted.items():
        for error in [each for each in errors if each["rank"] == rank] or [{"type": "nothing"}]:
            if error["type"] != name:
                yield f"wrong error: rank {rank} raised {error['type']}, not {name}"
            elif name != "ValueError" and not _blames(error, plan):
                yield f"wrong culprit: rank {rank} said: {error['message']}"
            if error.get("wrote"):
                yield f"wrong result: the mismatch wrote to rank {rank}'s out"
    if (slowest := max(notice_seconds(outcome), default=0)) > _NOTICE_SECONDS:
        yield f"slow: the loss was named after {slowest:.2f} s"


def _blames(error: Record, plan: Plan) -> bool:
    if plan.fault == "deadlock":
        row = rf"^  rank {plan.victim}: {plan.trap.split()[0]}\(.* at .*faults/rank\.py:\d+"
        return bool(re.search(row, error["message"], re.M))
    if plan.fault != "mismatch":
        return bool(error["ranks"] == [plan.victim])
    calls = re.findall(r"^ +rank \d+: (.+?) at .*faults/rank\.py:\d+", error["message"], re.M)
    return len(calls) == plan.size and calls.count(calls[plan.victim]) == 1


def _wrong_ending(plan: Plan, outcome: Outcome) -> Iterator[str]:
    recovers = plan.shrinks or plan.fault == "mismatch"
    code = 0 if recovers else 128 + signal.SIGKILL if plan.fault == "kill" else 1
    if outcome.code not in (code, None):
        yield f"wrong exit code: {outcome.code}, not {code}"
    if not recovers:
        report = outcome.stderr.partition("distops run:")[2]
        fate = "did not arrive, and" if plan.fault == "freeze" else f"of {plan.size} "
        words = (
            f"rank {plan.victim}: " if plan.fault == "deadlock" else f"rank {plan.victim} {fate}"
        )
        if words not in report:
            yield f"wrong report: the launcher does not name rank {plan.victim}"
