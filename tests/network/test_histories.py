"""A run's results do not depend on the runs before it, whether those succeeded or not."""

import random

import numpy as np
import pytest

from distops import MismatchError, Network

WIDTH = 4


class Twins:
    """A random network of (rows, WIDTH) tensors, with a NumPy function beside each of them.

    The rows follow from input shapes and from data, so steps fall into several stages. Ranks wire
    their own layers, and share only the collectives.
    """

    def __init__(self, seed, rank, size):
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {rank}")
        self.net, self.size = Network(), size
        self.pool = [
            (self.net.add_input(name, "int64", (-1, WIDTH)), lambda v, name=name: v[name])
            for name in "xy"
        ]
        self.counts = {name: self.net.add_input(name, "int64", (1,)) for name in "mn"}
        self.sums = []
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for _ in range(3):
            for _ in range(self.own.randrange(2, 8)):
                self.pool.append(self.own.choice(makers)(*self.pick()))
            for _ in range(self.shared.choice([1, 3])):
                self.add_sum(*self.pick())
        self.wanted = {}
        for at, (tensor, value) in enumerate([*self.pool[-4:], *self.own.sample(self.pool, 2)]):
            self.net.mark_output(tensor, f"out{at}")
            self.wanted[f"out{at}"] = value

    def pick(self):
        return self.own.choice(self.pool[-self.own.choice([1, 3, 100]) :])

    def rows(self, x, count, start=0, stride=1, mode="wrap"):
        layer = self.net.add_slice(x, (start,), (1,), (stride,))
        layer.axes, layer.mode = (0,), mode
        layer.set_input(2, count)
        return layer

    def length(self, x):
        return self.net.add_slice(self.net.add_shape(x), (0,), (1,), (1,))

    def add_sum(self, x, f):
        name, at = self.shared.choice("mn"), len(self.sums)
        self.sums.append(lambda v: wrapped(f(v), v[name][0]))
        total = self.net.add_dist_collective(self.rows(x, self.counts[name]), "all_reduce", "sum")
        self.pool.append((total, lambda v: v["sums"][at]))

    def make_cut(self, x, f):
        name = self.own.choice("mn")
        return self.rows(x, self.counts[name]), lambda v: wrapped(f(v), v[name][0])

    def make_cut_by_data(self, x, f):
        corner = self.net.add_shuffle(self.net.add_slice(x, (0, 0), (1, 1), (1, 1)))
        corner.reshape_dims = (1,)
        low, high = (self.net.add_constant((1,), np.array([n])) for n in (1, 40))
        count = self.net.add_elementwise(self.net.add_elementwise(corner, low, "max"), high, "min")
        return self.rows(x, count), lambda v: wrapped(x := f(v), np.clip(x[0, 0], 1, 40))

    def make_view_of_input(self, x, f):
        layer = self.rows(self.pool[1][0], self.counts["n"], mode="strict_bounds")
        return layer, lambda v: v["y"][: v["n"][0]]

    def make_difference(self, x, f):
        y, g = self.pick()
        layer = self.net.add_elementwise(x, self.rows(y, self.length(x)), "sub")
        return layer, lambda v: (a := f(v)) - wrapped(g(v), len(a))

    def make_chain(self, x, f):
        layer = self.net.add_elementwise(self.net.add_unary(x, "abs"), x, "sum")
        return self.net.add_unary(layer, "neg"), lambda v: -(abs(a := f(v)) + a)

    def make_mirror(self, x, f):
        layer = self.net.add_slice(x, (WIDTH - 1,), (WIDTH,), (-1,))
        layer.axes = (1,)
        return layer, lambda v: f(v)[:, ::-1]

    def make_reshaped(self, x, f):
        layer = self.net.add_shuffle(x)
        layer.first_transpose, layer.reshape_dims = (1, 0), (-1, WIDTH)
        return layer, lambda v: f(v).T.reshape(-1, WIDTH)

    def make_join(self, x, f):
        y, g = self.pick()
        return self.net.add_concatenation([x, y]), lambda v: np.concatenate([f(v), g(v)])

    def make_lengths(self, x, f):
        """Its values are known without running it, but only while it is small."""
        layer = self.net.add_shuffle(self.net.add_concatenation([self.net.add_shape(x)] * 2))
        layer.reshape_dims = (1, WIDTH)
        tiled = self.net.add_unary(self.rows(layer, self.length(x), stride=0), "neg")
        return tiled, lambda v: -np.tile(shape := f(v).shape, (shape[0], 2))


def wrapped(x, rows):
    return x[np.arange(rows) % len(x)]


def check_history(comm, seed):
    twins = Twins(seed, comm.rank, comm.size)
    engine, shared = twins.net.build(comm), random.Random(seed)
    rng, earlier = np.random.default_rng([seed, comm.rank]), []
    for _ in range(8):
        inputs = {name: np.array([shared.choice([1, 2, 17])]) for name in "mn"}
        for name, rows in ("x", rng.choice([1, 3, 20])), ("y", rng.choice([17, 30])):
            inputs[name] = rng.integers(-9, 30, (rows, WIDTH))
        if shared.random() < 0.3:
            bad = {name: np.array([-1]) for name in "mn" if comm.rank == 0}
            with pytest.raises(MismatchError if comm.rank else ValueError, match="0 or more"):
                engine.run(inputs | bad)
        known = {**inputs, "sums": []}
        for part in twins.sums:
            known["sums"].append(sum(comm.allgather_object(part(known))))
        wanted = {name: value(known).copy() for name, value in twins.wanted.items()}
        out = {name: np.empty_like(x) for name, x in wanted.items() if rng.random() < 0.3}
        earlier.append((engine.run(inputs, out=out), wanted))
        inputs["x"][...] = inputs["y"][...] = 77
    for results, wanted in earlier:
        np.testing.assert_equal(results, wanted, err_msg=f"seed {seed}")


@pytest.mark.ranks(2)
def test_random_histories(comm):
    for seed in range(8):
        check_history(comm, seed)
