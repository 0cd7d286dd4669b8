"""What is wrong with a run of the fault campaign, by its plan and by NumPy alone."""

import json
import re
import signal
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from benchmarks.faults.job import Outcome
from benchmarks.faults.plan import CUT, HOST_KILL, REDUCTIONS, TRANSFERS, Call, Plan
from benchmarks.faults.rank import digest
from distops.arrays import Array

Record = dict[str, Any]

_NOTICE_SECONDS = 1.0  # in which a lost rank must be named
CUT_SECONDS = 15.0
_DEADLOCK_SECONDS = 3.0
_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def records(outcome: Outcome, event: str) -> list[Record]:
    every = map(json.loads, outcome.stdout.splitlines())
    return [record for record in every if record["event"] == event]


def notice_seconds(plan: Plan, outcome: Outcome) -> list[float]:
    """Return the time from the fault to each PeerLostError of a rank that is left."""
    left = [rank for side in plan.sides for rank in side]
    return [
        error["time"] - fault["time"]
        for fault in records(outcome, "fault")
        for error in records(outcome, "error")
        if error["type"] == "PeerLostError" and error["rank"] in left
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
    yield from (_wrong_exits if plan.hosts else _wrong_ending)(plan, outcome)


def expected_results(plan: Plan, call: Call, members: list[int]) -> list[Array | None]:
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
        # Each host folds its own first, which only the rounding of a float sum can tell.
        by_host: dict[int, list[Array]] = {}
        for member, x in zip(members, inputs, strict=True):
            host = plan.hosts[member] if plan.hosts and not plan.exact_order else 0
            by_host.setdefault(host, []).append(x)
        whole = reduce(_FOLDS[call.op], (reduce(_FOLDS[call.op], xs) for xs in by_host.values()))
    else:
        whole = np.concatenate(inputs) if call.name in ("allgather", "gather") else inputs[root]
    if call.name in ("reduce_scatter", "scatter"):
        return list(np.array_split(whole, size))
    to_all = call.name not in ("reduce", "gather")
    return [whole if to_all or rank == root else None for rank in range(size)]


def _wrong_results(plan: Plan, outcome: Outcome) -> Iterator[str]:
    everyone = list(range(plan.size))
    returned = records(outcome, "result")
    for members in [everyone, *plan.sides] if plan.shrinks else [everyone]:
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
            for rank, result in zip(members, expected_results(plan, call, members), strict=True):
                if rank in digests and digests[rank] != digest(result):
                    yield f"wrong result: rank {rank} in call {index}, {call}"


def _wrong_errors(plan: Plan, outcome: Outcome) -> Iterator[str]:
    errors = records(outcome, "error")
    usual = {
        "freeze": "CollectiveTimeout",
        "mismatch": "MismatchError",
        "deadlock": "DeadlockError",
    }
    left = [rank for side in plan.sides for rank in side]
    wanted = dict.fromkeys(left, usual.get(plan.fault, "PeerLostError"))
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
            if error["type"] != name and not _never_met(error, plan):
                yield f"wrong error: rank {rank} raised {error['type']}, not {name}"
            elif name != "ValueError" and not _blames(error, plan):
                yield f"wrong culprit: rank {rank} said: {error['message']}"
            if error.get("wrote"):
                yield f"wrong result: the mismatch wrote to rank {rank}'s out"
    slowest = max(notice_seconds(plan, outcome), default=0)
    if slowest > (CUT_SECONDS if plan.fault == CUT else _NOTICE_SECONDS):
        yield f"slow: the loss was named after {slowest:.2f} s"


def _never_met(error: Record, plan: Plan) -> bool:
    """Without a launcher, a rank that is lost as it joins may be no more than late."""
    return bool(plan.hosts) and plan.moment == "start-up" and error["type"] == "CollectiveTimeout"


def _blames(error: Record, plan: Plan) -> bool:
    if plan.fault == "deadlock":
        row = rf"^  rank {plan.victim}: {plan.trap.split()[0]}\(.* at .*faults/rank\.py:\d+"
        return bool(re.search(row, error["message"], re.M))
    if plan.fault != "mismatch":
        # Of several ranks that are lost at once, the first to be missed are named.
        is_cut_off = plan.fault == CUT and error["rank"] in plan.struck
        return set() < set(error["ranks"]) <= set(plan.survivors if is_cut_off else plan.struck)
    calls = re.findall(r"^ +rank \d+: (.+?) at .*faults/rank\.py:\d+", error["message"], re.M)
    return len(calls) == plan.size and calls.count(calls[plan.victim]) == 1


def _wrong_exits(plan: Plan, outcome: Outcome) -> Iterator[str]:
    """A rank that is left ends with 0 or by its exception, and never crashes."""
    wanted = dict.fromkeys(range(plan.size), 0 if plan.shrinks or plan.fault == "mismatch" else 1)
    if plan.fault in ("kill", HOST_KILL):
        wanted |= dict.fromkeys(plan.struck, 128 + signal.SIGKILL)
    if plan.fault == "freeze":
        del wanted[plan.victim]
    codes = {record["rank"]: record["code"] for record in records(outcome, "exit")}
    for rank, code in wanted.items():
        if outcome.code is not None and codes.get(rank) != code:
            yield f"wrong exit code: {codes.get(rank)} of rank {rank}, not {code}"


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
