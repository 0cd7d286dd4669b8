"""comm.reduce_exact against fractions, on the whole of what the ranks hold."""

import itertools
import math
import signal
from fractions import Fraction

import numpy as np
import pytest
from support import exact, inputs, kernel_oracle
from support.collectives import assert_usable
from support.float_mode import odd_float_mode
from support.inputs import piece
from support.oracle import assert_same_bits

from distops import MismatchError, PeerLostError, ReduceOperation, _core

pytestmark = [pytest.mark.any_order, pytest.mark.ranks(1, 3)]

OPS = ("sum", "avg")


def reduce(comm, *arguments, **options):
    return np.asarray(comm.reduce_exact(*arguments, **options))


@pytest.mark.ranks(1, 2, 3, 4, 5, 6, 7)
def test_any_cut_on_any_instruction_sets_gives_the_same_bits(comm, use_engine):
    rng, sets = np.random.default_rng(0), itertools.cycle(_core.instruction_sets())
    layouts = itertools.cycle(inputs.LAYOUTS[comm.rank % 4 : 4] + inputs.LAYOUTS[5:])
    cases = (((12, 3, 13), 0), ((5, 37), -1), ((2, 3, 11), 1), ((9, 70), None))
    for seed, (dtype, op, (shape, dim)) in enumerate(itertools.product(exact.DTYPES, OPS, cases)):
        use_engine([next(sets) for _ in range(comm.size + 1)][comm.rank], 1)
        whole, expected = exact.volumes(rng, shape, dim, dtype, op, distinct=12)
        mine = next(layouts)(piece(comm, whole, dim or 0, seed))
        assert_same_bits(reduce(comm, mine, dim, op), expected, (dtype, op, shape))


@pytest.mark.long_on_gpus
@pytest.mark.ranks(1, 2, 3, 7)
@pytest.mark.parametrize(
    ("dtype", "op", "shape", "dim"),
    [
        ("float32", "avg", (6, 70_001), 0),
        ("complex128", "sum", (7, 5, 41, 29), 1),
        ("float16", "sum", (3, 20_011, 4), 2),
    ],
)
def test_more_results_than_one_exchange_takes(comm, dtype, op, shape, dim):
    whole, expected = exact.volumes(np.random.default_rng(1), shape, dim, dtype, op)
    mine = inputs.LAYOUTS[comm.rank](piece(comm, whole, dim, 3))
    assert_same_bits(reduce(comm, mine, dim, op), expected)


def test_a_long_sum(comm):
    whole = np.random.default_rng(2).standard_normal(50_001)
    whole -= whole.mean()
    assert reduce(comm, piece(comm, whole, 0, 4)) == math.fsum(whole)


@pytest.mark.parametrize("op", OPS)
def test_integers_are_reduced_as_on_one_rank(comm, op):
    for seed, dtype in enumerate(inputs.NUMPY_DTYPES[op == "avg" : 9]):
        whole = inputs.values((7, 9000 if dtype == "int32" else 20), dtype, seed)
        mine = piece(comm, whole, 0, seed)
        assert_same_bits(reduce(comm, mine, 0, op), kernel_oracle.reduce(whole, op, 0), dtype)


def test_an_empty_piece_changes_no_zero(comm):
    for holder in range(comm.size):
        mine = np.full((2 * (comm.rank == holder), 3), -0.0)
        assert_same_bits(reduce(comm, mine, 0), np.full(3, -0.0))


@pytest.mark.parametrize("dtype", ["float32", "int8", "complex128"])
def test_nothing_on_any_rank_gives_the_empty_value(comm, dtype):
    nothing = np.ones((0, 3), dtype)
    assert_same_bits(reduce(comm, nothing, 0), np.zeros(3, dtype))
    mean = np.full(3, -128 if dtype == "int8" else np.nan, dtype)
    assert_same_bits(reduce(comm, nothing, 0, "avg"), mean)
    assert_same_bits(reduce(comm, nothing, 1), np.zeros(0, dtype))


@pytest.mark.parametrize("width", [3, 9001])
def test_nested_inputs_of_their_own_lengths_and_dtypes(comm, width):
    rng, x, expected = np.random.default_rng(5), {"none": None}, {}
    forms = [((5, width), "float32"), ((3, 2, 2), "float64"), ((9, 0), "float32")]
    forms += [((4,), "float32"), ((12, 2, width), "float32")]
    for name, (shape, dtype) in enumerate(forms):
        whole, expected[name] = exact.volumes(rng, shape, 0, dtype, "avg")
        x[name] = piece(comm, whole, 0, name)
    out = {name: inputs.column(np.zeros_like(each)) for name, each in expected.items()}
    out["none"] = None
    assert comm.reduce_exact(x, 0, "avg", out=out) is out
    for results in (out, comm.reduce_exact(x, 0, "avg")):
        assert results.pop("none") is None
        for name, result in results.items():
            assert_same_bits(np.asarray(result), expected[name], name)


@pytest.mark.parametrize("layout", inputs.WRITABLE_LAYOUTS)
def test_out_may_have_any_layout_or_lie_in_the_input(comm, layout):
    whole, expected = exact.volumes(np.random.default_rng(6), (2 * comm.size, 50), 0, "f8", "sum")
    mine = layout(whole[comm.rank :: comm.size])
    out = mine[1]
    assert comm.reduce_exact(mine, 0, out=out) is out
    assert_same_bits(np.array(out, "f8"), expected)


def test_in_the_background(comm):
    whole, expected = exact.volumes(np.random.default_rng(7), (9, 5000), 0, "float32", "sum")
    future = comm.submit(comm.reduce_exact, piece(comm, whole, 0, 1), 0)
    assert_usable(comm)
    assert_same_bits(future.result(), expected)


@pytest.mark.host_only("these are no arrays")
@pytest.mark.ranks(3)
def test_numbers(comm):
    def each(*numbers, op="sum"):
        result = comm.reduce_exact(numbers[comm.rank % 3] if comm.rank < 3 else 0, op=op)
        return type(result), result

    assert each(1e100, 0.1, -1e100) == (float, 0.1)
    assert each(2**60 + 1, 0.5, -(2**60)) == (float, 1.5)
    assert each(2**62, 2**62, 2**62) == (int, 3 * 2**62)
    assert each(True, True, False) == (int, 2)
    mean = float(sum(map(Fraction, (0.1, 0.2, 0.3))) / comm.size)
    assert each(0.1, 0.2, 0.3, op="avg") == (float, mean)
    mine = np.float32([1e30, 1, -1e30, 0][comm.rank])
    totals = comm.reduce_exact({"scalar": mine, "array": np.full(2, mine), "steps": 1})
    assert {name: (type(total), total) for name, total in totals.items()} == {
        "scalar": (np.float32, 1),
        "array": (np.float32, 2),
        "steps": (int, comm.size),
    }


@pytest.mark.host_only("a GPU has no float mode")
def test_one_ranks_float_mode_changes_nothing(comm):
    whole, expected = exact.volumes(np.random.default_rng(8), (7, 60), 0, "float32", "avg", 60)
    mine = piece(comm, whole, 0, 2)
    if comm.rank:
        result = comm.reduce_exact(mine, 0, "avg")
    else:
        with odd_float_mode():
            result = comm.reduce_exact(mine, 0, "avg")
    assert_same_bits(result, expected)


@pytest.mark.only_on("shm", "fabric")
@pytest.mark.ranks(1, 2)
def test_a_signal_ends_a_long_call_on_all_ranks(comm):
    """Between batches that are so short that no wait would see it."""
    endless, out = np.broadcast_to(np.float32(1), (512, 2**24)), np.zeros(2**24, "float32")
    group = comm.group(range(comm.size))
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(PeerLostError if comm.rank else KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0 if comm.rank else 0.05)
            group.reduce_exact(endless, 0, out=out)
    finally:
        signal.signal(signal.SIGVTALRM, usual)
    assert out[-1] == 0
    assert_usable(comm)


@pytest.mark.only_on("fabric", "hosts")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("buried", [0, 1e300])
def test_what_travels_does_not_grow_with_the_length(comm, buried):
    counts, sent = comm._open().network.counts, []
    for length in (100, 100_000):
        mine = inputs.values((length, 4), "float64", comm.rank)
        mine[:2] = np.array([[buried], [buried / 2**200]]) * (-1) ** comm.rank
        before = counts()[2]
        comm.reduce_exact(mine, 0)
        sent.append(counts()[2] - before)
    assert sent[0] == sent[1]
    assert (sent[0] > 1000) == bool(buried)  # only digits take so much


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((np.ones(3), 1), ValueError, "dim is 1, but x has 1 dimensions"),
        (({"w": np.ones(3), "loss": 0.5}, 0), ValueError, r"x\['loss'\] has 0 dimensions"),
        ((np.ones(3), (0,)), TypeError, r"dim is \(0,\), but it must be an integer"),
        ((np.ones(3), "avg"), TypeError, "dim is 'avg'"),
        ((np.ones(3), 0, "max"), ValueError, "op is 'max', but an exact reduction is a SUM or"),
        ((np.ones(3), ReduceOperation.SUM), TypeError, "dim is SUM, which is no axis"),
        ((np.ones(3), 0, "total"), ValueError, "op is 'total', but an exact reduction"),
        ((np.ones(3), 0, np.add), ValueError, "an exact reduction is a SUM or"),
        ((np.ones(3, bool), 0, "avg"), TypeError, "no AVG"),
        ((np.array(["a"]),), TypeError, "arithmetic does not take"),
    ],
)
def test_bad_arguments(comm, arguments, error, words):
    with pytest.raises(error, match=f"^reduce_exact on rank {comm.rank}: .*{words}"):
        comm.reduce_exact(*arguments)
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_ranks_that_differ_all_raise_and_nothing_is_written(comm):
    for odd, words in [
        ((np.ones((5, 4)), 1), r"\(5, 4\)"),
        ((np.ones((4, 4), "float32"), 1), "float32"),
        ((np.ones((4, 4)), 0), "dim=0"),
        ((np.ones((4, 4)), 1, "avg"), "AVG"),
    ]:
        x, *arguments = odd if comm.rank == 1 else (np.ones((4, 4)), -1)
        out = np.zeros(len(x), x.dtype)
        with pytest.raises(MismatchError, match=f"rank 1: reduce_exact.*{words}.*test_exact.py"):
            comm.reduce_exact(x, *arguments, out=out)
        assert not out.any()
    with pytest.raises(ValueError if comm.rank == 1 else MismatchError, match="dim is 7"):
        comm.reduce_exact(np.ones(3), 7 * (comm.rank == 1))
    assert_usable(comm)
