"""Large moves that a peer reads in their owner's memory, and the same where it may not."""

import ctypes
import errno
import os
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.collectives import assert_result, moves
from support.inputs import column, every_rank

from distops import _core

LENGTH = 3 * (2**20 + 3)  # a third of it is 4 MiB
PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}[platform.machine()]

libc = ctypes.CDLL(None, use_errno=True)


def can_read(pid, address):
    word = ctypes.c_int64()
    here, there = ((ctypes.c_size_t * 2)(at, 8) for at in (ctypes.addressof(word), address))
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return libc.process_vm_readv(pid, here, one, there, one, none) == 8


def forbid_reading():
    """Make process_vm_readv fail in this thread and its own threads, as a container may."""
    load_number, jump_if_equal, verdict, refuse, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, PROCESS_VM_READV),
        (verdict, 0, 0, refuse | errno.EPERM),
        (verdict, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, by_filter, zero = 38, 22, 2, ctypes.c_ulong(0)
    assert libc.prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert libc.prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0
    assert not can_read(os.getpid(), ctypes.addressof(code))


def count_direct(comm, name, layout=np.copy):
    (call,) = (each for each in moves(comm) if each.name == name)
    inputs, before = every_rank(comm.size, LENGTH), _core.direct_calls()
    assert_result(call(comm, layout(inputs[comm.rank])), call.expect(inputs), name)
    return _core.direct_calls() - before


def ring(comm, seed):
    inputs = every_rank(comm.size, LENGTH, seed=seed)
    sent = comm.submit(comm.send, inputs[comm.rank], (comm.rank + 1) % comm.size)
    assert_result(comm.recv((comm.rank - 1) % comm.size), inputs[comm.rank - 1], seed)
    sent.result()


@pytest.mark.ranks(2, 3)
def test_large_moves_take_one_copy_where_the_system_allows_it(comm):
    word = ctypes.c_int64()
    places = comm.allgather_object((os.getpid(), ctypes.addressof(word)))
    is_allowed = comm.allreduce(all(can_read(*place) for place in places), "min")
    assert count_direct(comm, "alltoall") == (is_allowed and comm.size > 2)
    assert count_direct(comm, "allgather") == 0
    before = _core.direct_calls()
    ring(comm, 1)
    assert _core.direct_calls() - before == is_allowed
    assert count_direct(comm, "alltoall", column if comm.rank else np.copy) == 0


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("first", ["alltoall", "send"])
def test_they_are_staged_once_one_rank_is_refused_in_mid_job(comm, first):
    def job():
        count_direct(comm, "alltoall")
        ring(comm, 1)
        if comm.rank == 1:
            forbid_reading()
        if first == "send":
            ring(comm, 2)
        assert [count_direct(comm, call.name) for call in moves(comm)[::-1]] == [0] * 5
        ring(comm, 3)

    with ThreadPoolExecutor(1) as pool:  # the filter ends with the thread
        pool.submit(job).result()


@pytest.mark.ranks(3)
def test_a_rank_may_overwrite_its_array_as_soon_as_it_returns(comm):
    ramp, left = np.arange(LENGTH, dtype="int32"), (comm.rank - 1) % 3
    for turn in range(12):
        x, expected = ramp + (3 * turn + comm.rank), ramp + (3 * turn + left)
        if turn % 2:
            theirs = comm.alltoall(x).reshape(3, -1)[left]
            expected = expected.reshape(3, -1)[comm.rank]
        else:
            theirs = comm.submit(comm.sendrecv, x, (comm.rank + 1) % 3, left).result()
        x[::-1] = -1
        assert_result(theirs, expected, turn)
