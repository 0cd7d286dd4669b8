"""Networks give the same bits with and without the passes."""

import random
import re

import numpy as np
import pytest
from support.plans import bits, plain_engine

from distops import CollectiveOperation, MismatchError, Network, _core, init
from distops.comm.world import solo
from distops.network.ops import fused

WIDTH = 6
ARITHMETIC = ["sum", "sub", "prod", "max", "min"]


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(fused, "BLOCK_BYTES", max(8, 320 // _core.threads()))
    monkeypatch.setattr(fused, "CACHED_BYTES", 0)


class RandomNetwork:
    """Every tensor in the pool is (rows, WIDTH), so each rank can wire its own layers."""

    def __init__(self, seed, rank, size, rows):
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed} {rank * (seed % 2)}")
        self.values = np.random.default_rng([seed, rank])
        self.size, self.net = size, Network()
        self.pool = [self.net.add_input(name, "float32", (rows, WIDTH)) for name in "xy"]
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for _ in range(5):
            for _ in range(self.own.randrange(6)):
                maker = self.own.choice(makers + [self.make_elementwise] * 4)
                self.pool.append(maker(self.pick()))
            self.add_collectives()
        for at, tensor in enumerate([*self.pool[-3:], *self.own.sample(self.pool, 3)]):
            self.net.mark_output(tensor, f"out{at}")

    def pick(self):
        return self.own.choice(self.pool[-self.own.choice([1, 1, 3, 100]) :])

    def weights(self, *shape):
        net, w = self.net, self.net.add_constant(shape, self.values.normal(size=shape).astype("f4"))
        match self.own.randrange(5):
            case 0:
                return net.add_activation(net.add_elementwise(w, w, "prod"), "tanh")
            case 1:
                return net.add_slice(w, [n - 1 for n in shape], shape, [-1] * len(shape))
            case 2:
                big = self.weights(12, *shape) if len(shape) < 3 else self.shuffle(w, (1, *shape))
                return net.add_reduce(big, "avg", 1, False)
        return w

    def shuffle(self, x, dims=None, transpose=None):
        layer = self.net.add_shuffle(x)
        if dims:
            layer.reshape_dims = dims
        if transpose:
            layer.first_transpose = transpose
        return layer

    def join(self, tensors, axis):
        layer = self.net.add_concatenation(tensors)
        layer.axis = axis
        return layer

    def add_collectives(self):
        net, shared = self.net, self.shared
        kinds = [shared.choice([*CollectiveOperation, *[CollectiveOperation.ALL_REDUCE] * 5])]
        kinds += shared.choice([[], [CollectiveOperation.ALL_REDUCE]])
        op, root = shared.choice(["sum", "avg", "max"]), shared.randrange(self.size)
        group = shared.sample(range(self.size), shared.randint(1, self.size))
        for x in [self.pick() for _ in range(shared.randint(1, 5))]:
            kind = shared.choice(kinds)
            x = self.pick() if self.own.random() < 0.1 else x  # may need the one before
            reduction = op if "REDUCE" in kind.name else "none"
            members = group if kind.name == "ALL_REDUCE" and len(group) > 1 else None
            y = net.add_dist_collective(x, kind, reduction, root, members)
            if "GATHER" in kind.name:
                y = net.add_reduce(self.shuffle(y, (self.size, -1, WIDTH)), "sum", 1, False)
            elif "SCATTER" in kind.name:
                y = self.join([y] * self.size, 0)
            self.pool.append(self.make_bias(y) if self.own.random() < 0.5 else y)

    def make_elementwise(self, x):
        return self.net.add_elementwise(x, self.pick(), self.own.choice(ARITHMETIC))

    def make_bias(self, x):
        return self.net.add_elementwise(self.weights(WIDTH), x, self.own.choice(ARITHMETIC))

    def make_unary(self, x):
        return self.net.add_unary(x, self.own.choice(["abs", "neg", "sin", "erf", "floor"]))

    def make_activation(self, x):
        return self.net.add_activation(x, self.own.choice(["relu", "sigmoid", "gelu_tanh"]))

    def make_cast(self, x):
        dtype = self.own.choice(["float16", "float64", "int8"])
        return self.net.add_cast(self.net.add_cast(x, dtype), "float32")

    def make_select(self, x):
        return self.net.add_select(self.net.add_elementwise(x, self.pick(), "less"), self.pick(), x)

    def make_product(self, x):
        w = self.shuffle(self.weights(WIDTH, WIDTH), transpose=self.own.choice([(0, 1), (1, 0)]))
        return self.net.add_matrix_multiply(x, "none", w, "none")

    def make_centred(self, x):
        mean = self.net.add_reduce(x, "avg", self.own.choice([1, 2]), True)
        return self.net.add_elementwise(x, self.net.add_unary(mean, "abs"), "sub")

    def make_softmax(self, x):
        return self.net.add_softmax(x)

    def make_normalization(self, x):
        return self.net.add_normalization(x, self.weights(1, WIDTH), self.weights(1, WIDTH), 0b10)

    def make_transposed(self, x):
        negated = self.net.add_unary(self.shuffle(x, transpose=(1, 0)), "neg")
        return self.shuffle(negated, transpose=(1, 0))

    def make_slice(self, x):
        layer = self.net.add_slice(self.join([self.pick(), x], 1), (0, 1), (1, 1), (1, 2))
        layer.set_input(2, self.net.add_shape(x))
        return layer

    def make_gather(self, x):
        order = self.net.add_constant((WIDTH,), self.values.permutation(WIDTH))
        return self.net.add_gather(x, order, 1)

    def make_topk(self, x):
        top = self.net.add_topk(x, "max", WIDTH, 0b10)
        return self.net.add_cast(top.get_output(self.own.randrange(2)), "float32")


def compare_random_networks(comm, seeds, device):
    """Return the printed plans."""
    plans = []
    for seed in seeds:
        is_dynamic = seed % 3 > 0
        net = RandomNetwork(seed, comm.rank, comm.size, -1 if is_dynamic else 12).net
        engine, plain = net.build(comm, device=device), plain_engine(net, comm, device)
        values = np.random.default_rng([seed, comm.rank])
        for rows in (6, 180, 12) if is_dynamic else (12, 12):  # 180 rows are too many to merge
            inputs = {name: values.normal(size=(rows, WIDTH)).astype("f4") for name in "xy"}
            assert bits(engine.run(inputs)) == bits(plain.run(inputs)), (seed, rows)
        plans.append(str(engine))
    return "\n".join(plans)


@pytest.mark.ranks(1, 2, 3)
def test_random_networks(comm, tiny_blocks):
    plans = compare_random_networks(comm, range(9), "cpu")
    assert "then fused" in plans
    assert (" merged " in plans) == (comm.size > 1)


@pytest.mark.ranks(2)
def test_random_networks_on_gpus(comm, cupy):
    with cupy.cuda.Device(comm.device_index):
        plans = compare_random_networks(comm, range(3), "cuda")
    assert " merged " in plans
    assert not re.search(r"fused|merged \w*REDUCE\w* (SUM|AVG)", plans)


def several(kind, shapes, dtype="int64"):
    net = Network()
    for at, shape in enumerate(shapes):
        x = net.add_input(f"x{at}", dtype, shape)
        reduction = "sum" if "REDUCE" in kind.upper() else "none"
        net.mark_output(net.add_dist_collective(x, kind, reduction, 1), f"y{at}")
    return net


@pytest.mark.ranks(3)
def test_every_collective_merges_tensors_of_any_shape(comm):
    values = np.random.default_rng(comm.rank)
    for kind in CollectiveOperation:
        shapes = [(3,), (6, 2, 5), (0, 4), (3, 1)]
        shapes += [()] * ("SCATTER" not in kind.name and kind.name != "ALL_TO_ALL")
        net = several(kind.name, shapes, "float32")
        inputs = {
            f"x{at}": values.normal(size=s[::-1]).astype("f4").T for at, s in enumerate(shapes)
        }
        engine = net.build(comm)
        assert "Exchanges: 1," in str(engine)
        assert bits(engine.run(inputs)) == bits(plain_engine(net, comm).run(inputs)), kind


def test_merged_lengths_that_differ_are_a_mismatch_though_their_total_is_the_same(comm):
    # Rank 0 has fixed the lengths, and must compare them all the same.
    engine = several("all_reduce", [(-1,) if comm.rank else (2,)] * 3).build(comm)
    assert "3 merged" in str(engine)
    lengths = [(2, 2, 2), (2, 1, 3)][comm.rank]
    named = r"'dist_collective_1'.* has shape \(2,\) on rank 0, \(1,\) on rank 1"
    with pytest.raises(MismatchError, match=named):
        engine.run({f"x{at}": np.arange(length) for at, length in enumerate(lengths)})
    inputs = {f"x{at}": np.array([at, 10**comm.rank]) for at in range(3)}
    assert [y.tolist() for y in engine.run(inputs).values()] == [[0, 11], [2, 11], [4, 11]]
    with pytest.raises([MismatchError, ValueError][comm.rank], match="is missing"):
        engine.run({} if comm.rank else inputs)


@pytest.mark.parametrize("op", ["sub", "less"])
def test_a_fused_all_reduce_may_be_broadcast_and_its_out_may_be_an_input(comm, op, tiny_blocks):
    net = Network()
    x, residual = (net.add_input(name, "int64", (-1, -1)) for name in "xr")
    total = net.add_dist_collective(x, "all_reduce", "sum")
    net.mark_output(net.add_elementwise(residual, total, op), "y")
    engine, oracle = net.build(comm), {"sub": np.subtract, "less": np.less}[op]
    assert "then fused" in str(engine)
    for rows, columns in [(1, 3), (5, 3), (5, 13), (1, 101), (5, 101)]:
        given = np.arange(rows * columns).reshape(rows, columns)
        r = np.arange(5 * columns).reshape(5, columns)[::-1].copy()
        want = oracle(r, 11 * given)
        inputs = {"x": given * 10**comm.rank, "r": r}
        np.testing.assert_array_equal(engine.run(inputs)["y"], want)
        out = r if op == "sub" else ~want
        np.testing.assert_array_equal(engine.run(inputs, out={"y": out})["y"], want)


def test_random_chains_overwrite_nothing_that_is_still_needed(tiny_blocks):
    rng, values = random.Random(0), np.random.default_rng(0)
    for _ in range(60):
        net = Network()
        pool = [net.add_input(name, "float32", (-1, -1)) for name in "xy"]
        pool.append(net.add_dist_collective(pool[0], "all_reduce", "sum"))
        for _ in range(rng.randint(2, 6)):
            a, b = rng.sample([rng.choice(pool[-2:]), rng.choice(pool)], 2)
            is_unary = rng.random() < 0.3
            pool.append(net.add_unary(a, "sin") if is_unary else net.add_elementwise(a, b, "sub"))
        net.mark_output(pool[-1])
        engine, plain = net.build(), plain_engine(net, solo())
        for shapes in [((2, 3), (2, 3)), ((9, 20), (9, 20)), ((1, 20), (9, 20)), ((9, 20), (9, 1))]:
            x, y = (values.normal(size=shape).astype("f4") for shape in shapes)
            assert bits(engine.run({"x": x, "y": y})) == bits(plain.run({"x": x, "y": y})), engine


def test_an_error_in_a_fused_step_names_its_layer():
    net = Network()
    x, y = (net.add_input(name, "float32", (-1,)) for name in "xy")
    layer = net.add_elementwise(x, y, "sum")
    layer.name = "culprit"
    net.mark_output(net.add_unary(layer, "neg"))
    with pytest.raises(ValueError, match=r"'culprit'.*do not broadcast"):
        net.build().run({"x": np.ones(2, "f4"), "y": np.ones(3, "f4")})


def test_a_result_that_two_layers_read_is_not_overwritten_by_the_first():
    net = Network()
    x = net.add_input("x", "int32", (3,))
    square = net.add_elementwise(x, x, "prod")
    left, right = (net.add_elementwise(square, x, op) for op in ("sum", "prod"))
    net.mark_output(net.add_elementwise(left, right, "sub"), "y")
    assert net.build().run({"x": np.array([2, 3, 4], "int32")})["y"].tolist() == [-2, -15, -44]


@pytest.mark.mpi
@pytest.mark.ranks(2, transport="mpi")
def test_float_sums_do_not_merge_across_hosts(comm, monkeypatch):
    net = several("all_reduce", [(4,), (4,)], "float32")
    assert "Exchanges: 1," in str(net.build(comm))
    monkeypatch.setenv("DISTOPS_HOST_ID", str(comm.rank))
    comm.close()
    for exact_order, exchanges in ((False, 2), (True, 1)):
        with init(exact_order=exact_order) as apart:
            assert (apart.transport, apart.local_size) == ("mpi", 1)
            assert f"Exchanges: {exchanges}," in str(net.build(apart))
