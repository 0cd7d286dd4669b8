"""Ranks that make different calls all raise, write nothing and carry on."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.collectives import assert_usable, collectives
from support.inputs import layouts

from distops import MismatchError

pytestmark = pytest.mark.any_order


def f4(*shape):
    return np.ones(shape, np.float32)


def call(name, *args, **options):
    return name, args, options


# What the other ranks call, what one rank calls, and words that the message must hold.
DIFFERENCES = [
    (call("allreduce", f4(1000)), call("allreduce", f4(999)), "1000 999"),
    (call("allreduce", f4(1)), call("allreduce", f4(400_000)), "400000"),
    (call("allreduce", f4(400_001)), call("allreduce", f4(400_000)), "400000 400001"),
    (call("allreduce", f4(4)), call("allreduce", np.ones(4, "int32")), "float32 int32"),
    (call("allreduce", np.ones(4, "uint8")), call("allreduce", np.ones(4, "int8")), "uint8"),
    (call("allreduce", f4(2, 3)), call("allreduce", f4(3, 2)), ""),
    (call("allreduce", f4(6)), call("allreduce", f4(6, 1)), ""),
    (call("allreduce", f4()), call("allreduce", f4(1)), ""),
    (call("allreduce", f4(0, 4)), call("allreduce", f4(0, 5)), ""),
    (call("allreduce", f4(4), "sum"), call("allreduce", f4(4), "max"), "sum max"),
    (call("allreduce", f4(4), "sum"), call("allreduce", f4(4), "avg"), "sum avg"),
    (call("allreduce", 1, "sum"), call("allreduce", 1, "min"), "sum min"),
    (call("allreduce", np.ones((), "int64")), call("allreduce", np.ones(())), "int64 float64"),
    (call("reduce", f4(4), root=0), call("reduce", f4(4), root=2), "root"),
    (call("gather", f4(4), root=0), call("gather", f4(4), root=2), "root"),
    (call("broadcast", f4(4), root=0), call("broadcast", f4(4), root=2), "root"),
    (call("scatter", f4(6), root=0), call("scatter", f4(6), root=2), "root"),
    (call("broadcast_object", 1, root=0), call("broadcast_object", 1, root=2), "root"),
    (call("scan", f4(4)), call("scan", f4(4), exclusive=True), "exclusive"),
    (call("scan", f4(4)), call("scan", f4(5)), ""),
    (call("allgather", f4(2, 4)), call("allgather", f4(2, 5)), ""),
    (call("allgather", f4(0, 4)), call("allgather", f4(0, 5)), ""),
    (call("allgather", f4(4)), call("allgather", f4(4, 1)), ""),
    (call("allgather", f4(4)), call("allgather", np.ones(4, "int32")), "int32"),
    (call("allgather", np.ones(4, "U1")), call("allgather", np.ones(4, "S4")), ""),
    (call("allgather", np.ones(4, "M8[s]")), call("allgather", np.ones(4, "M8[ms]")), ""),
    (call("allgather", np.ones(4, "i4,i2")), call("allgather", np.ones(4, "i2,i4")), ""),
    (call("allgather", f4(2, 2)), call("allgather", f4(2, 2), axis=1), "axis"),
    (call("allgather", f4(2)), call("allgather", f4(2), stack=True), "stack"),
    (call("allgather", f4(2), stack=True), call("allgather", f4(3), stack=True), ""),
    (call("gather", f4(2, 4)), call("gather", f4(2, 5)), ""),
    (call("reduce_scatter", f4(6)), call("reduce_scatter", f4(9)), ""),
    (call("reduce_scatter", f4(3, 3)), call("reduce_scatter", f4(3, 3), axis=1), "axis"),
    (call("reduce_scatter", f4(6)), call("reduce_scatter", f4(6), counts=[1, 2, 3]), "counts"),
    (call("alltoall", f4(3, 4)), call("alltoall", f4(3, 5)), ""),
    (call("alltoall", f4(3)), call("alltoall", np.ones(3, "int32")), "int32"),
    (call("allreduce", [f4(2), f4(3)]), call("allreduce", [f4(3), f4(2)]), ""),
    (call("allreduce", [f4(2), f4(2)]), call("allreduce", [f4(2)]), ""),
    (call("allreduce", [f4(2), [f4(2)]]), call("allreduce", [[f4(2)], f4(2)]), ""),
    (call("allreduce", f4(2)), call("allreduce", [f4(2)]), ""),
    (call("allreduce", {"bias": f4(2)}), call("allreduce", {"gain": f4(2)}), "bias gain"),
    (call("allreduce", {1: f4(2)}), call("allreduce", {"1": f4(2)}), ""),
    (call("allreduce", [f4(2)]), call("allreduce", {0: f4(2)}), ""),
]


@pytest.mark.ranks(3)
def test_any_difference_raises_on_every_rank(comm):
    for number, (usual, odd, words) in enumerate(DIFFERENCES):
        for odd_rank in range(comm.size):
            name, (x, *args), options = odd if comm.rank == odd_rank else usual
            for how, layout in layouts(comm):
                case = f"difference {number} on rank {odd_rank}, {how}"
                with pytest.raises(MismatchError) as caught:
                    getattr(comm, name)(layout(x) if type(x) is np.ndarray else x, *args, **options)
                    pytest.fail(f"{case} went unnoticed")
                for word in (name, *words.split()):
                    assert word in str(caught.value).lower(), f"{case}: {caught.value}"
                assert_usable(comm)


@pytest.mark.long_on_gpus
@pytest.mark.ranks(2)
def test_every_pair_of_different_collectives(comm):
    calls = [call(each.name, f4(4), **each.options) for each in collectives(comm)]
    calls += [call("barrier"), call("allgather_object", 1), call("broadcast_object", 1)]
    for first in calls:
        for second in calls:
            if first[0] != second[0]:
                name, args, options = second if comm.rank else first
                with pytest.raises(MismatchError) as caught:
                    getattr(comm, name)(*args, **options)
                assert re.search(rf"\b{first[0]}\b", str(caught.value))
                assert re.search(rf"\b{second[0]}\b", str(caught.value))
                assert_usable(comm)


@pytest.mark.ranks(3)
def test_the_message_gives_each_ranks_call_with_its_file_and_line(comm):
    calls = [
        lambda x: comm.allreduce(x),
        lambda x: comm.allgather(x),
        lambda x: comm.reduce([x], root=1),
    ]
    for _, layout in layouts(comm):
        with pytest.raises(MismatchError) as caught:
            calls[comm.rank](layout(f4(4)))
        for rank, name in enumerate(("allreduce", "allgather", "reduce")):
            place = rf"{Path(__file__).name}(:|\W+line ){calls[rank].__code__.co_firstlineno}\b"
            assert re.search(rf"(?s)rank {rank}\b.*\b{name}\b", str(caught.value))
            assert re.search(rf"(?s)rank {rank}\b.*{place}", str(caught.value))


@pytest.mark.ranks(2, 7)
def test_out_is_untouched(comm):
    for length in (comm.size, 1000 * comm.size, 50_000 * comm.size):
        usual = [f4(length)] * comm.size
        dtype = "int32" if comm.rank == comm.size - 1 else "float32"
        for each in collectives(comm):
            expected = each.expect(usual)
            if each.name in ("broadcast", "scatter"):  # only the root's dtype counts
                each = each._replace(options={"root": int(comm.rank > 0)})
            for how, layout in layouts(comm):
                out = layout(np.full(length if expected is None else expected.shape, 7, dtype))
                with pytest.raises(MismatchError):
                    each(comm, layout(np.ones(length, dtype)), out=out)
                assert (out == 7).all(), f"{each} {length} {how}"
    assert_usable(comm)


@pytest.mark.ranks(2)
def test_a_difference_in_the_last_leaf_leaves_the_first_untouched(comm):
    x = [f4(300_000), np.ones(3 + comm.rank, "int8")]
    with pytest.raises(MismatchError):
        comm.allreduce(x, out=x)
    assert (x[0] == 1).all()
