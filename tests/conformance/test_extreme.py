"""comm.reduce_extreme against NumPy on the whole tensor."""

import itertools

import numpy as np
import pytest
from support.collectives import assert_usable
from support.inputs import LAYOUTS, NUMPY_DTYPES, awkward, piece, values

from distops import MismatchError, ReduceExtremeOperation, ReduceOperation
from distops.comm import extreme

pytestmark = [pytest.mark.any_order, pytest.mark.ranks(1, 2, 3)]

ORDERED = [name for name in NUMPY_DTYPES if "complex" not in name]


def assert_extremes(comm, mine, whole, dim):
    for name, search in (("min", np.argmin), ("max", np.argmax)):
        wanted = search(whole, dim, keepdims=True)
        best, indices = comm.reduce_extreme(mine, dim, name)
        for found in (indices, comm.reduce_extreme(mine, dim, f"arg{name}")):
            np.testing.assert_array_equal(found, wanted.squeeze(dim).astype("int64"), strict=True)
        assert (best.dtype, best.shape) == (whole.dtype, indices.shape)
        assert best.tobytes() == np.take_along_axis(whole, wanted, dim).tobytes()


@pytest.mark.long_on_gpus
def test_every_dtype_dim_and_layout(comm):
    layouts = itertools.cycle(LAYOUTS[comm.rank :])
    for seed, (dtype, dim) in enumerate(itertools.product(ORDERED, [0, 1, 2, -1, -3])):
        whole = values((4, 3, 37), dtype, seed)
        assert_extremes(comm, next(layouts)(piece(comm, whole, dim, seed)), whole, dim)


def test_limits_nans_and_ties_with_the_two_zeros_among_them(comm):
    for seed, dtype in enumerate(ORDERED):
        whole = np.stack(awkward(7, 300, dtype, seed))
        assert_extremes(comm, piece(comm, whole, 0, seed), whole, 0)


def test_ties_and_nans_go_to_the_first_rank_that_has_one(comm):
    mine = np.array([[1.0, 5, 5], [np.nan, 0, np.nan] if comm.rank else [9, 0, 0]])
    best, indices = comm.reduce_extreme(mine, 1, ReduceExtremeOperation.kMAX)
    np.testing.assert_array_equal(best, [5, np.nan if comm.size > 1 else 9])
    assert indices.tolist() == [1, 3 if comm.size > 1 else 0]


@pytest.mark.parametrize(("dtype", "worst"), [("int8", -128), ("float32", -np.inf)])
def test_an_empty_piece_never_wins(comm, dtype, worst):
    for holder in range(comm.size):
        mine = np.full(2 * (comm.rank == holder), worst, dtype)
        best, index = comm.reduce_extreme(mine, 0, "max")
        assert (type(best), best, type(index), index) == (np.dtype(dtype).type, worst, np.int64, 0)


@pytest.mark.long_on_gpus
@pytest.mark.parametrize("shape", [(5, 0), (3, 200_000)])
def test_results_that_are_empty_or_large(comm, shape):
    whole = values(shape, "float32")
    assert_extremes(comm, piece(comm, whole, 0, 1), whole, 0)


def test_a_piece_too_long_for_the_kernel_is_searched_in_runs(comm, monkeypatch):
    monkeypatch.setattr(extreme, "_LONGEST_RUN", 4)
    whole = values((50, 30), "int8") // 32
    assert_extremes(comm, piece(comm, whole, 1, 2), whole, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((np.ones((2, 0)), 1, "max"), ValueError, "dim 1 is empty on every rank"),
        ((np.ones(3), 1, "max"), ValueError, "dim is 1"),
        ((2.0, 0, "max"), ValueError, "0 dimensions"),
        ((np.ones(0, "complex64"), 0, "argmin"), TypeError, "no order"),
        ((np.ones(3), 0, ReduceOperation.MAX), TypeError, "ReduceExtremeOperation"),
    ],
)
def test_bad_arguments(comm, arguments, error, words):
    with pytest.raises(error, match=f"^reduce_extreme on rank {comm.rank}: .*{words}"):
        comm.reduce_extreme(*arguments)
    assert_usable(comm)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ((np.ones((5, 4)), 1, "max"), r"\(5, 4\)"),
        ((np.ones((4, 4), "int64"), 1, "max"), "int64"),
        ((np.ones((4, 4)), 0, "max"), "dim=0"),
        ((np.ones((4, 4)), 1, "argmax"), "ARGMAX"),
    ],
)
def test_ranks_that_differ_all_raise(comm, odd, words):
    with pytest.raises(MismatchError, match=f"rank 1: reduce_extreme.*{words}.*test_extreme.py"):
        comm.reduce_extreme(*(odd if comm.rank == 1 else (np.ones((4, 4)), -1, "max")))
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_one_rank_with_a_bad_argument_is_quoted(comm):
    with pytest.raises(ValueError if comm.rank else MismatchError, match="dim is 7"):
        comm.reduce_extreme(np.ones(3), 7 * comm.rank, "max")
    assert_usable(comm)
