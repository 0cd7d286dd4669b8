"""One rank of mpi4py's own tests, from a given test to the first that may have left a mess.

The ranks report and meet in files, since the MPI that is being tested may be what is broken.
"""

import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
import unittest
from pathlib import Path

PASSED, SKIPPED, FORGIVEN, FAILED = "passed", "skipped", "forgiven", "failed"
FILES = """
    p2p_obj p2p_buf p2p_obj_matched p2p_buf_matched cco_obj cco_buf cco_vec cco_nb_buf cco_nb_vec
    comm comm_topo group op request status msgzero
""".split()  # noqa: SIM905


class Result(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.failfast = True  # after a failed subtest the ranks are out of step
        self.refusal = None

    def _exc_info_to_string(self, error, test):
        _, exception, stack = error
        traceback.print_exception(exception)
        frames = traceback.extract_tb(stack)
        own = [it for it in frames if Path(it.filename).name.startswith("test_")] or frames
        place = f"{Path(own[-1].filename).name}:{own[-1].lineno}"
        return f"{place}: {type(exception).__name__}: {exception}".splitlines()[0]

    def watch(self, frame, event, argument):
        """A trace function, which sees a NotImplementedError whichever way it is swallowed."""
        frame.f_trace_lines = False
        if event == "exception" and issubclass(argument[0], NotImplementedError):
            self.refusal = self.refusal or f"NotImplementedError: {argument[1]}".splitlines()[0]
        return self.watch

    def outcome(self):
        if failures := self.errors + self.failures:
            return FAILED, failures[0][1]
        if self.refusal:
            return FORGIVEN, self.refusal
        if self.skipped:
            return SKIPPED, self.skipped[0][1]
        return PASSED, ""


def run(test):
    result = Result()
    sys.settrace(result.watch)
    unittest.TestSuite([test]).run(result)  # a suite also sets the test's class up
    sys.settrace(None)
    return result.outcome()


def keep_arrays_on_the_host():
    sys.modules["cupy"] = None  # which is installed for distops' tests, but has no GPU
    backends = importlib.import_module("arrayimpl").ArrayBackends
    del sys.modules["cupy"]
    backends[:] = [it for it in backends if "FakeGPUArray" not in it.__name__]


def load(words):
    """Return the tests with one of these words in the name, by name."""
    keep_arrays_on_the_host()
    tests = {}
    for file in FILES:
        module = importlib.import_module(f"test_{file}")
        for cases in unittest.defaultTestLoader.loadTestsFromModule(module):
            tests |= {test.id(): test for test in cases}
    return {name: test for name, test in tests.items() if any(word in name for word in words)}


def record(folder, number, rank, outcome):
    draft = folder / f"draft.{rank}"
    draft.write_text(json.dumps([time.monotonic(), *outcome]))
    draft.rename(folder / f"{number}.{rank}")


def records(folder, number, ranks):
    """Return the time, outcome and reason of each rank that has finished this test."""
    paths = (folder / f"{number}.{rank}" for rank in range(ranks))
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def main(tests, folder, ranks, first, seconds, words):
    from mpi4py import MPI

    folder, rank = Path(folder), MPI.COMM_WORLD.rank
    if MPI.COMM_WORLD.size != ranks:
        sys.exit(f"COMM_WORLD has {MPI.COMM_WORLD.size} ranks in a job of {ranks}.")
    sys.path.insert(0, tests)
    chosen = load(words)
    if rank == 0:
        (folder / "names").write_text("\n".join(chosen))
    for number, (name, test) in list(enumerate(chosen.items()))[first:]:
        faulthandler.dump_traceback_later(seconds, exit=True)
        if rank == 0:
            print(name, file=sys.stderr, flush=True)
        outcome = run(test)
        record(folder, number, rank, outcome)
        if outcome[0] == FAILED:
            os._exit(1)  # the others may be waiting for this rank, and so would Finalize
        while len(all_ranks := records(folder, number, ranks)) < ranks:
            time.sleep(0.001)
        if any(kind in (FAILED, FORGIVEN) for _, kind, _ in all_ranks):
            os._exit(1)  # it was cut short, perhaps with messages on their way


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
