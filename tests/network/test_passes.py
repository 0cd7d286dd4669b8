"""Each pass as a pure function, with no ranks."""

import random

import numpy as np
import pytest
from support.plans import plan_of

from distops import Network
from distops.network.deadlock import check_exchanges, exchanges
from distops.network.passes.buffers import reuse_buffers
from distops.network.passes.dead import drop_dead_layers
from distops.network.passes.fold import fold_constants
from distops.network.passes.fuse import fuse_pointwise
from distops.network.passes.merge import merge_collectives

WEIGHTS = np.arange(400, dtype="float32").reshape(20, 20)


def start(shape=(20, 20), dtype="float32"):
    net = Network()
    return net, net.add_input("x", dtype, shape)


def finish(net, *outputs, rank=0, size=1):
    for at, tensor in enumerate(outputs):
        net.mark_output(tensor, f"y{at}")
    return plan_of(net, rank, size)


def steps(plan):
    return [str(step.op).replace(" groups=[0]", "") for step in plan.steps]


def kinds(plan):
    return [step.op.kind for step in plan.steps]


def transposed(net, x):
    layer = net.add_shuffle(x)
    layer.first_transpose = (1, 0)
    return layer


def all_reduce(net, x, op="sum", group=None):
    return net.add_dist_collective(x, "all_reduce", op, -1, group)


def test_dead_layers_and_their_constants_go_but_collectives_stay():
    net, x = start()
    net.add_elementwise(x, net.add_constant(WEIGHTS.shape, WEIGHTS), "sum")
    net.add_unary(all_reduce(net, net.add_unary(x, "abs")), "exp")
    plan = finish(net, net.add_unary(x, "neg"))
    pruned = drop_dead_layers(plan)
    assert steps(pruned) == ["unary ABS", "ALL_REDUCE SUM", "unary NEG"]
    assert (len(pruned.constants), len(plan.constants)) == (0, 1)


def test_folding_keeps_only_the_last_result():
    net, x = start()
    w = net.add_constant(WEIGHTS.shape, WEIGHTS)
    squares = net.add_unary(net.add_elementwise(w, w, "prod"), "neg")
    plan = fold_constants(finish(net, net.add_elementwise(x, squares, "sum")), False, 0)
    assert steps(plan) == ["elementwise SUM"]
    np.testing.assert_array_equal(list(plan.constants.values()), [-(WEIGHTS**2)])


def test_views_of_weights_stay_views():
    net, x = start()
    view = transposed(net, net.add_constant(WEIGHTS.shape, WEIGHTS))
    plan = finish(net, net.add_elementwise(x, view, "sum"))
    [weights], [folded] = plan.constants.values(), fold_constants(plan, False, 0).constants.values()
    assert np.shares_memory(folded, weights)
    np.testing.assert_array_equal(folded, WEIGHTS.T)


@pytest.mark.parametrize(("growth", "left"), [(1599, 1), (1600, 0)])
def test_folding_does_not_double_weights_that_are_still_read(growth, left):
    net, x = start()
    w = net.add_constant(WEIGHTS.shape, WEIGHTS)
    y = net.add_elementwise(x, net.add_unary(transposed(net, w), "neg"), "sum")
    plan = fold_constants(finish(net, net.add_elementwise(y, w, "sum")), False, growth)
    assert kinds(plan).count("unary") == left


def test_a_fixed_shape_folds_and_a_dynamic_one_does_not():
    for rows, want in [(20, ["copy"]), (-1, ["shape", "unary"])]:
        net, x = start((rows, 20))
        plan = finish(net, net.add_unary(net.add_shape(x), "neg"))
        assert kinds(fold_constants(plan, False)) == want


def test_a_collective_of_constants_does_not_fold():
    net, _ = start()
    plan = finish(net, all_reduce(net, net.add_constant((2,), np.ones(2))))
    assert steps(fold_constants(plan, False)) == ["ALL_REDUCE SUM"]


def test_for_a_gpu_only_copies_fold():
    net, _ = start()
    w = net.add_constant(WEIGHTS.shape, WEIGHTS)
    layers = [net.add_concatenation([w, w]), net.add_unary(w, "sin"), net.add_cast(w, "float16")]
    plan = finish(net, *layers, transposed(net, w))
    assert kinds(fold_constants(plan, True)) == ["unary", "cast", "shuffle", "copy", "copy"]
    assert kinds(fold_constants(plan, False)) == ["copy"] * 4


def test_a_chain_takes_two_buffers_in_turn():
    net, x = start()
    for _ in range(6):
        x = net.add_softmax(x)
    assert list(reuse_buffers(finish(net, x)).buffers.values()) == [0, 1, 0, 1, 0]


def test_a_view_keeps_its_tensors_buffer():
    net, x = start()
    y = net.add_softmax(x)
    view = transposed(net, transposed(net, y))
    for _ in range(3):
        y = net.add_softmax(y)
    plan = reuse_buffers(finish(net, net.add_elementwise(y, view, "sum")))
    assert list(plan.buffers.values()) == [0, 1, 2, 1]


def test_fusion_takes_branches_that_meet_and_stops_at_what_is_read_elsewhere():
    net, x = start()
    shared = net.add_unary(net.add_unary(x, "abs"), "sqrt")
    fork = net.add_unary(shared, "neg")
    joined = net.add_elementwise(fork, net.add_unary(fork, "exp"), "div")
    plan = finish(net, joined, net.add_softmax(shared), net.add_unary(joined, "sin"))
    first, second, _, last = steps(fuse_pointwise(plan))
    assert first == "fused [unary ABS, unary SQRT]"
    assert (second, last) == ("fused [unary NEG, unary EXP, DIV]", "unary SIN")


def test_an_all_reduce_joins_its_residual_but_never_passes_another_collective():
    net, x = start()
    first, second = all_reduce(net, x), all_reduce(net, x, "max")
    plan = finish(net, net.add_elementwise(first, x, "sum"), net.add_elementwise(second, x, "sub"))
    want = ["ALL_REDUCE SUM", "elementwise SUM", "ALL_REDUCE MAX then fused [SUB]"]
    assert steps(fuse_pointwise(plan)) == want


def test_only_elementwise_layers_work_in_place_and_complex_ones_do_not_fuse():
    net, x = start()
    assert len(fuse_pointwise(finish(net, net.add_unary(all_reduce(net, x), "neg"))).steps) == 2
    net, x = start(dtype="complex64")
    cube = net.add_elementwise(net.add_elementwise(x, x, "prod"), x, "prod")
    assert len(fuse_pointwise(finish(net, cube)).steps) == 2


def merged(plans, in_order=None):
    """Return the ranks' merged plans, which must still be runnable."""
    in_order = in_order or [True] * len(plans)
    by_rank = [exchanges(plan, False, flag) for plan, flag in zip(plans, in_order, strict=True)]
    check_exchanges(by_rank)
    results = [merge_collectives(plan, by_rank) for plan in plans]
    check_exchanges([exchanges(plan, False, True) for plan in results])
    for before, after in zip(plans, results, strict=True):
        made = set(after.inputs.values())
        for step in after.steps:
            assert made.issuperset(step.inputs)
            made.update(step.outputs)
        assert made == set(before.specs)
    return results


def wired(rank, size, layers, shape=(4,), dtype="float32"):
    """Each layer is (op, group, source), where source is an earlier layer or -1 for the input."""
    net, x = start(shape, dtype)
    made = []
    for op, group, source in layers:
        made.append(net.add_shuffle(all_reduce(net, [*made, x][source], op, group)))
    return finish(net, *made, rank=rank, size=size)


def counts(plan):
    return [len(step.inputs) for step in plan.steps if step.op.members]


def test_interleaved_kinds_merge_apart():
    layers = [(op, None, -1) for op in ["sum", "max", "sum", "min", "max", "sum"]]
    assert counts(merged([wired(rank, 2, layers) for rank in range(2)])[0]) == [3, 2, 1]


def test_one_members_dependency_keeps_all_from_merging():
    plans = [wired(r, 2, [("sum", None, at) for at in (-1, -1, 2 * r - 1, -1)]) for r in range(2)]
    assert [counts(plan) for plan in merged(plans)] == [[2, 2], [2, 2]]


def test_another_groups_collective_between_two_keeps_them_apart():
    layers = [("sum", [0, 1], -1), ("sum", [1, 2], -1), ("sum", [0, 1], -1)]
    plans = merged([wired(rank, 3, layers) for rank in range(3)])
    assert [counts(plan) for plan in plans] == [[1, 1], [1, 1, 1], [1]]


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "want"),
    [
        ("sum", "float32", (4,), [1, 1]),
        ("avg", "float16", (4,), [1, 1]),
        ("prod", "complex64", (4,), [1, 1]),
        ("max", "float32", (4,), [2]),
        ("sum", "int32", (1024,), [2]),
        ("sum", "int32", (1025,), [1, 1]),
        ("sum", "int32", (-1,), [1, 1]),
    ],
)
def test_what_merges_where_one_member_may_sum_in_another_order(op, dtype, shape, want):
    plans = [wired(rank, 2, [(op, None, -1)] * 2, shape, dtype) for rank in range(2)]
    assert [counts(plan) for plan in merged(plans, [True, False])] == [want, want]


def test_ranks_with_random_dependencies_merge_alike():
    rng, saved = random.Random(0), 0
    for _ in range(15):
        groups = [g for g in rng.choices([None, [0, 1], [2, 1]], k=4) for _ in range(3)]
        ops = rng.choices(["sum", "max"], k=len(groups))
        plans = []
        for rank in range(3):
            sources = [rng.choice([-1, -1, rng.randrange(-1, at)]) for at in range(len(groups))]
            shape = rng.choice([(4,), (4,), (-1,)])
            plans.append(wired(rank, 3, zip(ops, groups, sources, strict=True), shape))
        saved += len(plans[1].steps) - len(merged(plans)[1].steps)
    assert saved > 15
