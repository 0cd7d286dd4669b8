"""The start of every script that the `job` fixture runs."""

import json
import os
import signal
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np

import distops
from benchmarks.faults import tripwire

RANK, SIZE = int(os.environ["DISTOPS_RANK"]), int(os.environ["DISTOPS_SIZE"])
FOLDER = Path(__file__).parent


def say(value):
    print(json.dumps([RANK, value]), flush=True)


@contextmanager
def telling():
    """Say which error ended the block, and when."""
    try:
        yield
    except (distops.DistopsError, KeyboardInterrupt) as error:
        facts = {"ranks": getattr(error, "ranks", None), "time": time.monotonic()}
        say({"type": type(error).__name__, "message": str(error), **facts})


def mark(name):
    (FOLDER / f"{name}-{RANK}").symlink_to(str(os.getpid()))


def wait_for(name, ranks):
    """Wait, without distops, until `ranks` have called `mark(name)`. Return their process ids."""
    marks = [FOLDER / f"{name}-{rank}" for rank in ranks]
    while not all(map(Path.is_symlink, marks)):
        time.sleep(0.005)
    return [int(os.readlink(each)) for each in marks]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def values(rank, length=1 << 18):
    return np.arange(length) * (rank + 2) + rank


def sums_rightly(comm):
    return np.array_equal(comm.allreduce(values(RANK)), sum(map(values, comm.world_ranks)))


def fail_at(moment, victim, fault, **options):
    """Join and make an allreduce, with `fault()` called in `victim` at that moment."""
    if victim == RANK and moment == "start-up":
        fault()
    comm = distops.init(**options)
    x = values(RANK)
    comm.barrier()
    if victim == RANK and moment == "between calls":
        fault()
    if victim == RANK and moment == "mid-transfer":
        x = tripwire.wired(x, 0.5, fault)
    comm.allreduce(x)
    say("returned")


# Slow imports must not count against the timeouts of the tests.
import_module("distops.comm.world")
mark("started")
PIDS = wait_for("started", range(SIZE))
