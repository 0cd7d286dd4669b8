"""assert_same."""

import ml_dtypes
import numpy as np
import pytest

import distops
from distops.testing import assert_same

pytestmark = pytest.mark.ranks(3)


def complaint(comm, value):
    with pytest.raises(AssertionError) as caught:
        assert_same(comm, value)
    return str(caught.value).splitlines()


def test_equal_bits_pass_in_any_layout(comm):
    grid = np.arange(12.0).reshape(3, 4)
    gaps = np.full(32, comm.rank, np.uint8).view(np.dtype("i1,f8", align=True))
    gaps["f0"], gaps["f1"] = 1, 2
    wide = np.full(32, comm.rank, np.uint8).view(np.longdouble)
    np.add(np.ones(2, np.longdouble), 1, out=wide)
    items = [
        ("grid", [grid, np.asfortranarray(grid), grid.astype(">f8")][comm.rank]),
        ("odd", (np.nan, np.empty((0, 2)), gaps, wide, grid.astype(ml_dtypes.bfloat16))),
        ("plain", [None, "text", b"\0", 2**70, True, 1j, {}, np.array(["a", "bc"])]),
    ]
    value = dict(items[comm.rank :] + items[: comm.rank])
    assert_same(comm, value)
    assert complaint(comm, [value, comm.rank])[0] == "the ranks differ at value[1]"


def test_message_gives_the_place_the_ranks_and_the_bits(comm):
    weights = np.arange(12, dtype=np.float32).reshape(3, 4)
    if comm.rank == 1:
        weights[2, 3] = 0
    if comm.rank == 2:
        weights[1, 0] = np.nextafter(np.float32(4), np.float32(5))
    assert complaint(comm, {"a": 1, "w": [weights], "z": comm.rank}) == [
        "the ranks differ at value['w'][0][1, 0] (2 of 12 elements differ)",
        "  ranks 0 and 1: 4.0 (0x40800000)",
        "  rank 2: 4.0000005 (0x40800001)",
        "They also differ at value['z'].",
    ]
    assert comm.allreduce(comm.rank) == 3


@pytest.mark.parametrize(
    ("usual", "odd", "place", "words"),
    [
        (0.0, -0.0, "", "the float64 -0.0 (0x8000000000000000)"),
        (np.nan, -np.nan, "", "the float64 nan (0xfff8000000000000)"),
        (1, True, "", "the bool True (0x01)"),
        ("a", "b", "", "'b'"),
        (np.zeros(2, "i4"), np.zeros(2, "f4"), "", "float32 of shape (2,)"),
        (np.zeros((2, 3)), np.zeros((3, 2)), "", "float64 of shape (3, 2)"),
        ([1, 2], (1, 2), "", "a tuple"),
        ([1, 2], [1], "[1]", "nothing"),
        ({}, {"new": [1]}, "['new']", "a list"),
    ],
)
def test_what_counts_as_a_difference(comm, usual, odd, place, words):
    first, others, own = complaint(comm, odd if comm.rank == 1 else usual)
    assert (first, own) == (f"the ranks differ at value{place}", f"  rank 1: {words}")
    assert others.startswith("  ranks 0 and 2: ")


def test_value_that_one_rank_cannot_compare_raises_on_all(comm):
    error = TypeError if comm.rank == 1 else distops.MismatchError
    with pytest.raises(error, match=r"value\[0\] is of type set"):
        assert_same(comm, [set() if comm.rank == 1 else 1])


def test_a_value_that_holds_itself_raises_on_all(comm):
    value = {"step": 3}
    if comm.rank == 0:
        value["self"] = value
    error = distops.MismatchError if comm.rank else ValueError
    with pytest.raises(error, match=r"value\['self'\] is value, so that dict holds itself"):
        assert_same(comm, value)
    assert_same(comm, "usable")
