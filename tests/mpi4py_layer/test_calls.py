"""Where distops.MPI has rules of its own, or no valid program can tell it from MPI."""

import array
import inspect
import math
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distops

pytestmark = pytest.mark.ranks(3)


@pytest.fixture
def MPI():
    from mpi4py import MPI

    assert MPI is distops.MPI
    return MPI


@pytest.fixture
def world(MPI):
    world = MPI.COMM_WORLD.Dup()
    yield world
    world.Barrier()
    world.Free()


def values(rank, count=6, dtype=np.float64):
    return (np.arange(count) + 100 * (rank + 1)).astype(dtype)


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def test_shapes_may_differ_and_memory_order_counts(world):
    own = values(world.rank)
    x = [own, own.reshape(2, 3), own.reshape(2, 3).T][world.rank]
    total, gathered = np.zeros((3, 2)), np.zeros(18)
    world.Allreduce(x, total)
    world.Allgather(x, gathered)
    assert total.ravel().tolist() == sum(map(values, range(3))).tolist()
    assert gathered.tolist() == np.concatenate([*map(values, range(3))]).tolist()


def test_the_datatype_is_obeyed(MPI, world):
    x, total = values(world.rank).view(np.float32), np.zeros(12, np.float32)
    world.Allreduce([x, 4, MPI.DOUBLE], [total, 4, MPI.DOUBLE])
    assert total.view(float).tolist() == [*sum(map(values, range(3)))[:4], 0, 0]


MISMATCHES = {
    "count": (lambda w, M, odd: w.Bcast([np.zeros(9), 4 + odd, "d"]), "receives=5 MPI_DOUBLE"),
    "type": (lambda w, M, odd: w.Bcast(np.zeros(4, "dl"[odd])), "receives=4 MPI_LONG, root=0"),
    "root": (lambda w, M, odd: w.Bcast(np.zeros(4), odd), "root=1"),
    "object root": (lambda w, M, odd: w.bcast(0, odd), "rank 2: bcast(root=1)"),
    "op": (lambda w, M, odd: w.Allreduce(M.IN_PLACE, np.zeros(2), (M.SUM, M.MAX)[odd]), "op=MAX"),
    "logical op": (
        lambda w, M, odd: w.Allreduce(M.IN_PLACE, np.zeros(2, int), (M.LAND, M.LOR)[odd]),
        "LOR",
    ),
    "object op": (lambda w, M, odd: w.allreduce(1, (M.SUM, M.MAX)[odd]), "allreduce(op=MAX)"),
    "call": (lambda w, M, odd: (w.Barrier, w.Dup)[odd](), "rank 2: Dup()"),
    "grid": (lambda w, M, odd: w.Create_cart([3], [odd]), "periods=[True]"),
    "one pair's count": (
        lambda w, M, odd: w.Alltoallv(
            [np.zeros(9), [1, 2, 3]], [np.zeros(9), [w.rank + 1 - odd] * 3]
        ),
        "sends=[1 MPI_DOUBLE, 2 MPI_DOUBLE, 3 MPI_DOUBLE], receives=2 MPI_DOUBLE a rank",
    ),
    "counts in another order": (
        lambda w, M, odd: w.Allgatherv(np.zeros(w.rank + 1), [np.zeros(6), [1 + odd, 2 - odd, 3]]),
        "receives=[2 MPI_DOUBLE, 1 MPI_DOUBLE, 3 MPI_DOUBLE]",
    ),
    "fields in another order": (
        lambda w, M, odd: w.Bcast(
            [bytearray(8), struct(M, (M.INT, M.FLOAT)[:: 1 - 2 * odd], [0, 4])]
        ),
        "rank 2: Bcast(receives=1 ",
    ),
    "in the background": (
        lambda w, M, odd: w.Iallreduce(M.IN_PLACE, np.zeros(2 + odd)).Wait(),
        "rank 2: Iallreduce(receives=3 MPI_DOUBLE, op=SUM)",
    ),
}


def struct(MPI, types, offsets):
    return MPI.Datatype.Create_struct([1] * len(types), offsets, types).Commit()


@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch_is_named_on_every_rank(MPI, world, name):
    call, words = MISMATCHES[name]
    with pytest.raises(distops.MismatchError) as caught:
        call(world, MPI, int(world.rank == 2))
    assert words in str(caught.value)
    assert str(caught.value).count(f" at {__file__}:") == 3
    assert isinstance(caught.value, MPI.Exception)
    assert caught.value.Get_error_class() == MPI.ERR_NOT_SAME
    assert world.allgather(world.rank) == [0, 1, 2]


def test_bytes_match_any_type_of_that_length(MPI, world):
    x = values(world.rank)
    world.Bcast([x, (MPI.DOUBLE, MPI.BYTE, MPI.PACKED)[world.rank]])
    assert x.tolist() == values(0).tolist()
    with pytest.raises(distops.MismatchError):
        world.Bcast([x, 6, (MPI.DOUBLE, MPI.BYTE, MPI.DOUBLE)[world.rank]])


def test_persistent_collectives_that_start_in_other_orders_do_not_mix(MPI, world):
    arrays = values(world.rank), -values(world.rank)
    requests = [world.Allreduce_init(MPI.IN_PLACE, x, info=MPI.INFO_NULL) for x in arrays]
    MPI.Prequest.Startall(requests[:: -1 if world.rank == 1 else 1])
    for request in requests:
        with pytest.raises(distops.MismatchError, match="request=number 2"):
            request.Wait()
    MPI.Prequest.Startall(requests)
    MPI.Request.Waitall(requests)
    assert arrays[0].tolist() == (-arrays[1]).tolist() == sum(map(values, range(3))).tolist()


def test_many_small_background_reductions_keep_their_own_results(MPI, world):
    """Ranks wait at different points, and some calls write what later ones must not read."""
    kinds = [("f", MPI.SUM, 5), ("f", MPI.SUM, 9), ("f", MPI.MAX, 9), ("l", MPI.MAX, 3)] * 5
    inputs = [values(world.rank, count, code) + at for at, (code, _, count) in enumerate(kinds)]
    for patience in (0, 1, 3, 7, 20):
        results, requests = [x.copy() for x in inputs], []
        for at, (x, result, (_, op, _)) in enumerate(zip(inputs, results, kinds, strict=True)):
            requests.append(world.Iallreduce(MPI.IN_PLACE if at % 3 else x, result, op))
            if world.rank == 1 and at == patience:
                requests[-1].Wait()
        MPI.Request.Waitall(requests)
        for at, (result, (code, op, count)) in enumerate(zip(results, kinds, strict=True)):
            all_inputs = np.array([values(rank, count, code) + at for rank in range(3)])
            assert (
                result.tolist() == (all_inputs.sum if op == MPI.SUM else all_inputs.max)(0).tolist()
            )


def uncommitted(MPI):
    return MPI.DOUBLE.Create_contiguous(2)


BAD_ARGUMENTS = [
    (lambda w, M, x: w.Allreduce(x, x), "ERR_BUFFER", "Pass MPI.IN_PLACE"),
    (lambda w, M, x: w.Allgather(x[1:3], x), "ERR_BUFFER", "share memory"),
    (lambda w, M, x: w.Bcast(x[::2]), ValueError, "buf is not contiguous"),
    (lambda w, M, x: w.Bcast([x, 7, M.DOUBLE]), "ERR_BUFFER", "from byte 0 to 56"),
    (lambda w, M, x: w.Bcast([x, 2**61, M.DOUBLE]), OverflowError, "no memory holds"),
    (lambda w, M, x: w.Bcast([None, 1, M.DOUBLE]), ValueError, "buf is None"),
    (lambda w, M, x: w.Bcast([x, uncommitted(M)]), "ERR_TYPE", "Commit()"),
    (lambda w, M, x: w.Bcast(x, 3), "ERR_ROOT", "root is 3"),
    (lambda w, M, x: w.Bcast(b"abc"), BufferError, "read-only"),
    (lambda w, M, x: w.Bcast(1.5), TypeError, "lower-case calls"),
    (lambda w, M, x: w.Bcast(x.astype(object)), TypeError, "an array of objects"),
    (lambda w, M, x: w.Bcast(x, rot=0), TypeError, "rot"),
    (lambda w, M, x: w.Alltoall(x[:4], x[4:]), ValueError, "3 ranks cannot share"),
    (lambda w, M, x: w.Allreduce(x[:2], x[2:]), ValueError, "recvbuf has 4 MPI_DOUBLE"),
    (lambda w, M, x: w.Allreduce(x[:3], x[3:], "sum"), TypeError, "MPI.SUM"),
    (lambda w, M, x: w.Allreduce(x[:3], x[3:], M.BAND), "ERR_OP", "BAND"),
    (lambda w, M, x: w.Allgatherv(x[:1], [x[1:], [1, 1]]), ValueError, "counts has 2 items"),
    (lambda w, M, x: w.Allgatherv(x[:1], [x[1:], (1, [0, 1, 9])]), "ERR_BUFFER", "recvbuf has"),
    (lambda w, M, x: w.Reduce_scatter(x[:3], x[3:4], [1, 1, 2]), ValueError, "add up"),
    (lambda w, M, x: w.Ibcast(x[::2]).Wait(), ValueError, "buf is not contiguous"),
    (lambda w, M, x: w.Split(-5), "ERR_ARG", "color is -5"),
    (lambda w, M, x: w.allgather(lambda: 0), Exception, "pickle"),
]


def check_raises(MPI, kind, words, call):
    with pytest.raises(MPI.Exception if isinstance(kind, str) else kind) as caught:
        call()
    assert words in str(caught.value)
    assert not isinstance(kind, str) or caught.value.Get_error_class() == getattr(MPI, kind)
    return str(caught.value)


def test_a_bad_argument_on_one_rank_reaches_the_others(MPI, world):
    for call, kind, words in BAD_ARGUMENTS:
        x = values(world.rank)
        if world.rank == 1:
            said = check_raises(MPI, kind, words, lambda: call(world, MPI, x))  # noqa: B023
            assert "on rank 1" in said or kind is Exception
        else:
            with pytest.raises(distops.MismatchError, match="rank 1 could not make the call"):
                world.Barrier()
        assert x.tolist() == values(world.rank).tolist()


def test_bad_transfers_are_refused(MPI, world):
    x = values(0)
    for call, kind, words in [
        (lambda: world.Send(x, 3), "ERR_RANK", "dest is 3"),
        (lambda: world.Isend(x, MPI.ANY_SOURCE), "ERR_RANK", "dest is -2"),
        (lambda: world.send(x, 0, MPI.ANY_TAG), "ERR_TAG", "the tag is -1"),
        (lambda: world.Irecv(b"abc"), BufferError, "read-only"),
        (lambda: world.Recv(x, status=3), TypeError, "MPI.Status"),
        (lambda: world.Send(x, 0, ...), TypeError, "ellipsis"),
        (lambda: world.Bsend(x, 0), "ERR_BUFFER", "Attach_buffer"),
    ]:
        assert f"on rank {world.rank}" in check_raises(MPI, kind, words, call)
    assert not world.Iprobe()
    check_raises(MPI, "ERR_REQUEST", "Wait for it", (request := world.Ibcast(x)).Cancel)
    request.Wait()
    check_raises(MPI, "ERR_COMM", "null", MPI.COMM_NULL.Barrier)
    check_raises(MPI, "ERR_COMM", "predefined", MPI.COMM_WORLD.Free)


def test_a_datatype_may_reach_beyond_a_view_into_its_array(MPI, world):
    grid = values(world.rank, 12).reshape(4, 3)
    column = MPI.DOUBLE.Create_vector(4, 1, 3).Commit()
    world.Bcast([grid[0, 1:], 1, column])
    assert grid[:, 1].tolist() == values(0, 12)[1::3].tolist()
    assert grid[:, 2].tolist() == values(world.rank, 12)[2::3].tolist()
    check_raises(MPI, "ERR_BUFFER", "96 bytes", lambda: world.Bcast([grid[1, 1:], 1, column]))


@pytest.mark.parametrize("count", [3, 70_000])
def test_a_message_that_does_not_belong_is_used_up(MPI, world, count):
    right, left = neighbours(world)
    sent = [world.Isend(values(world.rank + k, count), right) for k in range(4)]
    short, ints, status = np.zeros(count - 1), np.zeros(count, int), MPI.Status()
    check_raises(MPI, "ERR_TRUNCATE", f"has sent {8 * count} bytes", lambda: world.Recv(short))
    check_raises(MPI, "ERR_NOT_SAME", "MPI_LONG", world.Irecv(ints).Wait)
    check_raises(MPI, "ERR_TRUNCATE", "truncated", lambda: world.Mprobe().Recv(short))
    assert not short.any() and not ints.any()
    world.Recv(long := np.zeros(count + 1), status=status)
    assert long.tolist() == [*values(left + 3, count), 0]
    assert (status.source, status.Get_count(MPI.DOUBLE)) == (left, count)
    MPI.Request.Waitall(sent)


def test_a_short_message_may_end_inside_a_struct(MPI, world):
    right, left = neighbours(world)
    pair = struct(MPI, [MPI.INT, MPI.FLOAT], [0, 4])
    room = np.zeros(2, "i4,f4")
    world.Sendrecv(array.array("i", [world.rank + 5]), right, 0, [room, pair], left)
    assert room.tolist() == [(left + 5, 0), (0, 0)]
    with pytest.raises(distops.MismatchError):
        world.Sendrecv(array.array("i", [1, 2]), right, 0, [room, pair], left)


def test_small_sends_never_wait(world):
    """Together they are several times what the ring between two ranks holds."""
    right, left = neighbours(world)
    buffer = bytearray(8192)
    for number in range(400):
        buffer[:2] = number.to_bytes(2)
        world.Send(buffer, right)
    for number in range(1500):
        world.isend(number, right, 1).wait()
    buffer.clear()  # which a message that still used it would forbid
    world.Barrier()
    assert [world.recv(source=left, tag=1) for _ in range(1500)] == list(range(1500))
    for number in range(400):
        world.Recv(room := bytearray(8192), left)
        assert int.from_bytes(room[:2]) == number


def test_a_synchronous_send_waits_for_its_own_receive(MPI, world):
    right, left = neighbours(world)
    first, second = (world.issend(tag, right, tag) for tag in (1, 2))
    world.probe(left, 2)
    world.Barrier()
    assert not MPI.Request.Testsome([first, second])
    world.Barrier()
    assert world.recv(source=left, tag=2) == 2
    assert MPI.Request.Waitany([first, second]) == 1
    assert not first.Test()
    world.Barrier()
    assert world.recv(source=left) == 1
    first.Wait()


def test_objects_are_copies_and_of_any_size(world):
    right, left = neighbours(world)
    request, own = world.irecv(), {"x": values(world.rank, 100_000)}
    world.send(own, right)
    received = request.wait()["x"]
    assert received.tolist() == values(left, 100_000).tolist()
    assert received.flags.writeable
    assert not np.shares_memory(world.bcast(own)["x"], own["x"])


def test_pkl5_carries_large_arrays(MPI, world):
    from mpi4py.util import pkl5

    (right, left), comm = neighbours(world), pkl5.Intracomm(world)
    own = [world.rank, values(world.rank, 50_000)]
    results = comm.bcast(own, 1), comm.sendrecv(own, right), comm.allgather(own)[2]
    for result, rank in zip(results, (1, left, 2), strict=True):
        assert (result[0], result[1].tolist()) == (rank, values(rank, 50_000).tolist())


def test_a_program_chooses_the_pickler(MPI, world):
    import cloudpickle

    rank = world.rank
    MPI.pickle.__init__(cloudpickle.dumps, pickle.loads)
    try:
        assert [function() for function in world.allgather(lambda: rank)] == [0, 1, 2]
        assert world.sendrecv(lambda: rank, neighbours(world)[0])() == neighbours(world)[1]
    finally:
        MPI.pickle.__init__()


def test_objects_are_folded_in_rank_order_and_an_error_reaches_all(world):
    assert world.allreduce([world.rank]) == [0, 1, 2]
    assert world.allreduce(2**70, lambda a, b: a * b) == 2**210
    assert world.exscan(str(world.rank)) == [None, "0", "01"][world.rank]
    for call in (world.allreduce, world.reduce, world.scan):
        with pytest.raises(TypeError, match="unsupported operand"):
            call("text" if world.rank == 2 else 1)


def test_exscan_leaves_the_first_rank_alone(world):
    world.Exscan(values(world.rank), result := np.full(6, -1.0))
    assert (
        result.tolist()
        == (sum(map(values, range(world.rank))) + np.zeros(6) - (not world.rank)).tolist()
    )


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack_device__ = x.__dlpack_device__
        self.__dlpack__ = lambda stream=None: x.__dlpack__()


def test_buffers_of_every_kind(MPI, world):
    class WithUnits(np.ndarray):
        __array_ufunc__ = None

    for wrap in (
        OnlyDlpack,
        memoryview,
        lambda x: x.view(WithUnits),
        lambda x: [MPI.memory.fromaddress(x.ctypes.data, x.nbytes), MPI.DOUBLE],
        lambda x: [MPI.BOTTOM, 1, MPI.DOUBLE.Create_hindexed([6], [x.ctypes.data]).Commit()],
    ):
        x = values(world.rank)
        world.Bcast(wrap(x), 2)
        assert x.tolist() == values(2).tolist()


def test_receives_and_barriers_that_nobody_awaits_have_no_deadline(MPI, world):
    world._connect("").timeout = 0.1
    if world.rank == 0:
        requests = [world.irecv(source=1, tag=1), world.Ibarrier()]
        assert world.recv(tag=2) == "any source"
        assert MPI.Request.waitall(requests) == ["posted", None]
    else:
        time.sleep(0.3)
        request = world.Ibarrier()
        world.send(*[("posted", 0, 1), ("any source", 0, 2)][world.rank - 1])
        while not request.Test():
            pass
    world._connect("").timeout = math.inf


def test_a_barrier_in_the_background_ends_only_when_all_have_come(MPI, world):
    for last in range(3):
        if world.rank == last:
            assert [world.recv() for _ in range(2)] == [False, False]
        request = world.Ibarrier()
        if world.rank != last:
            time.sleep(0.01)
            world.send(request.Test(), last)
        assert MPI.Request.Waitany([MPI.REQUEST_NULL, request]) == 1
        world.Barrier()


def test_requests_outlast_their_communicator(MPI, world):
    (right, left), comm = neighbours(world), world.Dup()
    room, total = np.zeros(300_000), values(world.rank)
    requests = [comm.Isend(values(world.rank, 300_000), right), comm.Irecv(room, left)]
    requests += comm.Iallreduce(MPI.IN_PLACE, total), comm.Ibarrier()
    comm.Free()
    MPI.Request.Waitall(requests)
    assert room.tolist() == values(left, 300_000).tolist()
    assert total.tolist() == sum(map(values, range(3))).tolist()


def test_communicators_that_follow_each_other_share_no_message(MPI, world):
    for turn in range(4):
        comm = world.Split(0, -world.rank if turn < 3 else 0)
        assert comm.allgather(world.rank) == ([2, 1, 0] if turn < 3 else [0, 1, 2])
        assert not comm.Iprobe()
        comm.Barrier()
        if turn == 1:
            comm.send("never received", (comm.rank + 1) % 3)
        comm.Free()


def test_persistent_requests_keep_a_freed_communicator_to_themselves(MPI, world):
    (right, left), old = neighbours(world), world.Dup()
    room, total = np.zeros(6), values(world.rank)
    requests = [old.Recv_init(room, left), old.Send_init(values(world.rank), right)]
    requests.append(old.Allreduce_init(MPI.IN_PLACE, total))
    old.Free()
    new = world.Dup()
    new.Send(-values(world.rank), right)
    MPI.Prequest.Startall(requests)
    new.Barrier()
    MPI.Request.Waitall(requests)
    assert (room.tolist(), total[0]) == (values(left).tolist(), 600)
    new.Recv(room)
    assert room.tolist() == (-values(left)).tolist()


def test_tags_tell_groups_apart_and_a_group_waits_for_no_collective(world):
    def gather(tag):
        time.sleep(0.02 * ((tag + world.rank) % 2))
        return world.Create_group(world.group, tag).allgather(tag)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, (0, 1))) == [[0, 0, 0], [1, 1, 1]]
    request = world.Ibcast(bytearray(1)) if world.rank == 0 else None
    assert world.Create_group(world.group).allreduce(1) == 3
    (request or world.Ibcast(bytearray(1))).Wait()


def test_bare_bytes_take_any_elements_and_ranks_any_numbers(MPI, world):
    right, left = neighbours(world)
    world.Sendrecv(values(world.rank), np.float32(right), 0, raw := bytearray(48), left + 0.0)
    assert raw == values(left).tobytes()
    assert world.Split(np.bool_(world.rank)).size == [1, 2, 2][world.rank]
    assert "rank" in dict(inspect.getmembers(world))


def test_threads_take_one_message_each(world):
    right, _ = neighbours(world)
    start = threading.Barrier(4)

    def receive(_):
        start.wait()
        return [world.mprobe().recv() for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        batches = pool.map(receive, range(4))
        for number in range(100):
            world.send(number, right)
        assert sorted(number for batch in batches for number in batch) == list(range(100))


def test_from_mpi_gives_a_communicator_with_the_same_ranks(MPI, world):
    turned = world.Split(0, -world.rank)
    with distops.from_mpi(turned, timeout=7) as native:
        assert (type(native), native.timeout) == (distops.Communicator, 7)
        assert (native.transport, native.world_ranks) == ("shm", [2, 1, 0])
        assert native.allgather(world.rank).tolist() == [2, 1, 0]
    assert turned.allreduce(1) == 3
    with distops.from_mpi(MPI.COMM_SELF) as alone:
        assert (alone.size, alone.allreduce(5), alone.empty(2, int).shape) == (1, 5, (2,))
    with pytest.raises(TypeError, match="not COMM_NULL"):
        distops.from_mpi(MPI.COMM_NULL)


def test_what_needs_a_real_mpi_is_refused_with_the_cure(MPI, world):
    for call in (
        lambda: world.handle,
        world.py2f,
        lambda: MPI._addressof(world),
        lambda: world.Spawn("python"),
        lambda: world.Create_graph([1], [0]),
        lambda: world.Create_intercomm(0, world, 1),
        lambda: MPI.Win.Create(None),
        lambda: MPI.File.Open(world, "x"),
        MPI.Session.Init,
    ):
        with pytest.raises(NotImplementedError, match="run it with `distops run --mpi`"):
            call()
    with pytest.raises(AttributeError, match=r"--mpi.*--no-mpi4py"):
        MPI.__pyx_capi__  # noqa: B018


def test_a_message_that_a_test_leaves_behind_harms_no_rank(MPI):
    comm = test_a_message_that_a_test_leaves_behind_harms_no_rank.kept = MPI.COMM_WORLD.Dup()
    comm.send(comm.rank, neighbours(comm)[0])
    assert comm.probe()


def test_a_librarys_line_comes_with_its_callers(world):
    library = {}
    source = "def wrapped(comm, root):\n    comm.bcast(0, root)"
    exec(compile(source, "/env/site-packages/solver.py", "exec"), library)
    with pytest.raises(distops.MismatchError) as caught:
        library["wrapped"](world, world.rank)
    assert f"at /env/site-packages/solver.py:2 (from {here(-1)})" in str(caught.value)
