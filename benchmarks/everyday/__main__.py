"""Time everyday calls on 2 ranks in distops and in MPICH, Open MPI and Intel MPI, in turns."""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from benchmarks.everyday import report
from benchmarks.everyday.cases import GROUPS, GROUPS_AS_MPI4PY, RANKS, Case
from benchmarks.harness.contestant import BenchmarkError, Entry, start
from benchmarks.harness.entries import add_peers, describe, enter, is_crowded, under_distops_run
from benchmarks.harness.libraries import AS_MPI4PY, WITHOUT_PAIR_ALGORITHMS
from benchmarks.harness.race import race
from distops.bench.options import at_least
from distops.bench.sizes import parse_size

# Fewer and shorter than in a single run, since the runs' median steadies the figure too.
BATCHES = 5
BATCH_SECONDS = 0.004


def torch_folder() -> str | None:
    """Return where our PyTorch is installed. The peers borrow it, so that all use one build."""
    spec = find_spec("torch")
    return str(Path(spec.origin).parents[1]) if spec and spec.origin else None


def run(entries: list[Entry], results: dict[Case, report.Runs], batches: int) -> str:
    """Time each case in new processes, and return a description of those."""
    with ExitStack() as stack:
        contestants = [stack.enter_context(start(e, RANKS, is_crowded(RANKS))) for e in entries]
        if any(case.needs_torch for case in results):
            for contestant in contestants:
                contestant.tell("borrow", torch_folder())
        for case, runs in results.items():
            runs.append(race(contestants, case.task(), batches, BATCH_SECONDS))
        return describe(contestants, RANKS)


def compare(cases: list[Case], args: Namespace) -> None:
    distops, *mpis = enter(args.peers, RANKS, is_crowded(RANKS))
    variants = [distops, under_distops_run(AS_MPI4PY, AS_MPI4PY, RANKS)]
    if args.without_pair_algorithms:
        variants.append(under_distops_run(WITHOUT_PAIR_ALGORITHMS, WITHOUT_PAIR_ALGORITHMS, RANKS))
    results: dict[Case, report.Runs] = {case: [] for case in cases}
    for number in range(1, args.runs + 1):
        print(f"Run {number} of {args.runs}", file=sys.stderr)
        description = run(variants + mpis, results, args.batches)

    ours, peers = [entry.name for entry in variants], list(dict.fromkeys(e.name for e in mpis))
    print(f"Everyday calls from Python; runs: {args.runs}\n{description}\n")
    report.print_cases(results, ours, peers)
    for name in ours:
        groups = GROUPS_AS_MPI4PY if name == AS_MPI4PY else GROUPS
        report.print_groups(results, groups, name, peers)
    print("\nAll results were right.")


def chosen_cases(parser: ArgumentParser, args: Namespace) -> list[Case]:
    offered = [case for name in args.groups for case in GROUPS[name].cases]
    for pattern in args.cases:
        if not any(fnmatch(case.name, pattern) for case in offered):
            names = ", ".join(dict.fromkeys(case.name for case in offered))
            parser.error(f"no case is named {pattern}. These groups have {names}.")
    cases = [
        case
        for case in offered
        if any(fnmatch(case.name, pattern) for pattern in args.cases)
        and (not args.sizes or case.nbytes in args.sizes)
    ]
    if not torch_folder() and any(case.needs_torch for case in cases):
        print("PyTorch is not installed, so the cases with tensors are left out.")
        cases = [case for case in cases if not case.needs_torch]
    if not cases:
        parser.error("these options leave no case.")
    return cases


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="default: all")
    add("--cases", nargs="+", default=["*"], metavar="NAME", help="or patterns, as 'nested-*'")
    add("--sizes", nargs="+", type=parse_size, metavar="SIZE", help="only cases of these sizes")
    add_peers(parser)
    add("--runs", type=at_least(1), default=3, metavar="N", help="default: 3")
    add("--batches", type=at_least(1), default=BATCHES, metavar="N", help=f"default: {BATCHES}")
    add(
        "--without-pair-algorithms",
        action="store_true",
        help="also time distops with its algorithms for three or more ranks",
    )
    args = parser.parse_args()
    try:
        compare(chosen_cases(parser, args), args)
    except (BenchmarkError, subprocess.SubprocessError) as error:
        sys.exit(f"benchmark failed: {error}")


if __name__ == "__main__":
    main()
