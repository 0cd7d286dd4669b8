"""Bringing a group's ranks together, through the launcher or through PyTorch's store."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from distops import job
from distops.comm import meetings, world
from distops.comm.communicator import Communicator
from distops.comm.meetings import Settings
from distops.comm.timeouts import as_timeout
from distops.errors import in_call
from distops.torch import launchers
from distops.transport.fabric.store import StoreMeeting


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
    meeting = StoreMeeting(store, rank, size, timeout)
    if meeting.elsewhere and place.under_mpi and place.size == size:
        return _from_launcher(rank, timeout)
    transport = meetings.join_in_store(meeting, rank, size, Settings("auto", timeout, False))
    return Communicator(transport, world_ranks)


def _from_launcher(rank: int, timeout: float) -> Communicator:
    with world.join_apart(timeout) as launched:
        # The program may have told PyTorch other ranks than the launcher's.
        comm = launched.split(0, key=rank)
    assert comm is not None
    return comm
