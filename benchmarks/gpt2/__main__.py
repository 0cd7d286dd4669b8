"""Measure launch/gpt2.py at one core a rank, against transformers on two threads.

Start it with: make bench-gpt2
"""

import os
import statistics
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gpt2_checkpoint import DEFAULT_MODEL, Checkpoint, locate
from gpt2_decoder import Decoder
from gpt2_network import Shard

import distops
from benchmarks.footprint.memory import memory_status
from benchmarks.gpt2 import with_transformers
from distops.bench import hardware
from distops.bench.options import at_least
from distops.launcher.resources import usable_cores

PROMPT = "The history of parallel computing begins with"
WARM_UP_TOKENS = 4
ONE_RANK, TWO_RANKS = "distops, 1 rank", "distops, 2 ranks"
READS = "only reading as many bytes, 1 rank", "only reading as many bytes, 2 ranks"
WEIGHTS = 124_000_000


class Result(NamedTuple):
    tokens: list[int]
    rate: float  # tokens a second, with the time that the prompt takes
    peak_bytes: int  # resident, since the process began


def measure(generate: Callable[[int], list[int]], count: int) -> Result:
    generate(WARM_UP_TOKENS)
    start = perf_counter()
    tokens = generate(count)
    return Result(tokens, len(tokens) / (perf_counter() - start), memory_status("VmHWM"))


def run_distops(comm: distops.Communicator, folder: Path, count: int) -> dict[str, Result]:
    model = Checkpoint(folder)
    prompt = model.tokenizer.encode(PROMPT).ids
    decoder = Decoder(comm, Shard(model, comm.rank, comm.size))
    name = ONE_RANK if comm.size == 1 else TWO_RANKS
    return {name: measure(lambda n: list(decoder.generate(prompt, n)), count)}


def run_transformers(comm: distops.Communicator, folder: Path, count: int) -> dict[str, Result]:
    prompt = Checkpoint(folder).tokenizer.encode(PROMPT).ids
    results = {}
    for attention in "sdpa", "eager":
        model = with_transformers.load(folder, attention)
        for way in with_transformers.generate, with_transformers.plain_loop:
            name = f"transformers, 2 threads, {attention}, {way.__name__}"
            results[name] = measure(partial(way, model, prompt), count)
        del model
    return results


def run_reads(comm: distops.Communicator, folder: Path, count: int) -> dict[str, Result]:
    """A token reads every weight once, so the memory allows no more than this."""
    weights = np.ones(WEIGHTS // comm.size, np.float32)
    comm.barrier()
    start = perf_counter()
    for _ in range(count):
        distops.reduce(weights)
        comm.barrier()
    return {READS[comm.size - 1]: Result([], count / (perf_counter() - start), 0)}


def take_turns(folder: Path, count: int, rounds: int, cores: list[int]) -> dict[str, list[Result]]:
    """Return each contestant's results: of its ranks, the slowest rate and the highest peak."""
    turns: list[tuple[Any, int, int]] = [
        (run_distops, 1, 1),
        (run_distops, 2, 2),
        (run_reads, 1, 1),
        (run_reads, 2, 2),
        (run_transformers, 1, 2),
    ]
    results: dict[str, list[Result]] = {}
    for run, ranks, core_count in turns * rounds:
        # spawn divides these cores among the ranks, pins them, and gives each core a thread.
        os.sched_setaffinity(0, cores[:core_count])
        by_rank = distops.spawn(run, ranks, args=(folder, count))
        for name in by_rank[0]:
            tokens, rates, peaks = zip(*(each[name] for each in by_rank), strict=True)
            results.setdefault(name, []).append(Result(tokens[0], min(rates), max(peaks)))
    return results


def report(results: dict[str, list[Result]]) -> None:
    rates = {name: statistics.median(r.rate for r in runs) for name, runs in results.items()}
    peaks = {name: max(r.peak_bytes for r in results[name]) for name in (ONE_RANK, TWO_RANKS)}
    print(f"{'':44}{'tokens/s':>9}{'lowest':>8}{'highest':>8}{'peak MiB a rank':>17}")
    for name, runs in results.items():
        lowest, highest = min(r.rate for r in runs), max(r.rate for r in runs)
        peak = f"{peaks[name] / 2**20:17.0f}" if name in peaks else ""
        print(f"{name:44}{rates[name]:9.1f}{lowest:8.1f}{highest:8.1f}{peak}")
    rival = max(rate for name, rate in rates.items() if name.startswith("transformers"))
    print(
        f"2 ranks give {rates[TWO_RANKS] / rates[ONE_RANK]:.2f} times the tokens a second of 1 "
        f"rank, and {rates[TWO_RANKS] / rival:.2f} times those of transformers at its best.\n"
        f"Reading alone is {rates[READS[1]] / rates[READS[0]]:.2f} times as fast on 2 ranks.\n"
        f"A rank's peak memory on 2 ranks is {peaks[TWO_RANKS] / peaks[ONE_RANK]:.0%} of that on 1."
    )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.gpt2", description=__doc__)
    parser.add_argument("--tokens", type=at_least(1), default=64, metavar="N", help="default: 64")
    parser.add_argument("--rounds", type=at_least(1), default=5, metavar="N", help="default: 5")
    args = parser.parse_args()
    if len(cores := usable_cores()) < 2:
        parser.error("this process may use 1 core, but 2 ranks need one each.")
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        del os.environ[name]  # they would override spawn's choice

    print(hardware.describe(2, len(cores)))
    print(f"{DEFAULT_MODEL}, float32, {args.tokens} greedy tokens; medians of {args.rounds} rounds")
    results = take_turns(locate(DEFAULT_MODEL, download=True), args.tokens, args.rounds, cores)
    if len({tuple(each.tokens) for runs in results.values() for each in runs if each.tokens}) > 1:
        raise RuntimeError("the contestants gave different tokens")
    report(results)


if __name__ == "__main__":
    main()
