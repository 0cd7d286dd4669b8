"""What is particular to calls on GPU arrays. The conformance suite checks their values."""

import functools
import sys

import numpy as np
import pytest
from support.rank_values import values

import distops

pytestmark = pytest.mark.ranks(2)


def total(comm, n=7, dtype="float32"):
    return sum(values(rank, n, dtype) for rank in range(comm.size))


@pytest.mark.ranks(1, 3)
def test_gradients_and_a_number_travel_together(comm, gpu):
    tree = {
        "w": gpu.asarray(values(comm.rank)),
        "steps": [gpu.asarray(values(comm.rank, 3, "int16")), values(comm.rank)],
        "loss": comm.rank + 0.5,
    }
    result = comm.allreduce(tree)
    np.testing.assert_array_equal(result["w"].get(), total(comm), strict=True)
    np.testing.assert_array_equal(result["steps"][0].get(), total(comm, 3, "int16"), strict=True)
    assert type(result["steps"][1]) is np.ndarray
    assert result["loss"] == comm.size**2 / 2


@pytest.mark.parametrize("call", ["allreduce", "allgather", "scan", "alltoall", "reduce_scatter"])
def test_a_host_array_opposite_a_gpu_array_is_a_mismatch(comm, gpu, call):
    x = values(comm.rank, 8)
    comm.allreduce(gpu.asarray(x))
    with pytest.raises(distops.MismatchError, match=r"rank 0: .*float32 \(8,\) on a GPU"):
        getattr(comm, call)(x if comm.rank else gpu.asarray(x))
    np.testing.assert_array_equal(comm.allreduce(gpu.asarray(x)).get(), total(comm, 8))


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_contiguous_ranks_meet_strided_ones(comm, gpu, op):
    x, expected = gpu.asarray(values(comm.rank)), total(comm) / (2 if op == "avg" else 1)
    comm.allreduce(x, op)
    if comm.rank:
        x = gpu.asarray(values(comm.rank).repeat(2))[::2]
    np.testing.assert_array_equal(comm.allreduce(x, op).get(), expected)
    assert comm.allreduce(x, op, out=x) is x
    np.testing.assert_array_equal(x.get(), expected)


def test_ranks_that_differ_see_both_calls(comm, gpu):
    arrays = [gpu.asarray(values(comm.rank, n)) for n in (3, 4)]
    for x in arrays:
        comm.allreduce(x)
    x = arrays[comm.rank]
    with pytest.raises(distops.MismatchError, match=r"(?s)\(3,\).*test_nccl.py.*\(4,\)"):
        comm.allreduce(x, out=x)
    np.testing.assert_array_equal(x.get(), values(comm.rank, x.size))


def test_a_bad_op_on_a_repeated_call_reaches_the_peer(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    comm.allreduce(x)
    with pytest.raises(TypeError if comm.rank else distops.MismatchError, match="op is"):
        comm.allreduce(x, ["sum"] if comm.rank else "sum")


def test_out_may_overlap_x_on_a_repeated_call(comm, gpu):
    for _ in range(2):
        both = gpu.asarray(values(comm.rank, 8))
        comm.allreduce(both[:7], out=both[1:])
        np.testing.assert_array_equal(both[1:].get(), total(comm))


@pytest.mark.ranks(3)
def test_exact_order_is_the_fold_in_rank_order_in_groups_too(comm, gpu):
    comm.close()
    rows = np.random.default_rng(0).normal(size=(3, 99)).astype("float32")
    with distops.init(exact_order=True) as world, world.group([2, 0, 1]) as group:
        result = group.allreduce(gpu.asarray(rows[group.rank])).get()
    np.testing.assert_array_equal(result, functools.reduce(np.add, rows))


@pytest.mark.ranks(3)
def test_folds_larger_than_the_scratch_go_in_pieces(comm, gpu, monkeypatch):
    monkeypatch.setattr("distops.transport.gpu.nccl.SCRATCH_BYTES", 40_000)
    rows = np.random.default_rng(0).integers(-999, 999, (3, 25_001), "int32")
    x = gpu.asarray(rows[comm.rank])
    np.testing.assert_array_equal(comm.scan(x).get(), rows.cumsum(0)[comm.rank])
    piece = np.array_split(rows.min(0), 3)[comm.rank]
    np.testing.assert_array_equal(comm.reduce_scatter(x, "min").get(), piece)
    np.testing.assert_array_equal(comm.allreduce(x, "max", out=x).get(), rows.max(0))


def test_reduce_extreme_gives_global_indices(comm, gpu):
    whole = np.random.default_rng(0).permutation(15).reshape(3, 5).astype("float32")
    own = np.split(whole, [2], axis=1)[comm.rank]
    best, indices = comm.reduce_extreme(gpu.asarray(own), 1, "max")
    np.testing.assert_array_equal(best.get(), whole.max(1))
    np.testing.assert_array_equal(indices.get(), whole.argmax(1), strict=True)


def test_tags_pick_among_gpu_and_host_letters(comm, gpu):
    letters = [gpu.asarray(values(0)), values(1), gpu.asarray(values(2)), gpu.empty(0)]
    if comm.rank == 0:
        for tag, letter in zip((1, 1, 2, 3), letters, strict=True):
            comm.send(letter, 1, tag=tag)
        return
    assert comm.recv(0, tag=3).get().shape == (0,)
    np.testing.assert_array_equal(comm.recv(0, tag=2).get(), values(2))
    with pytest.raises(TypeError, match=r"in host memory.*kept"):
        comm.recv(0, tag=1, out=values(9))
    out = gpu.zeros(14, "float32")[::2]
    assert comm.recv(0, tag=1, out=out) is out
    np.testing.assert_array_equal(out.get(), values(0))
    assert comm.recv(0, tag=1).tolist() == values(1).tolist()


@pytest.mark.ranks(1, 3)
def test_a_ring_shifts_in_place_from_its_first_call(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    for hop in (1, 2):
        comm.sendrecv(x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=x)
        np.testing.assert_array_equal(x.get(), values((comm.rank - hop) % comm.size))


@pytest.mark.ranks(3)
def test_a_first_transfer_needs_only_its_two_ranks(comm, gpu):
    if comm.rank:
        peer = 3 - comm.rank
        sent = comm.submit(comm.send, gpu.asarray(values(comm.rank)), peer)
        np.testing.assert_array_equal(comm.recv(peer).get(), values(peer))
        sent.result()
    comm.barrier()


@pytest.mark.double_only
def test_a_rank_with_no_array_gets_its_result_on_its_own_device(comm, cupy):
    own = 2 + comm.rank
    with cupy.cuda.Device(own):
        x = None if comm.rank else cupy.asarray(values(0, 8))
        results = [comm.broadcast(x)]
    results.append(comm.scatter(x))  # with device 0 current, as if none had been selected
    results.append(comm.sendrecv(results[0], 1 - comm.rank, 1 - comm.rank))
    results.append(comm.recv(0) if comm.rank else (comm.send(x, 1), x)[1])
    assert [result.device.id for result in results] == [own] * 4
    assert comm.device_index == comm.rank


@pytest.mark.double_only
def test_one_rank_may_move_to_another_gpu(comm, cupy):
    for device in (comm.rank, comm.rank * 5, comm.rank):
        with cupy.cuda.Device(device):
            result = comm.allreduce(cupy.asarray(values(comm.rank)))
            np.testing.assert_array_equal(result.get(), total(comm))


@pytest.mark.double_only
def test_arrays_on_two_gpus_are_refused(comm, gpu):
    x = gpu.asarray(values(comm.rank))
    with gpu.cuda.Device(7):
        out = gpu.empty_like(x)
    with pytest.raises(ValueError, match=f"out is on GPU 7, but x is on GPU {comm.rank}"):
        comm.allreduce(x, out=out)


@pytest.mark.double_only
def test_device_index_is_the_ranks_own_in_every_group(comm, cupy):
    with comm.group([1, 0]) as turned, turned.group([turned.rank]) as alone:
        assert (turned.device_index, alone.device_index) == (comm.rank, comm.rank)


def test_allgather_and_reduce_scatter_in_place_allocate_nothing(comm, gpu):
    rows = np.stack([values(rank, 8) for rank in range(2)])
    whole, sums = gpu.zeros((2, 8), "float32"), gpu.asarray(rows[comm.rank])
    whole[comm.rank], piece = sums, slice(4 * comm.rank, 4 * comm.rank + 4)
    flat = whole.reshape(-1)

    def refuse(size):
        raise AssertionError(f"{size} bytes were allocated")

    with gpu.cuda.using_allocator(refuse):
        comm.allgather(whole[comm.rank], stack=True, out=whole)
        comm.allgather(whole[comm.rank], out=flat)
        comm.reduce_scatter(sums, out=sums[piece])
    np.testing.assert_array_equal(whole.get(), rows)
    np.testing.assert_array_equal(sums[piece].get(), rows.sum(0)[piece])


def test_8_bit_floats_move_although_cupy_cannot_allocate_them(comm, gpu):
    fp8, peer = distops.dtypes.as_dtype("float8_e4m3fn"), 1 - comm.rank
    rows = np.arange(16, dtype=np.uint8).reshape(2, 8)
    x = gpu.asarray(rows[comm.rank]).view(fp8)
    results = [
        (comm.allgather(x), rows.ravel()),
        (comm.allgather(x[::2], stack=True, axis=1), rows[:, ::2].T),
        (comm.sendrecv(x[::2], peer, peer), rows[peer, ::2]),
        (comm.sendrecv(x, comm.rank, comm.rank), rows[comm.rank]),
        (comm.broadcast(x[:7], out=x[1:]), rows[0, :7]),
    ]
    for result, expected in results:
        assert result.dtype == fp8
        np.testing.assert_array_equal(result.view(np.uint8).get(), expected)


def test_device_index_without_cupy_gives_the_cure(comm, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(distops.cuda, "_working_cupy", distops.cuda._working_cupy.__wrapped__)
    with pytest.raises(distops.BackendUnavailable, match=r"device_index on rank.*pip install"):
        _ = comm.device_index
