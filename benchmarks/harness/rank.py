"""One rank of a contestant, be it distops or an MPI. It sleeps until it is told to time a batch.

The peers' environments import the timing loop and the oracle from the checkout. Those are plain
NumPy, and load none of distops' native code.
"""

import os
import sys
from collections.abc import Sequence
from multiprocessing.connection import Client
from pathlib import Path

from benchmarks.harness.libraries import load
from benchmarks.harness.starting_line import StartingLine
from benchmarks.harness.task import Trial


def serve(wheel: str, folder: Path, crowded: bool) -> None:
    library = load(wheel)
    line = StartingLine(folder / "line", library.rank, library.size, crowded)
    with Client(str(folder / "socket")) as referee:
        referee.send((library.size, library.version, os.sched_getaffinity(0)))
        trials: Sequence[Trial] = []
        while True:
            match referee.recv():
                case ("borrow", packages):
                    sys.path.append(packages)  # last, so that the peer's own packages win
                case ("prepare", task):
                    trials = task.trials(library)
                    referee.send(len(trials))
                case ("time", way, warmups, calls):
                    trials[way].time(line, warmups)
                    referee.send(trials[way].time(line, calls))
                case ("check", way):
                    referee.send(trials[way].count_wrong())
                case ("stop",):
                    return


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), crowded=sys.argv[3] == "crowded")
