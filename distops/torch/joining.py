"""Bringing a group's ranks together, through the launcher or through PyTorch's store."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from distops import job
from distops.comm import world
from distops.comm.communicator import Communicator
from distops.comm.timeouts import as_timeout
from distops.errors import BackendUnavailable, in_call, name_ranks
from distops.system.host import identity
from distops.torch import launchers
from distops.transport import failures
from distops.transport.shm.bootstrap import Bootstrap
from distops.transport.shm.transport import SharedMemory

_PAUSE_SECONDS = 0.002  # between looks at the store, whose own waits ignore Ctrl-C


def join(store: Any, rank: int, world_ranks: Sequence[int], timeout: float) -> Communicator:
    """Return a new communicator of the ranks that share `store`."""
    try:
        if launchers.is_the_jobs(store) and not dist.is_initialized():
            return _from_launcher(rank, timeout)
        return _from_store(store, rank, world_ranks, as_timeout(timeout))
    except Exception as error:
        in_call(error, "new_group" if dist.is_initialized() else "init_process_group", rank)
        raise


def _from_store(store: Any, rank: int, world_ranks: Sequence[int], timeout: float) -> Communicator:
    size, place = len(world_ranks), job.current()
    nonce = place.nonce if place.size > 1 else job.UNNAMED
    world.answer_for(job.Job(nonce, world_ranks[rank], max(world_ranks) + 1))
    membership = _Membership(store, rank, size, timeout)
    key, elsewhere = membership.lead() if rank == 0 else membership.answer()
    if not elsewhere:
        if size > job.MAX_RANKS:
            membership.dismiss(key)
        job.check_ranks_on_host(size)
        bootstrap = Bootstrap(key, rank, size, timeout, has_left=lambda rank: False)
        return Communicator(SharedMemory.join(bootstrap), world_ranks)
    if place.under_mpi and place.size == size:
        return _from_launcher(rank, timeout)
    membership.dismiss(key)
    raise BackendUnavailable(
        f"rank 0 shares no host (or network namespace) with {name_ranks(elsewhere)}, and distops "
        "joins hosts through MPI. Start one process for each rank with mpirun, or with "
        "`distops run --hosts a:4,b:4`, or keep the job on one host."
    )


def _from_launcher(rank: int, timeout: float) -> Communicator:
    with world.join_apart(timeout) as launched:
        # The program may have told PyTorch other ranks than the launcher's.
        comm = launched.split(0, key=rank)
    assert comm is not None
    return comm


class _Membership:
    """Gives a fresh bootstrap's key, and the ranks that are not on rank 0's host.

    A store outlives a destroyed group and a restarted job, and PyTorch uses the same prefix again.
    So a rank believes only entries whose name holds a nonce of this very bootstrap.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._others = store, rank, range(1, size)
        self._timeout, self._deadline = timeout, time.monotonic() + timeout

    def lead(self) -> tuple[str, list[int]]:
        store, key = self._store, job.new_nonce()
        answered = set()

        def has_come(rank: int) -> bool:
            if store.check([f"here/{rank}"]):
                nonce = store.get(f"here/{rank}").decode()
                if nonce not in answered:
                    answered.add(nonce)
                    store.set(f"{nonce}/key", key)
            return bool(store.check([f"{key}/host/{rank}"]))

        self._await(self._others, has_come)
        own = identity().encode()
        elsewhere = [rank for rank in self._others if store.get(f"{key}/host/{rank}") != own]
        store.set(f"{key}/elsewhere", json.dumps(elsewhere))
        return key, elsewhere

    def answer(self) -> tuple[str, list[int]]:
        nonce = job.new_nonce()
        self._store.set(f"here/{self._rank}", nonce)
        key = self._read(f"{nonce}/key", [0])
        self._store.set(f"{key}/host/{self._rank}", identity())
        return key, json.loads(self._read(f"{key}/elsewhere", []))

    def dismiss(self, key: str) -> None:
        """Keep rank 0, which may serve the store, until the others have read the outcome."""
        if self._rank:
            self._store.set(f"{key}/told/{self._rank}", "")
        else:
            self._await(self._others, lambda rank: self._store.check([f"{key}/told/{rank}"]))

    def _read(self, name: str, blamed: list[int]) -> str:
        while not self._store.check([name]):
            self._pause(blamed)
        return str(self._store.get(name).decode())

    def _await(self, ranks: Sequence[int], has_come: Callable[[int], bool]) -> None:
        while ranks := [rank for rank in ranks if not has_come(rank)]:
            self._pause(ranks)

    def _pause(self, blamed: Sequence[int]) -> None:
        if time.monotonic() > self._deadline:
            raise failures.timed_out(blamed, self._timeout)
        time.sleep(_PAUSE_SECONDS)
