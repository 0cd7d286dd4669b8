"""Run random jobs with a kill, freeze, exception, mismatch or deadlock in each, and check the end.

A run fails if it hangs, returns a wrong result, raises the wrong error, blames the wrong rank, or
leaves a process or a file. Across hosts, links are cut and whole hosts killed too.

Run i has the seed SEED + i, which alone decides what it does.
"""

import sys
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.faults import verdict
from benchmarks.faults.hosts import run_on_hosts
from benchmarks.faults.job import DISTOPS_RUN, Outcome, execute
from benchmarks.faults.plan import CUT, Plan, draw
from benchmarks.hosts.cluster import HostsUnavailable
from distops.bench.options import at_least

HANG_SECONDS = 30  # far below the default timeout, so a run that waits for that has hung


def run(plan: Plan) -> Outcome:
    with TemporaryDirectory() as folder:
        program = ["-m", "benchmarks.faults.rank", str(plan.seed), str(bool(plan.hosts)), folder]
        if plan.hosts:
            limit = HANG_SECONDS + verdict.CUT_SECONDS * (plan.fault == CUT)
            return run_on_hosts(plan, [sys.executable, *program], Path(folder), limit)
        flags = ["-n", str(plan.size), *(["--keep-going"] if plan.shrinks else [])]
        return execute([*DISTOPS_RUN, *flags, *program], HANG_SECONDS)


def campaign(seeds: Iterable[int], jobs: int, across_hosts: bool = False) -> int:
    """Print each failed run and a summary, and return how many failed."""
    plans = [draw(seed, across_hosts) for seed in seeds]
    failed: Counter[str] = Counter()
    notices: dict[str, list[float]] = {"lost rank": [], CUT: []}
    results, start = 0, time.monotonic()
    with ThreadPoolExecutor(jobs) as pool:
        for plan, outcome in zip(plans, pool.map(run, plans), strict=True):
            notices[CUT if plan.fault == CUT else "lost rank"] += verdict.notice_seconds(
                plan, outcome
            )
            results += len(verdict.records(outcome, "result"))
            if problems := list(verdict.problems(plan, outcome)):
                failed[plan.kind] += 1
                replay = f"replay: python -m benchmarks.faults --runs 1 --seed {plan.seed}"
                replay += " --across-hosts" * across_hosts
                print(f"FAILED {plan}", *problems, replay, sep="\n  ", flush=True)
                # A replay may not meet the same race.
                lines = outcome.stdout.splitlines()
                shown = (line for line in lines if len(plans) == 1 or '"result"' not in line)
                print(*shown, outcome.stderr, sep="\n", flush=True)

    print(f"{'fault':36} runs  failed")
    for kind, runs in sorted(Counter(plan.kind for plan in plans).items()):
        print(f"{kind:36} {runs:4}  {failed[kind]:6}")
    for loss, times in notices.items():
        if times:
            print(f"A {loss} was named in {median(times):.3f} s, at worst {max(times):.3f} s.")
    seconds = time.monotonic() - start
    print(f"{len(plans)} runs, {failed.total()} failed; {results} results checked; {seconds:.0f} s")
    return failed.total()


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--runs", type=at_least(1), default=500, help="default: 500")
    parser.add_argument("--seed", type=at_least(0), default=0, help="the first run's; default: 0")
    parser.add_argument("--jobs", type=at_least(1), default=3, help="runs at once; default: 3")
    parser.add_argument(
        "--across-hosts", action="store_true", help="on network namespaces, which needs root"
    )
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    try:
        return 1 if campaign(seeds, options.jobs, options.across_hosts) else 0
    except HostsUnavailable as reason:
        sys.exit(f"campaign failed: {reason}")


if __name__ == "__main__":
    sys.exit(main())
