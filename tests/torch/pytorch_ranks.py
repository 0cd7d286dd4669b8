"""Running one of PyTorch's own distributed tests, on ranks forked from this process.

The tests ask for Gloo. To run them on distops, each rank calls `replace_gloo()` first.
"""

import gc
import multiprocessing
import os
import time
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE="3",
    INIT_METHOD="file://",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
)

import torch._dynamo  # noqa: F401  (or each rank that makes an optimizer would import it)
from torch.distributed import distributed_c10d
from torch.testing._internal.common_distributed import TEST_SKIPS
from torch.testing._internal.distributed import distributed_test

import distops.torch

RANKS, RANKS_FOR_SUBGROUPS = 3, 8
SECONDS = 60
PASSED, FAILED = "passed", "failed"
SKIPS = {skip.exit_code: f"skipped: {skip.message}" for skip in TEST_SKIPS.values()}
WRONG_SIZE = {SKIPS[TEST_SKIPS[why].exit_code] for why in ("small_worldsize", "odd_worldsize")}
FORK = multiprocessing.get_context("fork")


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


class NoGloo:
    def __init__(self, *args, **kwargs):
        raise RuntimeError("the test made a Gloo group, so it would not have tested distops")


def names():
    """Return the tests that PyTorch does not rule out for Gloo before they start."""
    tests = (name for name in dir(Suite) if name.startswith("test_"))
    return [name for name in tests if not hasattr(getattr(Suite, name), "__unittest_skip__")]


def run(backend, logs, name):
    """Return PASSED, or why not. The ranks' output goes to a file in the folder `logs`."""
    gc.freeze()  # a collection in a rank would copy every page that it shares with this process
    log = logs / f"{name}.log"
    outcome = run_on(RANKS, backend, log, name)
    return run_on(RANKS_FOR_SUBGROUPS, backend, log, name) if outcome in WRONG_SIZE else outcome


def run_on(size, backend, log, name):
    log.write_text("")
    with TemporaryDirectory() as folder:
        for part in "barrier", "test_dir":
            Path(folder, part).mkdir()
        ranks = [
            FORK.Process(target=be_rank, args=(rank, size, backend, log, name, folder))
            for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            return watch(ranks, log)
        finally:
            for rank in filter(FORK.Process.is_alive, ranks):
                rank.kill()
                rank.join()


def watch(ranks, log):
    deadline = time.monotonic() + SECONDS
    running = {rank.sentinel: rank for rank in ranks}
    while running:
        if not (ended := wait(running, deadline - time.monotonic())):
            return f"{FAILED} to end in {SECONDS} s: see {log}"
        for rank in map(running.pop, ended):
            rank.join()
            if rank.exitcode:
                return SKIPS.get(rank.exitcode, f"{FAILED} with status {rank.exitcode}: see {log}")
    return PASSED


def be_rank(rank, size, backend, log, name, folder):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(WORLD_SIZE=str(size), TEMP_DIR=folder)
    distributed_test.INIT_METHOD = f"file://{folder}/second_store"
    if backend != "gloo":
        distops.torch.replace_gloo()
        distributed_c10d.ProcessGroupGloo = NoGloo
    _unread, errors = FORK.Pipe()  # the log has them too
    Suite._run(rank, name, f"{folder}/store", errors)
