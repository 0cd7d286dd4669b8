"""Run the 16 core files of mpi4py's own tests on distops, and list what does not pass.

Start it with: make test-mpi4py
"""

import json
import shutil
import subprocess
import sys
from argparse import ArgumentParser
from collections import Counter
from pathlib import Path

import suite_rank
from suite_rank import FAILED, FORGIVEN, PASSED, SKIPPED

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / "build" / "mpi4py"
LEAST_PASSES, ON_RANKS = 600, 2
MOST_SECONDS = 3600  # of a job, in case it hangs outside a test
WORST_FIRST = [FAILED, FORGIVEN, SKIPPED, PASSED]


def launch(args, ranks, folder, first):
    """Run a job from this test on, and return its exit code and its log."""
    settings = {"tests": str(args.tests), "folder": str(folder), "ranks": ranks, "first": first}
    settings |= {"seconds": args.seconds, "words": args.words or [""]}
    command = [sys.executable, "-m", "distops", "run", "-n", str(ranks), *["--mpi"] * args.mpi]
    command += ["--timeout", str(MOST_SECONDS), suite_rank.__file__, json.dumps(settings)]
    log = folder / f"from-{first}.log"
    with log.open("w") as file:
        job = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    return job.returncode, log


def judge(records, ranks, log):
    """Return the worst of the ranks' outcomes. Of equal ones, the first is the cause."""
    if len(records) < ranks and all(kind != FAILED for _, kind, _ in records):
        return FAILED, f"a rank hung or crashed: see {log}"
    _, kind, reason = min(records, key=lambda it: (WORST_FIRST.index(it[1]), it[0]))
    return kind, reason


def outcomes(args, ranks):
    """Yield each test's name, outcome and reason. After a failure a new job takes over."""
    folder = args.logs / f"{'mpi' if args.mpi else 'distops'}-{ranks}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    number = 0
    while True:
        (folder / "names").unlink(missing_ok=True)
        status, log = launch(args, ranks, folder, number)
        if not (folder / "names").exists():
            sys.exit(f"{log.read_text()}\nThe tests could not be loaded.")
        names = (folder / "names").read_text().split()
        kind = PASSED
        while number < len(names) and kind in (PASSED, SKIPPED):
            kind, reason = judge(suite_rank.records(folder, number, ranks), ranks, log)
            yield names[number], kind, reason
            number += 1
        if number == len(names):
            if status and kind in (PASSED, SKIPPED):
                sys.exit(f"After the last test, the job ended with status {status}: see {log}")
            return


def main():
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="run only the tests with one of these in file.Class.testName")
    add("--ranks", type=int, help="default: 2, and then 3")
    add("--mpi", action="store_true", help="run the real mpi4py on a real MPI, as a control")
    add("--seconds", type=float, default=120, help="after which a test has hung (120)")
    add("--tests", type=Path, default=HOME / "sdist" / "test", help="mpi4py's folder of tests")
    add("--logs", type=Path, default=HOME, help="where the jobs' output goes (build/mpi4py)")
    args = parser.parse_args()
    complaint = None
    for ranks in [args.ranks] if args.ranks else [2, 3]:
        print(f"Running on {ranks} ranks", flush=True)
        counts = Counter()
        for name, kind, reason in outcomes(args, ranks):
            counts[kind] += 1
            if kind != PASSED:
                print(f"  {kind} {name}: {reason}", flush=True)
        if not counts:
            parser.error(f"no test has any of {args.words} in its name.")
        shares = ", ".join(f"{counts[kind]} {kind}" for kind in reversed(WORST_FIRST))
        print(f"Of {counts.total()} tests on {ranks} ranks: {shares}.", flush=True)
        if args.words and counts[FAILED]:
            complaint = "Some of the chosen tests fail."
        elif not args.words and ranks == ON_RANKS and counts[PASSED] < LEAST_PASSES:
            complaint = f"Fewer than {LEAST_PASSES} pass on {ON_RANKS} ranks."
    return complaint


if __name__ == "__main__":
    sys.exit(main())
