"""Run on distops those of PyTorch's own distributed tests that Gloo passes.

Start it with: make test-torch
"""

import json
import sys
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytorch_ranks
import torch
from pytorch_ranks import FAILED, PASSED
from pytorch_verdict import complaints, listed_failures

ROOT = Path(__file__).resolve().parents[2]
MANUAL = ROOT / "docs" / "torch.md"
RESULTS = ROOT / "build" / "pytorch-tests" / torch.__version__
AT_ONCE = 3  # the tests spend much of their time asleep


def run(backend, names):
    """Return each test's outcome, and print those that do not pass."""
    print(f"Running {len(names)} tests on {backend}", flush=True)
    logs = RESULTS / backend
    logs.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    with ProcessPoolExecutor(AT_ONCE, pytorch_ranks.FORK) as pool:
        results = pool.map(partial(pytorch_ranks.run, backend, logs), names)
        for name, outcome in zip(names, results, strict=True):
            outcomes[name] = outcome
            if outcome != PASSED and (backend != "gloo" or outcome.startswith(FAILED)):
                print(f"  {name} {outcome}", flush=True)
    return outcomes


def passed_by_gloo(names):
    cache = RESULTS / "gloo.json"
    outcomes = json.loads(cache.read_text()) if cache.exists() else {}
    # A failure is tried again, since it may have come from a busy machine.
    if unknown := [name for name in names if outcomes.get(name, FAILED).startswith(FAILED)]:
        outcomes |= run("gloo", unknown)
        cache.write_text(json.dumps(outcomes, indent=1))
    return [name for name in names if outcomes[name] == PASSED]


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the tests with one of these in the name")
    words = parser.parse_args().words or [""]
    names = passed_by_gloo([n for n in pytorch_ranks.names() if any(w in n for w in words)])
    if not names:
        parser.error(f"Gloo passes no test with any of {words} in its name. See {RESULTS}.")
    passed = {name for name, outcome in run("distops", names).items() if outcome == PASSED}
    print(
        f"Of the {len(names)} tests of PyTorch {torch.__version__} that Gloo passes, "
        f"distops passes {len(passed)} ({len(passed) / len(names):.1%})."
    )
    found = complaints(passed, set(names) - passed, listed_failures(MANUAL.read_text()))
    return "\n".join(found) or 0


if __name__ == "__main__":
    sys.exit(main())
