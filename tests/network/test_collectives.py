"""The eight collectives on real ranks, against NumPy."""

from functools import reduce

import numpy as np
import pytest

from distops import CollectiveOperation, Network

FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
REDUCING = ("ALL_REDUCE", "REDUCE", "REDUCE_SCATTER")


def values(rank, shape):
    return np.random.default_rng(rank).normal(size=shape).astype("float32")


def expected(name, op, root, members, rank, shape):
    if rank not in members:
        return values(rank, shape)
    inputs = [values(member, shape) for member in members]

    def piece(array):
        return np.split(array, len(members))[members.index(rank)]

    if name in REDUCING:
        result = reduce(np.add, inputs) / len(inputs) if op == "avg" else reduce(FOLDS[op], inputs)
    elif name in ("BROADCAST", "SCATTER"):
        result = values(root, shape)
    else:
        result = np.concatenate([piece(x) for x in inputs] if name == "ALL_TO_ALL" else inputs)
    if name in ("REDUCE", "GATHER") and rank != root:
        return np.zeros_like(result)
    return piece(result) if name in ("SCATTER", "REDUCE_SCATTER") else result


def check_every_collective(comm, groups, root):
    cases = {
        f"{operation.name} {op}": (operation, op)
        for operation in CollectiveOperation
        for op in ([*FOLDS, "avg"] if operation.name in REDUCING else ["none"])
    }
    members = groups or list(range(comm.size))
    for declared, shapes in [((12, 2), [(12, 2)]), ((-1, -1), [(12, 3), (0, 2), (24, 1)])]:
        net = Network()
        x = net.add_input("x", "float32", declared)
        for name, (operation, op) in cases.items():
            net.mark_output(net.add_dist_collective(x, operation, op, root, groups), name=name)
        engine = net.build(comm)
        for shape in shapes:
            results = engine.run({"x": values(comm.rank, shape)})
            for name, (operation, op) in cases.items():
                want = expected(operation.name, op, root, members, comm.rank, shape)
                np.testing.assert_array_equal(results[name], want, err_msg=name, strict=True)
                inferred = want.shape if declared == shape else declared
                assert engine.outputs[name] == (np.float32, inferred)


@pytest.mark.ranks(1, 2, 3)
def test_all_ranks(comm):
    check_every_collective(comm, None, root=comm.size - 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("groups", "root"), [([2, 0], 0), ([1, 2, 0], 1), ([1], 1), ([], 0)])
def test_a_group_keeps_its_order_and_others_pass_through(comm, groups, root):
    check_every_collective(comm, groups, root)


@pytest.mark.ranks(4)
def test_rows_then_columns_of_a_mesh(comm):
    row, column = divmod(comm.rank, 2)
    net = Network()
    x = net.add_input("x", "int64", (1,))
    across = net.addDistCollective(x, "all_reduce", "sum", -1, np.array([2 * row, 2 * row + 1]), 2)
    down = net.addDistCollective(across, "all_gather", "none", -1, [column, column + 2], 2)
    down.num_ranks = 2
    net.mark_output(down, name="y")
    net.mark_output(net.addDistCollective(x, "all_reduce", "sum", -1, [0], 0), name="all")
    results = net.build(comm).run({"x": np.array([10**comm.rank])})
    assert (results["y"].tolist(), results["all"].tolist()) == ([11, 1100], [1111])


@pytest.mark.ranks(3)
def test_an_outsider_need_not_divide_evenly(comm):
    net = Network()
    joined = net.add_dist_collective(
        net.add_constant((3,), np.arange(3) + 10 * comm.rank), "all_gather", "none", -1, [0, 1]
    )
    net.mark_output(net.add_dist_collective(joined, "scatter", "none", 0, [1, 0]), name="y")
    want = [[10, 11, 12], [0, 1, 2], [20, 21, 22]][comm.rank]
    assert net.build(comm).run({})["y"].tolist() == want


def test_a_collective_runs_where_its_output_is_unused(comm):
    net = Network()
    x = net.add_input("x", "int64", ())
    total = net.add_dist_collective(x, "reduce", "sum", 0)
    net.mark_output(total if comm.rank == 0 else x, name="y")
    assert net.build(comm).run({"x": comm.rank + 5})["y"] == [11, 6][comm.rank]


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "U2", "datetime64[s]"])
def test_gathering_scalars_of_any_dtype(comm, dtype):
    net = Network()
    x = net.add_input("x", dtype, ())
    net.mark_output(net.add_dist_collective(x, "gather", "none", 1), name="y")
    everyone = np.array([0, 7]).astype(x.dtype)
    result = net.build(comm).run({"x": everyone[comm.rank, ...]})["y"]
    want = everyone if comm.rank == 1 else np.zeros_like(everyone)
    assert (result.dtype, result.shape, result.tobytes()) == (want.dtype, (2,), want.tobytes())
