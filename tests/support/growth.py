"""Networks of several forms and any size, and the things that users do to them.

A scenario takes a size and `phase`, a context manager that measures its body under a name.
"""

import random
import sys
from contextlib import contextmanager

import numpy as np

from distops import Network


def work_by_phase(scenario, size):
    """Return how many Python calls, lines and returns each phase takes."""
    work = {}

    @contextmanager
    def phase(name):
        count, earlier = 0, sys.gettrace()

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(earlier)
        work[name] = count

    scenario(size, phase)
    return work


def ordered(items, order):
    items = list(items)
    if order == "shuffled":
        random.Random(0).shuffle(items)
    return items[::-1] if order == "backwards" else items


def shape(layer):
    return layer.get_output(0).shape


def vector(net, name="x"):
    return net.add_input(name, "float32", (-1,))


def chain(net, size, first=None):
    last = first or vector(net)
    return [last := net.add_unary(last, "neg") for _ in range(size)]


# Forms, which return their outputs.


def long_chain(net, size):
    return chain(net, size)[-1:]


def many_outputs(net, size):
    return chain(net, size)


def wide_fan(net, size):
    hub = net.add_unary(vector(net), "abs")
    return [net.add_concatenation([net.add_unary(hub, "neg") for _ in range(size)])]


def many_inputs(net, size):
    return [net.add_concatenation([vector(net, f"x{at}") for at in range(size)])]


def many_constants(net, size):
    last, folded = vector(net), net.add_constant((100,), np.ones(100, "float32"))
    for at in range(size // 3):
        last = net.add_elementwise(last, net.add_constant((), np.float32(at)), "sum")
        folded = net.add_shuffle(folded) if at % 50 else net.add_unary(folded, "neg")
    return [last, folded]


def diamonds(net, size):
    last = vector(net)
    for _ in range(size // 4):
        last = net.add_elementwise(net.add_shuffle(last), net.add_unary(last, "abs"), "max")
        net.add_unary(last, "neg")  # dead
    return [last]


def many_stages(net, size):
    """Each stage has an input of its own, and a length that comes from data."""
    last, count = vector(net), net.add_input("count", "int64", (1,))
    for at in range(size // 2):
        cut = net.add_slice(net.add_elementwise(last, vector(net, f"x{at}"), "sum"), [0], [1], [1])
        cut.set_input(2, count)
        last = cut
    return [last]


def many_collectives(net, size):
    """The first half merge, and each of the rest needs the one before."""
    parts = [net.add_dist_collective(x, "all_reduce", "max") for x in chain(net, size // 6)]
    last = net.add_concatenation([net.add_unary(part, "abs") for part in parts[:2]])
    for _ in parts:
        last = net.add_unary(net.add_dist_collective(last, "all_reduce", "max"), "neg")
    return [last, *(net.add_unary(part, "neg") for part in parts)]


def made_from_the_end(net, size):
    """Every layer reads one wide layer, and all are fed by layers that came later."""
    x = net.add_reduce(vector(net), "max", (0,), True)
    sums = [net.add_elementwise(x, x, "max") for _ in range(size // 2)]
    wide = net.add_concatenation([x] * size)
    for layer, feeder in zip(sums, [*sums[1:], wide], strict=True):
        layer.set_input(0, feeder)
        layer.set_input(1, wide)
    for at in range(size):
        wide.set_input(at, net.add_shuffle(x))
    return sums[:1]


FORMS = [
    long_chain,
    many_outputs,
    wide_fan,
    many_inputs,
    many_constants,
    diamonds,
    many_stages,
    many_collectives,
    made_from_the_end,
]


def build_and_run(form, size, phase, comm=None):
    def feed(length):
        return {
            name: np.array([length]) if name == "count" else np.arange(length, dtype="float32")
            for name in engine.inputs
        }

    net = Network()
    with phase("add"):
        outputs = form(net, size)
    with phase("mark_output"):
        for at, layer in enumerate(outputs):
            net.mark_output(layer, f"y{at}")
    with phase("build"):
        engine = net.build(comm)
    with phase("describe"):
        str(engine), engine.to_dot()
    with phase("run"):
        engine.run(feed(2))
    with phase("run with other shapes"):
        out = engine.run(feed(3))
    with phase("run with out"):
        engine.run(feed(3), out=out)


# Edits, which also take the order in which they go through the layers.


def renaming(order, size, phase):
    net = Network()
    inputs = [vector(net, f"x{at}") for at in range(size)]
    with phase("rename and add"):
        for at, x in ordered(enumerate(inputs), order):
            layer = net.add_unary(x, "neg")
            net.mark_output(layer)
            x.name, layer.name, layer.get_output(0).name = f"a{at}", f"b{at}", f"c{at}"
            net.mark_output(vector(net, f"x{at}"), f"d{at}")


def setting_attributes(order, size, phase):
    layers = chain(Network(), size)
    with phase("set, and read the last shape"):
        for layer in ordered(layers, order):
            layer.op = "abs"
            shape(layers[-1])


def inserting_layers(order, size, phase):
    net = Network()
    layers = chain(net, size)
    with phase("insert, and read the last shape"):
        for layer in ordered(layers, order):
            layer.set_input(0, net.add_unary(layer.get_input(0), "abs"))
            shape(layers[-1])
    with phase("insert at one place"):
        middle = layers[size // 2]
        for _ in layers:
            middle.set_input(0, net.add_unary(middle.get_input(0), "abs"))


def wrapping_in_casts(order, size, phase):
    """Halfway through each edit, all later layers have another dtype."""
    net = Network()
    layers = chain(net, size)
    with phase("wrap, and read the last shape"):
        for layer, reader in ordered(zip(layers[::2], layers[1::2], strict=True), order):
            layer.set_input(0, net.add_cast(layer.get_input(0), "float16"))
            reader.set_input(0, net.add_cast(net.add_unary(layer, "abs"), "float32"))
            shape(layers[-1])


def linking_layers(order, size, phase):
    net = Network()
    x = vector(net)
    for name, step in ("as added", 1), ("against that", -1):
        layers = [net.add_unary(x, "neg") for _ in range(size)][::step]
        with phase(f"link {name}"):
            for at in ordered(range(1, size), order):
                layers[at].set_input(0, layers[at - 1])
                shape(layers[-1])


def joining_two_chains(order, size, phase):
    net = Network()
    last = x = vector(net)
    for name, step in ("first to second", 1), ("second to first", -1):
        both = [
            [last := net.add_elementwise(last if at else x, x, "max") for at in range(size)]
            for _ in range(2)
        ]
        with phase(name):
            for feeder, reader in ordered(zip(*both[::step], strict=True), order):
                reader.set_input(1, feeder)


def rewiring_a_wide_layer(order, size, phase):
    net = Network()
    wide = net.add_concatenation(chain(net, size))
    last = chain(net, size, wide)[-1]
    with phase("like inputs, and read the last shape"):
        for at in ordered(range(size), order):
            wide.set_input(at % wide.num_inputs, net.add_unary(wide.get_input(at), "abs"))
            shape(last)
    with phase("unlike inputs"):
        for at in ordered(range(size), order):
            wide.set_input(at, net.add_cast(wide.get_input(at), "int32"))
        shape(last)


def changing_what_is_not_read(order, size, phase):
    """Each edit changes the shapes of a long chain, and shapes are read only beside it."""
    net = Network()
    x = net.add_input("x", "float32", (1,))
    before = chain(net, 2, vector(net, "before"))
    hub = net.add_slice(x, [0], [1], [0])
    chain(net, size, hub)
    for _ in range(size):
        net.add_unary(hub, "neg")
    after = chain(net, 2, vector(net, "after"))
    with phase("edit and read"):
        for length in ordered(range(1, size), order):
            hub.shape, x.shape = [length], [length]
            shape(hub), shape(before[-1]), shape(after[-1])


EDITS = [
    renaming,
    setting_attributes,
    inserting_layers,
    wrapping_in_casts,
    linking_layers,
    joining_two_chains,
    rewiring_a_wide_layer,
    changing_what_is_not_read,
]


def out_in_one_array(size, phase):
    net = Network()
    for at, layer in enumerate(chain(net, size, net.add_input("x", "float32", (2, 2)))):
        net.mark_output(layer, f"y{at}")
    engine, feed = net.build(), {"x": np.ones((2, 2), "float32")}
    engine.run(feed)
    layouts = {
        "rows": np.empty((size, 2, 2), "float32"),
        "columns": np.empty((2, 2, size), "float32").T,
        "tiles": [
            x for band in np.empty((2, 2, size), "float32") for x in np.hsplit(band, size // 2)
        ],
    }
    for name, views in layouts.items():
        with phase(name):
            engine.run(feed, out=dict(zip(engine.outputs, views, strict=True)))
