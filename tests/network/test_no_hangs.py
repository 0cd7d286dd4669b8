"""Ranks that disagree or fail: every rank that would wait raises, and the job goes on."""

from unittest.mock import Mock

import numpy as np
import pytest

from distops import CollectiveOperation, MismatchError, Network
from distops.network.ops import elementwise


def sums(*groups, dtype="int64", shape=(-1,)):
    """Return a chain of all-reduces, one over each of `groups`."""
    net = Network()
    tensor = net.add_input("x", dtype, shape)
    for members in groups:
        tensor = net.add_dist_collective(tensor, "all_reduce", "sum", -1, members)
    net.mark_output(tensor, name="y")
    return net


def single(operation="reduce", op="sum", root=0, groups=None, dtype="int64", shape=(4,), size=None):
    net = Network()
    layer = net.add_dist_collective(net.add_input("x", dtype, shape), operation, op, root, groups)
    layer.num_ranks = size
    net.mark_output(layer, name="y")
    return net


def assert_usable(comm):
    assert comm.allgather(comm.rank).tolist() == list(range(comm.size))


@pytest.mark.parametrize(
    "change",
    [
        {"operation": "all_reduce"},
        {"op": "max"},
        {"root": 1},
        {"groups": [1, 0]},
        {"dtype": "float64"},
        {"shape": (5,)},
        {"shape": (4, 1)},
    ],
    ids=str,
)
def test_build_lists_collectives_that_differ(comm, change):
    listed = r"rank 0: REDUCE SUM root=0 .*test_no_hangs.py:\d+\n  rank 1: .*test_no_hangs.py:\d+"
    with pytest.raises(MismatchError, match=listed):
        single(**change if comm.rank else {}).build(comm)
    assert_usable(comm)


def test_build_allows_differences_that_do_not_matter(comm):
    # An ignored root, two spellings of all ranks, and a length that only one rank fixes.
    net = single(
        "all_reduce", "sum", comm.rank, [None, [0, 1]][comm.rank], shape=(2 - 3 * comm.rank,)
    )
    assert net.build(comm).run({"x": np.array([1, 10]) << comm.rank})["y"].tolist() == [3, 30]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "by_rank",
    [
        [[None], [None], [None, None]],
        [[[0, 1]], [], []],
        [[[0, 1], None], [None, [0, 1]], [None]],
        [[[0, 1], [0, 2]], [[1, 2], [0, 1]], [[0, 2], [1, 2]]],
    ],
    ids=["one more", "absent member", "swapped", "cycle"],
)
def test_build_finds_deadlocks(comm, by_rank):
    with pytest.raises(MismatchError, match=r"(?s)would deadlock.*rank 0: .*rank 1: .*rank 2: "):
        sums(*by_rank[comm.rank]).build(comm)
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_ranks_need_only_their_own_groups_layers(comm):
    groups = [members for members in ([1, 2], [0, 2], [0, 1]) if comm.rank in members]
    result = sums(*groups).build(comm).run({"x": np.array([10**comm.rank])})["y"]
    assert result.tolist() == [[221], [221], [111]][comm.rank]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 3}, "num_ranks is 3, but the group"),
        ({"root": 2}, "root is 2, but the communicator has size 2"),
        ({"groups": [0, 2]}, "but the communicator has size 2"),
        ({"operation": "reduce_scatter", "shape": (3,)}, "divide evenly among 2 ranks"),
    ],
)
def test_one_ranks_build_error_reaches_the_others(comm, change, message):
    net = single(**change if comm.rank else {})
    with pytest.raises([MismatchError, ValueError][comm.rank], match=rf"hangs.py:\d+.*{message}"):
        net.build(comm)
    assert_usable(comm)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("culprit", range(4))
@pytest.mark.parametrize(
    "groups",
    [[None, None], [[0, 1], [2, 3], [0, 2], [1, 3], [0, 1]], [[3, 2], [2, 1], [1, 0], None]],
    ids=["all", "mesh", "relay"],
)
def test_one_ranks_bad_input_stops_all_who_depend_on_it(comm, groups, culprit):
    engine = sums(*groups).build(comm)
    x, out = np.array([10**comm.rank]), np.array([-1])
    want = engine.run({"x": x})["y"]
    guilty = comm.rank == culprit
    with pytest.raises(TypeError if guilty else MismatchError, match="has dtype float64") as caught:
        engine.run({"x": x / 2 if guilty else x}, out={"y": out})
    assert f"rank {culprit}" in str(caught.value)
    assert str(caught.value).startswith(f"engine.run on rank {comm.rank}")
    assert out.tolist() == [-1]
    np.testing.assert_array_equal(engine.run({"x": x})["y"], want)
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_a_rank_that_waits_for_nobody_finishes(comm):
    engine = sums([0, 1]).build(comm)
    if comm.rank == 2:
        assert engine.run({"x": np.array([5])})["y"].tolist() == [5]
    else:
        with pytest.raises([ValueError, MismatchError][comm.rank], match="is missing"):
            engine.run({"x": np.array([5])} if comm.rank else {})
    assert_usable(comm)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("operation", CollectiveOperation)
def test_dynamic_lengths_that_differ_are_a_mismatch(comm, operation):
    op = "sum" if "REDUCE" in operation.name else "none"
    engine = single(operation, op, shape=(-1,)).build(comm)
    length = [6, 3, 9][comm.rank]  # the total is what three of the root's would give
    with pytest.raises(MismatchError, match=rf"hangs.py:\d+.*this one has int64 \({length},\)"):
        engine.run({"x": np.arange(length)})
    assert_usable(comm)


@pytest.mark.ranks(3)
def test_a_mismatch_in_one_group_releases_the_next(comm):
    engine = sums([0, 1], [1, 2]).build(comm)
    with pytest.raises(MismatchError):
        engine.run({"x": np.arange(2 if comm.rank else 3)})
    assert engine.run({"x": np.array([10**comm.rank])})["y"] == [11, 111, 111][comm.rank]


def test_a_dynamic_length_must_divide_evenly(comm):
    engine = single("scatter", "none", shape=(-1,)).build(comm)
    with pytest.raises([MismatchError, ValueError][comm.rank], match=r"divide evenly.*\(5,\)"):
        engine.run({"x": np.arange(4 + comm.rank)})
    assert engine.run({"x": np.arange(2)})["y"].tolist() == [comm.rank]


def test_a_failure_in_the_layers_fused_to_an_all_reduce_keeps_the_ranks_in_step(comm, monkeypatch):
    net = Network()
    x = net.add_input("x", "int64", (1,))
    residual = net.add_elementwise(net.add_dist_collective(x, "all_reduce", "sum"), x, "sum")
    net.mark_output(net.add_dist_collective(residual, "all_reduce", "sum"), name="y")
    engine, inputs = net.build(comm), {"x": np.array([10**comm.rank])}
    assert "then fused" in str(engine)
    with monkeypatch.context() as patch:
        if comm.rank:
            patch.setattr(elementwise, "elementwise", Mock(side_effect=MemoryError("no room")))
        with pytest.raises([MismatchError, MemoryError][comm.rank], match="no room"):
            engine.run(inputs)
    assert engine.run(inputs)["y"].tolist() == [33]
