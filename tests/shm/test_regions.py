"""The arrays of `comm.empty`: the collectives that work straight on them, and their memory."""

import os
import re
import resource
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, assert_usable, collectives
from support.inputs import awkward, every_rank

import distops
from distops import _core

LEAST = _core.DIRECT_LEAST_BYTES // 4
STRETCH = _core.DIRECT_STRETCH_BYTES // 4
LENGTH = 3 * LEAST + 12


def holding(room, values):
    room[: len(values)] = values
    return room[: len(values)]


def resident():
    """Return the resident bytes of each array's file that this process maps, by inode."""
    text = Path("/proc/self/smaps").read_text()
    found = re.findall(r"(\d+) +/memfd:distops-array.*?\nRss: +(\d+)", text, re.DOTALL)
    return {inode: 1024 * int(kibibytes) for inode, kibibytes in found}


def added_since(before):
    """Earlier tests' arrays may be collected at any time, so only new ones count."""
    return [nbytes for inode, nbytes in resident().items() if inode not in before]


@pytest.mark.parametrize(
    "shape, dtype",
    [((), "f4"), (0, "f8"), ([3, LENGTH], "bool"), (np.int64(LENGTH), "i2,M8[s],(2,)f4")],
)
def test_it_is_an_ordinary_array(comm, shape, dtype):
    x, model = comm.empty(shape, dtype), np.empty(shape, dtype)
    assert (type(x), x.shape, x.dtype) == (np.ndarray, model.shape, model.dtype)
    assert x.strides == model.strides and x.flags.writeable and x.flags.aligned


def test_bad_arguments(comm):
    for shape, dtype, error, words in [
        ((4, -1), "f4", ValueError, "negative length"),
        (2.5, "f4", TypeError, "shape is 2.5"),
        ((4, None), "f4", TypeError, r"shape\[1\] is None"),
        (4, "flaot", TypeError, "no dtype"),
        (4, object, TypeError, "Python objects"),
    ]:
        if comm.rank == 0:
            with pytest.raises(error, match=f"empty on rank 0: .*{words}"):
                comm.empty(shape, dtype)
        else:
            with pytest.raises(distops.MismatchError, match=words):
                comm.empty(4, "f4")
    assert_usable(comm)


@pytest.mark.ranks(2, 3)
def test_every_collective_at_each_threshold(comm):
    # A pair's shares pass a stretch. For more ranks, the whole array does.
    size, longest = comm.size, 2 * STRETCH + 34 if comm.size == 2 else STRETCH + 19
    pool = every_rank(size, longest + 3)
    room, outs = comm.empty(longest + size, "f4"), comm.empty(longest * size, "f4")
    for start, length in enumerate([LEAST - 1, LEAST, size * LEAST, longest]):
        inputs = [x[start : start + length] for x in pool]
        for call in collectives(comm):
            # A scan always stages, and gather and scatter add nothing at the costly length.
            if call.name == "scan" or (length == longest and call.name in ("gather", "scatter")):
                continue
            x, expected = holding(room[comm.rank :], inputs[comm.rank]), call.expect(inputs)
            case = f"{call} x{length}"
            assert_result(call(comm, x), expected, case)
            out = None if expected is None else outs[: len(expected)]
            assert_result(call(comm, x, out=out), expected, f"{case} with out")
            assert_result(x, inputs[comm.rank], f"the input of {case}")
            out = None if expected is None or len(expected) > length else x[: len(expected)]
            assert_result(call(comm, x, out=out), expected, f"{case} over its input")


@pytest.mark.ranks(2, 3)
def test_peers_work_straight_on_them_from_the_least_size(comm):
    room, outs = comm.empty(LENGTH * comm.size, "f4"), comm.empty(LENGTH * comm.size**2, "f4")
    inputs = every_rank(comm.size, len(room))
    x = holding(room, inputs[comm.rank])
    for call in collectives(comm):
        if call.name != "scan":
            expected, before = call.expect(inputs), _core.direct_calls()
            out = None if expected is None else outs[: len(expected)]
            assert_result(call(comm, x, out=out), expected, call)
            assert _core.direct_calls() == before + 1, call
    for length, direct in ((LEAST - 1, 0), (LEAST, 1)):
        before = _core.direct_calls()
        comm.allreduce(x[:length], out=outs[:length])
        assert _core.direct_calls() == before + direct


@pytest.mark.ranks(2, 3)
def test_ranks_that_pass_different_kinds_of_array(comm):
    a, b, c = (comm.empty(2 * LENGTH, "f4") for _ in range(3))
    plain = np.empty(2 * LENGTH, "f4")
    rooms = {"a": a, "b": b, "plain": plain, "strided": a[::2]}
    pool = every_rank(comm.size, 2 * LENGTH)
    for turn, kinds in enumerate(product(rooms, repeat=2)):
        inputs = [x[turn : turn + LENGTH] for x in pool]
        room = rooms[kinds[comm.rank == 1]]
        for call in collectives(comm):
            x = holding(room, inputs[comm.rank])
            out = x if call.name == "broadcast" else None
            result = call(comm, x, out=out)
            result = result if result is None else np.asarray(result)
            assert_result(result, call.expect(inputs), f"{call} {kinds}")

    outs = {"x": a, "beside x": a[LENGTH:], "shifted": a[1:], "b": b, "c": c, "plain": plain}
    for turn, kinds in enumerate(product(outs, repeat=2)):
        inputs = [x[turn : turn + LENGTH] for x in pool]
        x, out = holding(a, inputs[comm.rank]), outs[kinds[comm.rank == 1]][:LENGTH]
        assert_result(comm.allreduce(x, out=out), oracle.fold(inputs, "sum"), kinds)


@pytest.mark.ranks(2, 3)
def test_other_dtypes_and_operations_give_the_bits_of_plain_arrays(comm):
    for dtype, op in [("i1", "avg"), ("f2", "sum"), ("f4", "sum"), ("f8", "max"), ("c16", "prod")]:
        values = awkward(comm.size, 4 * LEAST + 37, dtype)[comm.rank]
        x, expected = holding(comm.empty(values.shape, dtype), values), comm.allreduce(values, op)
        assert_result(comm.allreduce(x, op), expected, dtype, any_nan=True)
        assert_result(comm.allreduce(x, op, out=x), expected, dtype, any_nan=True)


@pytest.mark.ranks(3)
def test_a_mismatch_writes_nothing(comm):
    values = every_rank(comm.size, LENGTH)[comm.rank]
    x = holding(comm.empty(LENGTH, "f4"), values)
    for odd_call in (
        lambda: comm.allreduce(x, "max", out=x),
        lambda: comm.allreduce(x[1:], out=x[1:]),
        lambda: comm.broadcast(x, out=x),
        comm.barrier,
    ):
        with pytest.raises(distops.MismatchError):
            odd_call() if comm.rank == 1 else comm.allreduce(x, out=x)
        assert_result(x, values)
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_arrays_of_other_communicators(comm):
    inputs = every_rank(comm.size, LENGTH)
    of_all = holding(comm.empty(LENGTH, "f4"), inputs[comm.rank])
    members = [1] if comm.rank == 1 else [2, 0]
    with comm.group(members) as group:
        of_group = holding(group.empty(LENGTH, "f4"), of_all)
        assert_result(group.allgather(of_all), np.concatenate([inputs[rank] for rank in members]))
    assert_result(comm.allreduce(of_group, out=of_group), oracle.fold(inputs, "sum"))


def test_a_rank_may_overwrite_its_array_as_soon_as_it_returns(comm):
    x = comm.empty(16 * LEAST, "i4")
    ramp = np.arange(x.size, dtype="i4")
    for turn in range(100):
        x[:] = ramp * (comm.rank + 1) + turn
        total = comm.reduce(x, root=turn % 2)  # the other rank has no work of its own
        x[::-1] = -1
        assert_result(total, 3 * ramp + 2 * turn if comm.rank == turn % 2 else None)


def test_a_part_is_read_in_place_and_freed_when_its_rank_drops_it(comm):
    before = resident()
    x = comm.empty(1 << 18, "f4")
    x[:] = comm.rank
    comm.allgather(x)
    assert added_since(before) == [2 * x.nbytes]
    comm.barrier()
    if comm.rank == 1:
        del x
    comm.barrier()
    assert added_since(before) == ([] if comm.rank == 1 else [1 << 20])


def test_nothing_grows_when_ranks_drop_arrays_at_different_times(comm):
    before, files, kept = resident(), len(os.listdir("/proc/self/fd")), []
    for turn in range(50):
        kept.append(comm.empty(LEAST, "i4"))
        kept[-1][:] = turn + comm.rank
        del kept[: -1 - 3 * comm.rank]
        assert comm.allreduce(kept[0])[-1] == turn + max(turn - 3, 0) + 1
    assert len(added_since(before)) == len(kept)
    kept.clear()
    assert added_since(before) == []
    assert len(os.listdir("/proc/self/fd")) <= files


def test_a_rank_that_cannot_reserve_its_part_fails_the_call_for_all(comm):
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), resident()
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"of uint8 on rank 1: .*File too large"):
            comm.empty(1 << 20, "u1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert added_since(before) == []
    assert_usable(comm)


def run_job(tmp_path, text, size):
    script = tmp_path / "job.py"
    script.write_text(text)
    command = [sys.executable, "-m", "distops", "run", "-n", str(size), "--keep-going", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


OUTLIVE = """
import os, signal
import numpy as np
import distops

comm = distops.init(timeout=20)
ramp = np.arange(100_000) * (comm.rank + 1)
x, y = comm.empty(ramp.shape, "i8"), comm.empty(ramp.shape, "i8")
x[:] = y[:] = ramp
dropped, tell = os.pipe()
if (child := os.fork()) == 0:
    del x
    os.read(dropped, 1)
    os._exit(int((y != ramp).any()))
del y
os.write(tell, b"!")
print("child", os.waitpid(child, 0)[1], flush=True)
comm.allreduce(x, out=x)
if comm.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    comm.allreduce(x)
except distops.PeerLostError as error:
    comm.close()
    print("lost", error.ranks, (x == 3 * ramp).all(), flush=True)
"""


@pytest.mark.alone
def test_it_outlives_a_forked_child_a_peer_and_the_communicator(tmp_path):
    job = run_job(tmp_path, OUTLIVE, 2)
    assert sorted(job.stdout.splitlines()) == ["child 0", "child 0", "lost [1] True"], job.stderr


DIE_HALF_WAY = """
import ctypes, mmap, resource
import numpy as np
import distops

comm = distops.init(timeout=20)
ramp = np.arange(distops._core.DIRECT_STRETCH_BYTES // 2)  # more than a stretch for each rank
x, out = comm.empty(ramp.shape, "i8"), comm.empty(ramp.shape, "i8")
x[:], out[:] = ramp * (comm.rank + 1), -1
if comm.rank == 2:  # it crashes on reaching the last page of its share
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    page = ctypes.c_void_p(x.ctypes.data + x.nbytes - mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
try:
    comm.allreduce(x, out=out)
except distops.PeerLostError as error:
    began = out[len(out) * 3 // 4] != -1  # only rank 2 writes there
    comm.shrink().allreduce(x, out=out)
    print("lost", error.ranks, began, (out == 3 * ramp).all(), flush=True)
"""


@pytest.mark.alone
def test_survivors_keep_their_inputs_when_a_peer_dies_at_work_on_them(tmp_path):
    job = run_job(tmp_path, DIE_HALF_WAY, 3)
    assert job.stdout.splitlines() == ["lost [2] True True"] * 2, job.stderr
