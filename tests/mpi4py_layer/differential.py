"""Run random valid MPI programs on distops and on a real MPI, and compare what the ranks log.

Start it with: make test-mpi4py
"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness.peers import peer_at_hand

TESTS = Path(__file__).resolve().parents[1]
RANKS = (2, 3, 4)
SEEDS_A_JOB = 250
SECONDS = 300  # for a job
MPICH_CURES = {
    "MPIR_CVAR_ALLGATHERV_PIPELINE_MSG_SIZE": "0",  # or all ranks' datatypes need the same size
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",  # which fails on some datatypes of many pieces
}


def run(ranks, seeds, options=()):
    """Return the library's name, and the lines that each rank logged in each step."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), *options]
        command += ["--timeout", str(SECONDS), "-m", "mpi4py_layer.programs"]
        command += [folder, str(seeds.start), str(seeds.stop)]
        env = os.environ | peer_at_hand().crowded | MPICH_CURES | {"PYTHONPATH": str(TESTS)}
        job = subprocess.run(command, env=env, stdin=subprocess.DEVNULL)
        assert not job.returncode, f"{seeds} failed on {'MPI' if options else 'distops'}"
        steps = defaultdict(list)
        for rank in range(ranks):
            heading, *lines = Path(folder, str(rank)).read_text().splitlines()
            vendor, size = heading.rsplit(maxsplit=1)
            assert int(size) == ranks, f"{vendor} made a job of {size} ranks, not {ranks}"
            for line in lines:
                step, _, words = line.partition(": ")
                steps[f"{step}, rank {rank} of {ranks}"].append(words)
    return vendor, steps


def differences(ours, theirs):
    """Return a report of each step that differs, up to its first line that does."""
    reports = []
    for step in ours | theirs:
        pairs = list(zip_longest(ours.get(step, []), theirs.get(step, [])))
        if (at := next((i for i, (a, b) in enumerate(pairs) if a != b), None)) is not None:
            lines = [f"  {line}" for line, _ in pairs[:at]]
            lines += [f"  distops: {pairs[at][0]}", f"  MPI:     {pairs[at][1]}"]
            reports.append("\n".join([f"In {step}:", *lines]))
    return reports


def compare(ranks, seeds):
    (us, ours), (them, theirs) = run(ranks, seeds), run(ranks, seeds, ["--mpi"])
    assert us != them, f"both jobs ran on {us}"
    assert theirs, "the programs logged nothing"
    return differences(ours, theirs)


def main():
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="that of the first program (0)")
    add("--programs", type=int, default=500, help="on each number of ranks (500)")
    add("--ranks", type=int, choices=RANKS, help="default: each")
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.programs)
    for ranks in [args.ranks] if args.ranks else RANKS:
        for first in range(0, len(seeds), SEEDS_A_JOB):
            if reports := compare(ranks, seeds[first : first + SEEDS_A_JOB]):
                print(*reports[:5], sep="\n")
                return f"{len(reports)} steps differ. Run one again with --seed N --programs 1."
        print(f"{len(seeds)} programs on {ranks} ranks gave the same results.", flush=True)
    return None


if __name__ == "__main__":
    sys.exit(main())
