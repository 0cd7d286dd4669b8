"""Time the local kernels beside NumPy and PyTorch, in turns, and measure their overheads."""

import math
import platform
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from statistics import geometric_mean
from timeit import Timer

import numpy as np

from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels import costs, libraries
from benchmarks.kernels.cases import CASES, DTYPES, ELEMENTS, Problem, random_values
from benchmarks.kernels.race import race
from benchmarks.kernels.table import print_row
from distops import _core
from distops.bench import hardware
from distops.bench.options import at_least

PARTS = ("speed", "small", "scratch")


def time_problem(problem: Problem, pytorch: libraries.PyTorch, label: str) -> dict[str, float]:
    """Check every library's result, then return its seconds and those of a bare read."""
    calls = {
        "distops": libraries.distops_calls(problem),
        "NumPy": libraries.numpy_calls(problem),
        "PyTorch": pytorch.calls(problem),
    }
    for name, ways in calls.items():
        for call in ways:
            problem.spoil_out()
            result = call()
            if not problem.is_solved_by(result if isinstance(result, np.ndarray) else problem.out):
                raise BenchmarkError(f"{name} got a wrong result for {label}.")
    calls["read"] = [libraries.bare_read(problem)]
    return race({name: [Timer(call) for call in ways] for name, ways in calls.items()})


def compare_speed(args: Namespace) -> None:
    pytorch = libraries.PyTorch()
    print(f"\n{ELEMENTS:,} elements, in microseconds; PyTorch {pytorch.version}")
    print_row("", "threads", "read once", "distops", "NumPy", "PyTorch", "speed-up")
    speedups: dict[int, dict[str, float]] = {threads: {} for threads in sorted(args.threads)}
    for dtype in args.dtypes:
        values = random_values(DTYPES[dtype])
        for case in args.cases:
            problem, label = Problem(CASES[case], values), f"{dtype} {case}"
            pytorch_best = math.inf
            for threads, ratios in speedups.items():
                libraries.set_threads(pytorch, threads)
                seconds = time_problem(problem, pytorch, label)
                # Where more threads slow PyTorch down, it keeps its time with fewer.
                seconds["PyTorch"] = pytorch_best = min(seconds["PyTorch"], pytorch_best)
                ratios[label] = min(seconds["NumPy"], seconds["PyTorch"]) / seconds["distops"]
                times = (seconds[name] * 1e6 for name in ("read", "distops", "NumPy", "PyTorch"))
                print_row(label, threads, *map(round, times), f"{ratios[label]:.2f}")

    print("\nSpeed-up over the faster peer in each case. All results were right.")
    print_row("", "geo. mean", "lowest")
    for threads, ratios in speedups.items():
        print_summary(f"{threads} thread{'s' * (threads > 1)}", list(ratios.items()))
    print_summary("overall", [item for ratios in speedups.values() for item in ratios.items()])


def print_summary(title: str, speedups: list[tuple[str, float]]) -> None:
    case, lowest = min(speedups, key=lambda item: item[1])
    mean = geometric_mean(ratio for _, ratio in speedups)
    print_row(title, f"{mean:.2f}", f"{lowest:.2f}", f"  ({case})")


def compare_small_calls() -> None:
    print("\n16 float32 elements, in nanoseconds")
    print_row("", "distops", "NumPy", "cost ratio")
    for call, ours, theirs in costs.small_calls():
        print_row(call, round(ours * 1e9), round(theirs * 1e9), f"{ours / theirs:.2f}")


def measure_scratch() -> None:
    print("\nScratch memory on large operands, beyond the result, in MiB")
    for call, nbytes in costs.scratch():
        print_row(call, f"{nbytes / 2**20:.2f}")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    for flag, choices in {"--parts": PARTS, "--dtypes": DTYPES, "--cases": CASES}.items():
        parser.add_argument(
            flag,
            nargs="+",
            choices=choices,
            default=list(choices),
            metavar="NAME",
            help=f"default: {' '.join(choices)}",
        )
    parser.add_argument(
        "--threads",
        nargs="+",
        type=at_least(1),
        default=[1, _core.threads()],
        metavar="N",
        help="default: 1 and all",
    )
    args = parser.parse_args()

    print(hardware.describe(1, len(hardware.usable_cores())))
    print(f"Python {platform.python_version()}, NumPy {np.__version__}")
    try:
        if "speed" in args.parts:
            compare_speed(args)
        if "small" in args.parts:
            compare_small_calls()
        if "scratch" in args.parts:
            measure_scratch()
    except (BenchmarkError, subprocess.SubprocessError) as error:
        sys.exit(f"benchmark failed: {error}")


if __name__ == "__main__":
    main()
