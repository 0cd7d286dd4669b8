"""Run random programs of collectives, groups and transfers, and check each against a model.

A program that deadlocks must raise DeadlockError on every rank within 3 s, in the call and with the
ranks that the model gives. Any other must finish, however slow a rank is.
"""

import json
import sys
import time
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from benchmarks.deadlocks.model import Ending, endings
from benchmarks.deadlocks.program import Program, draw
from benchmarks.deadlocks.rank import TIMEOUT
from benchmarks.faults.job import DISTOPS_RUN, execute
from distops.bench.options import at_least

Seen = Mapping[int, Mapping[str, Any]]  # what each rank printed of a program

_NAME_SECONDS = 3.0
_MOST_IN_A_JOB = 25


def seconds_to_name(seen: Seen) -> float:
    return float(
        max(each["ended"] for each in seen.values()) - max(each["began"] for each in seen.values())
    )


def problem(program: Program, possible: set[Ending], seen: Seen) -> str | None:
    if len(seen) < program.size:
        return "hang: not every rank told how it ended"
    errors = {each["error"] for each in seen.values()}
    if errors == {None}:
        return None if () in possible else "missed: it finished, though it must deadlock"
    if possible == {()}:
        return "false alarm: it was stopped, though it cannot deadlock"
    if errors != {"DeadlockError"}:
        return "missed: not every rank raised DeadlockError"
    ending = tuple((seen[rank]["step"], tuple(seen[rank]["ranks"])) for rank in range(program.size))
    if ending not in possible:
        return f"wrong place: the steps and ranks are {ending}, and not among {sorted(possible)}"
    if (seconds := seconds_to_name(seen)) > _NAME_SECONDS:
        return f"slow: it was named after {seconds:.1f} s"
    return None


def run(
    programs: list[Program], possible: Mapping[int, set[Ending]], hosts: int
) -> dict[int, Seen]:
    # A verdict would not wait for a slow rank, so only programs that must finish get one.
    runs = [(each.seed, possible[each.seed] == {()} and each.seed % 3 == 0) for each in programs]
    flags = ["-n", str(programs[0].size), *["--mpi"] * (hosts > 1)]
    command = [
        *DISTOPS_RUN,
        *flags,
        "-m",
        "benchmarks.deadlocks.rank",
        json.dumps(runs),
        str(hosts),
    ]
    seen: dict[int, dict[int, Any]] = {each.seed: {} for each in programs}
    outcome = execute(command, 2 * TIMEOUT + 5 * len(programs))
    for seed, rank, facts in map(json.loads, outcome.stdout.splitlines()):
        seen[seed][rank] = facts
    if "Traceback" in outcome.stderr:
        print(outcome.stderr)
    return dict(seen)


def campaign(seeds: Iterable[int], jobs: int, hosts: int = 1) -> int:
    """Print each failed program and a summary, and return how many failed."""
    start, programs = time.monotonic(), [draw(seed) for seed in seeds]
    possible = {program.seed: endings(program) for program in programs}
    by_size = defaultdict(list)
    for program in programs:
        by_size[program.size].append(program)
    length = min(_MOST_IN_A_JOB, -(-len(programs) // jobs))
    batches = [
        all_[at : at + length] for all_ in by_size.values() for at in range(0, len(all_), length)
    ]
    failed, times = 0, []
    with ThreadPoolExecutor(jobs) as pool:
        for batch, seen in zip(
            batches, pool.map(lambda it: run(it, possible, hosts), batches), strict=True
        ):
            for program in batch:
                own = seen[program.seed]
                if found := problem(program, possible[program.seed], own):
                    failed += 1
                    options = f"--runs 1 --seed {program.seed} --hosts {hosts}"
                    replay = f"python -m benchmarks.deadlocks {options}"
                    print(
                        f"FAILED {found}",
                        program,
                        *sorted(own.items()),
                        f"replay: {replay}",
                        sep="\n",
                        flush=True,
                    )
                elif own[0]["error"]:
                    times.append(seconds_to_name(own))
    if times:
        named = f"named in {median(times):.1f} s, at worst {max(times):.1f} s"
        print(f"{len(times)} deadlocks were {named}.")
    either = sum(() in each and len(each) > 1 for each in possible.values())
    seconds = time.monotonic() - start
    print(f"{len(programs)} programs, {failed} failed; {either} may end both ways; {seconds:.0f} s")
    return failed


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.deadlocks", description=__doc__)
    parser.add_argument("--runs", type=at_least(1), default=2000, help="default: 2000")
    parser.add_argument("--seed", type=at_least(0), default=0, help="the first run's; default: 0")
    parser.add_argument("--jobs", type=at_least(1), default=8, help="at once; default: 8")
    parser.add_argument(
        "--hosts", type=at_least(1), default=1, help="pretended ones, which MPI joins; default: 1"
    )
    options = parser.parse_args()
    return (
        1
        if campaign(range(options.seed, options.seed + options.runs), options.jobs, options.hosts)
        else 0
    )


if __name__ == "__main__":
    sys.exit(main())
