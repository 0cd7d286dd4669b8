"""Several hosts without `exact_order`: float SUM and AVG may round differently, and no more."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import oracle
from support.collectives import assert_result, assert_usable, collectives, reductions
from support.inputs import NUMPY_DTYPES, awkward, every_rank, layouts

import distops
from distops.testing import assert_same

pytestmark = [pytest.mark.any_order, pytest.mark.hosts("abab", "aaab", "abc")]

FLOATS = ("float16", ml_dtypes.bfloat16, "float32", "float64")
LONG = (16 << 10) + 1  # too many float32s to travel with the ranks' agreement


def sums(comm, op):
    return [call for call in reductions(comm, op) if call.name != "scan"]


def part_of(comm, call, whole):
    """Return what `call` gives this rank of a reduction's whole result."""
    if call.name == "reduce_scatter":
        return oracle.cut(whole, comm.size)[comm.rank]
    return whole if call.options.get("root", comm.rank) == comm.rank else None


@pytest.mark.host_only("no array moves")
@pytest.mark.hosts("abab", "aaab", "baaa", "abba", "abc", "aaa")
def test_local_rank_and_size_count_the_members_on_this_host(comm, site):
    def assert_local(communicator):
        here = [r for r in communicator.world_ranks if site.hosts[r] == site.hosts[comm.rank]]
        assert communicator.local_size == len(here)
        assert communicator.local_rank == here.index(comm.rank)

    assert_local(comm)
    assert comm.transport == site.transport
    for members in (range(comm.size)[::-1], [2, 0], [1, 2]):
        if comm.rank in members:
            with comm.group(members) as group:
                assert_local(group)
                assert_usable(group)


@pytest.mark.host_only("on GPUs the order is NCCL's")
@pytest.mark.hosts("aabb", "abab", "baaa", "abb")
def test_each_host_sums_its_own_ranks_first(comm, site):
    for dtype in ("float32", "float64", "complex64"):
        inputs = every_rank(comm.size, 301, dtype)
        placed = list(zip(site.hosts, inputs, strict=True))
        parts = [oracle.fold([x for at, x in placed if at == host]) for host in "ab"]
        total = oracle.fold(parts)
        assert total.tobytes() != oracle.fold(inputs).tobytes()
        for call in sums(comm, "sum"):
            assert_result(call(comm, inputs[comm.rank]), part_of(comm, call, total), call)


@pytest.mark.parametrize("op", ["sum", "avg"])
def test_the_error_is_that_of_some_order_of_wide_additions_and_one_rounding(comm, op):
    for dtype in FLOATS:
        narrow = ml_dtypes.finfo(dtype)
        wide = np.finfo("float64" if dtype == "float64" else "float32")
        for length in (1, LONG, 20_003):
            inputs = every_rank(comm.size, length, dtype)
            terms = np.stack(inputs, axis=1).astype("float64")
            count = comm.size if op == "avg" else 1
            exact = np.array([math.fsum(row) for row in terms.tolist()]) / count
            bound = comm.size * float(wide.eps) * abs(terms).sum(axis=1) / count
            bound += float(narrow.eps) / 2 * abs(exact) + float(narrow.smallest_subnormal)
            for call in sums(comm, op):
                result, wanted = call(comm, inputs[comm.rank]), part_of(comm, call, exact)
                if wanted is None:
                    assert result is None
                    continue
                assert (result.dtype, result.shape) == (dtype, wanted.shape)
                error = abs(result.astype("float64") - wanted)
                assert (error <= part_of(comm, call, bound)).all(), f"{call} {dtype} {length}"


@pytest.mark.long_on_gpus
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_every_rank_and_run_gets_the_same_bits_in_any_layout(comm, site, op):
    cases = [every_rank(comm.size, n, dtype) for dtype in FLOATS for n in (5, 70_001)]
    cases += [awkward(comm.size, 301, dtype) for dtype in FLOATS]
    cases += [every_rank(comm.size, 700_001)]
    mine, calls = [inputs[comm.rank] for inputs in cases], sums(comm, op)
    first = [[call(comm, x) for x in mine] for call in calls]
    assert_same(comm, first[0])
    comm.close()
    with distops.init(timeout=comm.timeout) as fresh:
        again = comm.wrap(fresh) if site.on_gpu else fresh
        for how, layout in layouts(again):
            for call, results in zip(calls, first, strict=True):
                for x, result in zip(mine, results, strict=True):
                    assert_result(call(again, layout(x)), result, f"{call} {x.dtype} {how}")


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.long_on_gpus
def test_small_integers_held_as_floats_are_exact(comm, op):
    for dtype in (*FLOATS, "complex64"):
        for shape in ((0,), (1,), (7, LONG), (300_001,)):
            # Large enough that 16-bit floats would round a host's part of the sum.
            inputs = [x.astype(dtype) for x in every_rank(comm.size, shape, "uint8")]
            for call in sums(comm, op):
                x, expected = inputs[comm.rank].copy(), call.expect(inputs)
                assert_result(call(comm, x), expected, f"{call} {dtype} {shape}")
                assert_result(x, inputs[comm.rank])
            assert comm.allreduce(x, op, out=x) is x
            assert_result(x, oracle.fold(inputs, op), f"in place {dtype} {shape}")


def test_every_root_and_uneven_pieces(comm):
    inputs = [x.astype("float32") for x in every_rank(comm.size, (15, LONG), "int16")]
    x, total = inputs[comm.rank], oracle.fold(inputs)
    for root in range(comm.size):
        assert_result(comm.reduce(x, root=root), total if comm.rank == root else None, root)
        counts = np.roll([0, 15 - 4 * (comm.size - 2), *[4] * (comm.size - 2)], root)
        piece = oracle.cut(total, comm.size, 0, counts)[comm.rank]
        assert_result(comm.reduce_scatter(x, counts=counts), piece, counts)


def test_negative_zero_denormals_and_a_sum_that_overflows_16_bits_on_the_way(comm):
    for times in (1, LONG):
        x = np.array([-0.0, 2.0**-149] * times, "float32")
        total = np.array([-0.0, comm.size * 2.0**-149] * times, "float32")
        assert_result(comm.allreduce(x), total)
        x = np.full(times, 60000, "float16")
        assert_result(comm.allreduce(x, "avg"), x)


@pytest.mark.long_on_gpus
def test_all_else_is_still_the_fold_in_rank_order(comm):
    for dtype in NUMPY_DTYPES:
        inputs = awkward(comm.size, LONG, dtype)
        for op in oracle.operations(dtype):
            may_differ = op in ("sum", "avg") and np.dtype(dtype).kind in "fc"
            for call in reductions(comm, op):
                if call.name == "scan" or not may_differ:
                    result = call(comm, inputs[comm.rank])
                    assert_result(result, call.expect(inputs), f"{call} {dtype}", any_nan=True)


def test_a_mismatch_leaves_out_untouched(comm):
    for odd_rank in range(comm.size):
        for length in (4, 100_000):
            for name in ("allreduce", "reduce"):
                out = np.full(length + (comm.rank == odd_rank), 7, "float32")
                with pytest.raises(distops.MismatchError, match=str(length + 1)):
                    getattr(comm, name)(np.ones_like(out), out=out)
                assert (out == 7).all()
    assert_usable(comm)


@pytest.mark.gpus_on("aba")
def test_groups_and_structures(comm):
    inputs = [x.astype("float32") for x in every_rank(comm.size, LONG, "int16")]
    tree = comm.allreduce({"w": inputs[comm.rank], "loss": comm.rank + 0.5}, "avg")
    assert_result(tree["w"], oracle.fold(inputs, "avg"))
    assert tree["loss"] == comm.size / 2
    for members in ([2, 0], [comm.size - 1, 0, 1]):
        if comm.rank in members:
            with comm.group(members) as group:
                for call in collectives(group):
                    expected = call.expect([inputs[member] for member in members])
                    assert_result(call(group, inputs[comm.rank]), expected, f"{call} {members}")
