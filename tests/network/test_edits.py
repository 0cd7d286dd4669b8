"""What a network remembers between edits, against working everything out anew."""

import random

import numpy as np
import pytest

from distops import Network


class Model:
    """A network of vectors, beside plain lists of what each tensor is made from."""

    def __init__(self, seed):
        self.random, self.net = random.Random(seed), Network()
        self.tensors = [self.net.add_input(name, "int32", (1,)) for name in "xy"]
        self.lengths = {0: 1, 1: 1}  # of the inputs, and of slices
        self.layers, self.operands = {}, {0: [], 1: []}

    def pick(self):
        return self.random.randrange(len(self.tensors))

    def add(self):
        at, operands = len(self.tensors), [self.pick() for _ in range(self.random.randint(1, 2))]
        if len(operands) == 1:
            layer = self.net.add_slice(self.tensors[operands[0]], [0], [1], [0])
            self.lengths[at] = 1
        else:  # of any lengths, which add_elementwise would refuse
            layer = self.net.add_elementwise(self.tensors[0], self.tensors[0], "sum")
            for index, operand in enumerate(operands):
                layer.set_input(index, self.tensors[operand])
        self.layers[at], self.operands[at] = layer, operands
        self.tensors.append(layer.get_output(0))

    def resize(self):
        at = self.random.choice(list(self.lengths))
        self.lengths[at] = self.random.choice([1, 1, 1, 2, 3])
        self.layers.get(at, self.tensors[at]).shape = [self.lengths[at]]

    def rewire(self):
        at, source = self.random.choice(list(self.layers)), self.pick()
        index = self.random.randrange(len(self.operands[at]))
        upstream = [source]
        for each in upstream:
            upstream += set(self.operands[each]).difference(upstream)
        if at in upstream:
            with pytest.raises(ValueError, match="no cycles"):
                self.layers[at].set_input(index, self.tensors[source])
        else:
            self.layers[at].set_input(index, self.tensors[source])
            self.operands[at][index] = source

    def read(self):
        at = self.pick()
        if isinstance(expected := self.length(at, {}), int):
            assert self.tensors[at].shape == (expected,)
        else:
            with pytest.raises(ValueError, match=f"because of layer '{expected}'"):
                self.tensors[at].shape  # noqa: B018

    def length(self, at, known):
        """Return a tensor's length, or the name of the layer that leaves it none."""
        if at not in known:
            given = [self.length(each, known) for each in self.operands[at]]
            if faults := [each for each in given if isinstance(each, str)]:
                known[at] = faults[0]
            elif len(set(given) - {1}) > 1:
                known[at] = self.layers[at].name
            else:
                known[at] = self.lengths.get(at) or max(given)
        return known[at]


@pytest.mark.parametrize("seed", range(10))
def test_shapes_and_cycles_after_random_edits(seed):
    model = Model(seed)
    model.add()
    weights = [1, 3, 8, model.random.choice([1, 10])]
    steps = [model.add, model.resize, model.rewire, model.read]
    for step in model.random.choices(steps, weights, k=1000):
        step()


def test_cycles_are_found_among_many_layers_that_were_inserted_at_one_place():
    net = Network()
    last = net.add_shuffle(net.add_shuffle(net.add_input("x", "int32", (1,))))
    layers = []
    for _ in range(300):
        layers.append(net.add_shuffle(last.get_input(0)))
        last.set_input(0, layers[-1])
    for layer, reader in zip(layers, [*layers[1:], last], strict=True):
        with pytest.raises(ValueError, match="no cycles"):
            layer.set_input(0, reader)


def test_names_are_taken_and_freed_by_renaming():
    net = Network()
    x, y = (net.add_input(name, "int32", ()) for name in "xy")
    for tensor in x, y, x:
        net.mark_output(tensor)
    net.mark_output(x, "x")
    x.name = "y"
    for call in lambda: net.add_input("other", "int32", ()), net.build:
        with pytest.raises(ValueError, match="two inputs are named 'y'"):
            call()
    y.name = "z"
    for name in "xy":  # x has both now
        with pytest.raises(ValueError, match=f"mark_output: two outputs are named '{name}'"):
            net.mark_output(y, name)
    net.add_input("x", "int32", ())
    assert net.build().run({"x": 1, "y": 2, "z": 3}) == {"y": 2, "z": 3, "x": 2}


def test_the_first_two_of_many_outputs_that_share_memory_are_named():
    rng, net = np.random.default_rng(0), Network()
    x = net.add_input("x", "int16", (2, 2))
    for at in range(40):
        net.mark_output(net.add_elementwise(x, net.add_constant((), np.int16(at)), "sum"), str(at))
    engine, feed, refused = net.build(), np.array([[0, 100], [200, 300]], "int16"), 0
    for _ in range(150):
        dims = rng.permutation([2, 2, 6, 8])
        memory = np.zeros(500, "int16")
        block = np.flip(memory[:192].reshape(dims), rng.integers(4)).transpose(np.argsort(dims))
        views = [block[:, :, at // 8, at % 8] for at in rng.permutation(48)[:40]]
        for at in rng.integers(40, size=rng.integers(3)):  # anywhere, and perhaps unaligned
            strides = rng.integers(1, 100, 2) * 2
            views[at] = np.ndarray(
                (2, 2), "int16", memory, rng.integers(400), (strides[0], strides.sum())
            )
        out = {str(at): view for at, view in enumerate(views)}
        pairs = ((a, b) for a in range(40) for b in range(a + 1, 40))
        if pair := next(((a, b) for a, b in pairs if np.shares_memory(views[a], views[b])), None):
            refused += 1
            with pytest.raises(
                ValueError, match=r"out\['{}'\] and out\['{}'\] share".format(*pair)
            ):
                engine.run({"x": feed}, out=out)
        else:
            engine.run({"x": feed}, out=out)
            np.testing.assert_array_equal(views, [feed + at for at in range(40)])
    assert 30 < refused < 120
