"""The layers that move, pick and convert elements, against loops over Python's numbers."""

import math
import random
import tracemalloc

import numpy as np
import pytest
from support.layers import assert_layer, configured, constant, distinct, on_both_devices, run

from distops import DataType, GatherMode, Network, SampleMode, TopKOperation
from distops.dtypes import ARITHMETIC, as_dtype

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(name for name in ARITHMETIC if "int" in name)


def tabulate(shape, dtype, element):
    return np.array([element(at) for at in np.ndindex(*shape)], dtype).reshape(shape)


def test_the_enums_have_tensorrts_numbers():
    assert [TopKOperation.kMAX, TopKOperation.kMIN] == [0, 1]
    assert [GatherMode.kDEFAULT, GatherMode.kELEMENT, GatherMode.kND] == [0, 1, 2]
    names = ["kSTRICT_BOUNDS", "kWRAP", "kCLAMP", "kFILL", "kREFLECT"]
    assert [SampleMode[name] for name in names] == [0, 1, 2, 3, 4]


@on_both_devices
@pytest.mark.parametrize(
    ("shape", "attributes", "oracle"),
    [
        ((2, 3), {}, lambda x: x),
        ((2, 3, 4), {"first_transpose": (2, 0, 1)}, lambda x: np.einsum("abc->cab", x)),
        ((2, 3, 4), {"second_transpose": (2, 0, 1)}, lambda x: np.einsum("abc->cab", x)),
        ((2, 3, 4), {"reshape_dims": (0, -1, 2)}, lambda x: x.reshape(2, 6, 2)),
        (
            (2, 3, 4),
            {"first_transpose": (1, 0, 2), "reshape_dims": (0, -1), "second_transpose": (1, 0)},
            lambda x: np.hstack(list(x)).T,
        ),
        ((1, 1), {"reshape_dims": ()}, lambda x: x.reshape(())),
        ((), {"reshape_dims": (1, -1)}, lambda x: x.reshape(1, 1)),
        ((0, 6), {"reshape_dims": (0, -1, 2)}, lambda x: x.reshape(0, 3, 2)),
        ((3, 0), {"reshape_dims": (0, 5), "zero_is_placeholder": False}, lambda x: x.reshape(0, 5)),
    ],
)
def test_shuffle(device, shape, attributes, oracle):
    x = distinct(*shape)
    assert_layer(device, lambda n, t: configured(n.add_shuffle(t), **attributes), [x], oracle(x))


def sampled(x, start, shape, stride, mode, fill=0):
    def coordinate(at, length):
        while mode != "fill" and not 0 <= at < length:
            if mode == "wrap":
                at += length if at < 0 else -length
            elif mode == "clamp" or length == 1:
                at = 0 if at < 0 else length - 1
            else:
                at = -at if at < 0 else 2 * (length - 1) - at
        return at if 0 <= at < length else None

    def element(position):
        walks = zip(start, position, stride, x.shape, strict=True)
        at = tuple(coordinate(first + i * step, length) for first, i, step, length in walks)
        return fill if None in at else x[at]

    return tabulate(shape, x.dtype, element)


@on_both_devices
@pytest.mark.parametrize("mode", ["strict_bounds", "wrap", "clamp", "fill", "reflect"])
def test_slices_of_every_kind_from_one_engine(device, mode):
    rng = random.Random(mode)
    net = Network()
    layer = configured(net.add_slice(net.add_input("x", "int32", (-1, -1)), (), (), ()), mode=mode)
    for index, name in enumerate(["start", "shape", "stride"], 1):
        layer.set_input(index, net.add_input(name, "int64", (2,)))
    fill = -7 if mode == "fill" else 0
    if fill:
        layer.set_input(4, constant(net, [fill], "int32"))
    net.mark_output(layer)
    engine = net.build(device=device)
    for _ in range(120):
        x = distinct(rng.randint(1, 6), rng.randint(1, 6))
        ranges = {"start": (-2, 5), "shape": (0, 4), "stride": (-2, 2)}
        walk = {name: [rng.randint(*span), rng.randint(*span)] for name, span in ranges.items()}
        if mode == "strict_bounds" and not sampled(x, **walk, mode="fill").all():
            with pytest.raises(ValueError, match=r"reads axis \d from .* set layer\.mode"):
                run(engine, x=x, **walk)
        else:
            wanted = sampled(x, **walk, mode=mode, fill=fill)
            np.testing.assert_array_equal(run(engine, x=x, **walk)[0], wanted, strict=True)


@on_both_devices
@pytest.mark.parametrize(
    ("shape", "walk", "attributes", "oracle"),
    [
        ((), ((), (), ()), {}, lambda x: x),
        ((2, 3, 4), ((3, 1), (2, 1), (-2, 1)), {"axes": (-1, 0)}, lambda x: x[1:, :, ::-2]),
        ((1, 3), ((0, 0), (4, 3), (0, 1)), {}, lambda x: np.tile(x, (4, 1))),
        ((2, 3), ((-1, -2), (4, 7), (1, 1)), {"mode": "fill"}, lambda x: np.pad(x, [[1], [2]])),
        ((3,), ((-5,), (13,), (1,)), {"mode": "reflect"}, lambda x: np.pad(x, 5, "reflect")),
        ((0,), ((-1,), (2,), (1,)), {"mode": "fill"}, lambda x: np.pad(x, 1)),
        ((3,), ((1,), (4,), (2**63 - 1,)), {"mode": "clamp"}, lambda x: x[[1, 2, 2, 2]]),
    ],
)
def test_slice(device, shape, walk, attributes, oracle):
    def add(net, x):
        return configured(net.add_slice(x, *walk), **attributes)

    assert_layer(device, add, [distinct(*shape)], oracle(distinct(*shape)))


@on_both_devices
@pytest.mark.parametrize(("ndim", "axis", "meant"), [(1, None, 0), (4, None, 1), (3, -1, 2)])
def test_concatenation(device, ndim, axis, meant):
    whole = distinct(*[4] * ndim)

    def add(net, *parts):
        layer = net.add_concatenation(parts)
        assert layer.axis == max(0, ndim - 3)
        return layer if axis is None else configured(layer, axis=axis)

    assert_layer(device, add, np.split(whole, [1, 1], meant), whole)


def picked(x, at):
    return x[at] if all(0 <= i < n for i, n in zip(at, x.shape, strict=True)) else 0


def indices(*shape):
    return np.random.default_rng(shape).integers(-1, 5, shape)


@on_both_devices
@pytest.mark.parametrize("picks", [(), (1, 1), (5,), (2, 3), (0,)])
@pytest.mark.parametrize(
    ("shape", "axis"), [((4,), 0), ((2, 3, 4), 0), ((2, 3, 4), 1), ((2, 3, 4), 2), ((2, 0), 1)]
)
def test_gather_slices(device, shape, axis, picks):
    x, i, end = distinct(*shape), indices(*picks), axis + len(picks)
    wanted = tabulate(
        (*shape[:axis], *picks, *shape[axis + 1 :]),
        x.dtype,
        lambda at: picked(x, (*at[:axis], i[at[axis:end]], *at[end:])),
    )
    assert_layer(device, lambda net, x, i: net.add_gather(x, i, axis - len(shape)), [x, i], wanted)


@on_both_devices
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_gather_gives_zero_for_the_wildest_indices(device, dtype):
    x, limits = np.array([np.nan, -1.5, np.inf]), np.iinfo(dtype)
    i = np.array([limits.max, 1, limits.min or 3, 2], dtype)
    wanted = np.array([0, -1.5, 0, np.inf])
    for part in slice(None), *map(slice, range(4), range(1, 5)):
        assert_layer(device, lambda net, x, i: net.add_gather(x, i, 0), [x, i[part]], wanted[part])


@on_both_devices
@pytest.mark.parametrize(("batch", "rows"), [(2, 2), (1, 2), (2, 1)])
def test_gather_with_an_elementwise_dimension(device, batch, rows):
    x, i = distinct(batch, 3, 4, 2), indices(rows, 5)
    wanted = tabulate(
        (2, 3, 5, 2),
        x.dtype,
        lambda at: picked(x, (at[0] % batch, at[1], i[at[0] % rows, at[2]], at[3])),
    )

    def add(net, x, i):
        return configured(net.add_gather(x, i, 2), num_elementwise_dims=1)

    assert_layer(device, add, [x, i], wanted)


@on_both_devices
@pytest.mark.parametrize(("axis", "picks"), [(0, (5, 3, 2)), (1, (1, 6, 4)), (2, (2, 3, 7))])
def test_gather_elements(device, axis, picks):
    x, i = distinct(2, 3, 4), indices(*picks)
    wanted = tabulate(picks, x.dtype, lambda at: picked(x, (*at[:axis], i[at], *at[axis + 1 :])))

    def add(net, x, i):
        return configured(net.add_gather_v2(x, i, GatherMode.ELEMENT), axis=axis)

    assert_layer(device, add, [x, i], wanted)


@on_both_devices
@pytest.mark.parametrize(
    ("batch", "picks"), [(0, (3,)), (0, (1,)), (0, (9, 2)), (1, (4, 5, 1)), (2, (4, 4, 1))]
)
def test_gather_by_coordinates(device, batch, picks):
    x, i, lead = distinct(4, 4, 3), indices(*picks), len(picks) - 1
    wanted = tabulate(
        (*picks[:-1], *x.shape[batch + picks[-1] :]),
        x.dtype,
        lambda at: picked(x, (*at[:batch], *i[at[:lead]], *at[lead:])),
    )

    def add(net, x):
        return configured(net.add_gather_v2(x, constant(net, i), "nd"), num_elementwise_dims=batch)

    assert_layer(device, add, [x], wanted)


@on_both_devices
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int64", "complex64"])
def test_select_broadcasts_all_three(device, dtype):
    condition = np.array([[[True]], [[False]]])
    a, b = distinct(3, 1, dtype=as_dtype(dtype)), (distinct(4) - 2).astype(as_dtype(dtype))
    wanted = tabulate((2, 3, 4), a.dtype, lambda at: b[at[2]] if at[0] else a[at[1], 0])
    assert_layer(device, Network.add_select, [condition, a, b], wanted)


def awkward(dtype, *shape):
    """Return the dtype's edge values, with many ties."""
    dtype = as_dtype(dtype)
    if dtype.kind in "iu":
        pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 100], dtype)
    else:
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, -3]).astype(dtype)
    if dtype.name in FLOATS:
        pool = np.append(pool, np.array([1], f"i{dtype.itemsize}").view(dtype))  # a denormal
    return pool[np.random.default_rng(0).integers(len(pool), size=shape)]


def assert_topk(device, x, op, k, axis, indices_type="int32"):
    def best(row):
        values = [float(v) if x.dtype.name in FLOATS else int(v) for v in row]
        keys = [(0, 0) if math.isnan(v) else (1, -v if op == "max" else v) for v in values]
        return np.array(sorted(range(len(row)), key=keys.__getitem__)[:k], indices_type)

    def add(net, x):
        return net.add_topk(x, op, k, 1 << axis, indices_type)

    found = np.apply_along_axis(best, axis, x)
    assert_layer(device, add, [x], np.take_along_axis(x, found, axis), found)


@on_both_devices
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", *FLOATS])
def test_topk_puts_nan_first_and_breaks_ties_by_index(device, dtype):
    for op in ("max", "min"):
        assert_topk(device, awkward(dtype, 2, 40), op, 40, 1)
        assert_topk(device, awkward(dtype, 30, 2, 2), op, 9, 0, "int64")


@pytest.mark.parametrize("k", [0, 1])
@pytest.mark.parametrize("op", ["max", "min"])
def test_topk_of_one_or_none_follows_the_same_rules(op, k):
    assert_topk("cpu", awkward("float32", 20, 4), op, k, 1)
    assert_topk("cpu", awkward("float32", 6), op, k, 0, "int64")


@on_both_devices
@pytest.mark.parametrize("source", FLOATS)
def test_floats_become_integers_by_truncating_and_saturating(device, source):
    edges = [sign * 2.0**bits for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64)]
    with np.errstate(all="ignore"):
        x = np.array([*edges, np.nan, np.inf, -np.inf, 0.99, -0.99, 2.5, -2.5]).astype(
            as_dtype(source)
        )
        x = np.concatenate([x, np.nextafter(x, np.zeros_like(x))])
    net = Network()
    tensor = net.add_input("x", x.dtype, x.shape)
    for target in INTEGERS:
        net.mark_output(net.add_cast(tensor, target))
    for target, result in zip(INTEGERS, run(net.build(device=device), x=x), strict=True):
        low, high = np.iinfo(target).min, np.iinfo(target).max
        wanted = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in map(float, x)]
        assert (result.dtype, result.tolist()) == (target, wanted)


@on_both_devices
def test_every_cast_keeps_what_both_dtypes_hold(device):
    for source in ARITHMETIC:
        x = np.array([0, 1, 100]).astype(as_dtype(source))
        net = Network()
        tensor = net.add_input("x", x.dtype, x.shape)
        targets = [name for name in ARITHMETIC if "complex" in name or "complex" not in source]
        for target in targets:
            net.mark_output(net.add_cast(tensor, target))
        for target, result in zip(targets, run(net.build(device=device), x=x), strict=True):
            assert result.dtype.name == target
            assert result.tolist() == [0, 1, 1 if "bool" in (source, target) else 100]


@on_both_devices
@pytest.mark.parametrize(
    ("x", "target", "wanted"),
    [
        (np.float32([-0.0, 1e-45, np.nan]), DataType.BOOL, np.array([False, True, True])),
        (np.int32([-1, 256, 130]), DataType.INT8, np.int8([-1, 0, -126])),
        (np.float32([1e9, 2049, 2051]), DataType.HALF, np.float16([np.inf, 2048, 2052])),
        (np.array(-1e30), DataType.INT32, np.array(-(2**31), "int32")),
        (np.array(0.5), DataType.BOOL, np.array(True)),
    ],
)
def test_casts_that_lose_something(device, x, target, wanted):
    assert_layer(device, lambda net, x: net.add_cast(x, target), [x], wanted)


@on_both_devices
@pytest.mark.parametrize("shape", [(), (0,), (2, 1, 3)])
def test_shape(device, shape):
    assert_layer(device, Network.add_shape, [distinct(*shape)], np.array(shape, "int64"))


def test_a_row_of_a_transposed_slice_of_a_large_table_copies_nothing_else():
    table = distinct(64, 4096)
    net = Network()
    part = net.add_slice(net.add_input("table", "int32", (-1, -1)), (0, 1), (64, 4000), (1, 1))
    rows = configured(net.add_shuffle(part), first_transpose=(1, 0))
    net.mark_output(net.add_gather(rows, net.add_input("i", "int64", (1,)), 0))
    engine = net.build()
    tracemalloc.start()
    try:
        (row,) = run(engine, table=table, i=[7])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(row, [table[:, 8]])
    assert peak < table.nbytes / 2


def test_a_view_that_is_an_output_does_not_share_the_inputs_memory():
    net, x = Network(), distinct(4)
    net.mark_output(
        net.add_shuffle(net.add_slice(net.add_input("x", "int32", (4,)), [3], [4], [-1]))
    )
    engine = net.build()
    assert not np.shares_memory(run(engine, x=x)[0], x)
    engine.run({"x": x}, out=dict.fromkeys(engine.outputs, x))
    assert x.tolist() == [4, 3, 2, 1]


@pytest.mark.double_only
def test_no_layer_waits_for_the_gpu(cupy):
    from cupy import rig

    net = Network()
    x, i = net.add_input("x", "float32", (-1, 3)), net.add_input("i", "int32", (2,))
    flat = net.add_shuffle(x)
    flat.set_input(1, net.add_slice(net.add_shape(x), [1], [2], [-1]))
    for layer in (
        flat,
        net.add_concatenation([x, x]),
        net.add_gather(x, i, 0),
        net.add_select(net.add_cast(x, "bool"), x, x),
        net.add_topk(x, "max", 2, 2).get_output(1),
        net.add_cast(x, "int8"),
        *(configured(net.add_slice(x, (0, 0), (5, 5), (1, 1)), mode=m) for m in ("wrap", "fill")),
    ):
        net.mark_output(layer)
    engine = net.build(device="cuda")
    inputs = {"x": cupy.ones((2, 3), "float32"), "i": cupy.zeros(2, "int32")}
    with rig.watch() as watch:
        engine.run(inputs)
    assert watch.syncs == []


@pytest.mark.parametrize(
    ("add", "error", "message"),
    [
        (lambda n, x, i: n.add_shuffle(np.ones(2)), TypeError, "add_shuffle: input is of type"),
        (lambda n, x, i: n.add_slice(x, 0, (1,), (1,)), TypeError, "add_slice: start is 0"),
        (lambda n, x, i: n.add_concatenation(x), TypeError, "must be a list of tensors"),
        (lambda n, x, i: n.add_concatenation([]), ValueError, "inputs is empty"),
        (lambda n, x, i: n.add_concatenation([x, i]), TypeError, r"inputs\[1\] has dtype int64"),
        (lambda n, x, i: n.add_concatenation([i, constant(n, 1)]), ValueError, "equally many"),
        (lambda n, x, i: n.add_gather(x, x, 0), TypeError, "indices has dtype float32"),
        (lambda n, x, i: n.add_gather_v2(x, x, "nd"), TypeError, "indices has dtype float32"),
        (lambda n, x, i: n.add_gather_v2(x, i, "rows"), ValueError, "default, element, nd"),
        (lambda n, x, i: n.add_gather(x, i, 2), ValueError, "add_gather: axis is 2"),
        (lambda n, x, i: n.add_select(x, x, x), TypeError, "condition has dtype float32"),
        (lambda n, x, i: n.add_select(constant(n, True), x, i), TypeError, "else_input has dtype"),
        (lambda n, x, i: n.add_select(constant(n, [True] * 2), x, x), ValueError, "not broadcast"),
        (lambda n, x, i: n.add_topk(x, "max", 4, 2), ValueError, "k is 4, but .* axis 1"),
        (lambda n, x, i: n.add_topk(x, "max", -1, 2), ValueError, "k is -1"),
        (lambda n, x, i: n.add_topk(x, "max", 1, 3), ValueError, "topk takes one"),
        (lambda n, x, i: n.add_topk(x, "max", 1, 1, "int8"), TypeError, "Use int32 or int64"),
        (lambda n, x, i: n.add_shape(n.add_topk(x, "max", 1, 1)), TypeError, r"get_output\(0\)"),
        (lambda n, x, i: n.add_normalization(x, i, x, 2), TypeError, "scale has dtype int64"),
        (lambda n, x, i: n.add_cast(x, "text"), TypeError, "add_cast: to_type is 'text'"),
        (lambda n, x, i: n.add_cast(constant(n, 1j), "float64"), TypeError, "imaginary"),
    ],
)
def test_a_bad_argument_raises_where_the_layer_is_added(add, error, message):
    net = Network()
    x, i = net.add_input("x", "float32", (2, 3)), net.add_input("i", "int64", (4,))
    with pytest.raises(error, match=message):
        add(net, x, i)


ADD = {
    "shuffle": lambda net, x: net.add_shuffle(x),
    "slice": lambda net, x: net.add_slice(x, (0, 0), (2, 3), (1, 1)),
    "join": lambda net, x: net.add_concatenation([x, constant(net, distinct(4, 3))]),
    "gather": lambda net, x: net.add_gather(x, constant(net, distinct(3, 4)), 1),
}


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("shuffle", {"first_transpose": (0, 0)}, "List each of its 2 axes once"),
        ("shuffle", {"reshape_dims": (6,), "second_transpose": (1, 0)}, r"has shape \(6,\)"),
        ("shuffle", {"reshape_dims": (5,)}, "does not fit"),
        ("shuffle", {"reshape_dims": (4, -1)}, "does not fit"),
        ("shuffle", {"reshape_dims": (0, -1), "zero_is_placeholder": False}, "does not fit"),
        ("shuffle", {"reshape_dims": (-1, -1)}, "apart from one -1"),
        ("shuffle", {"reshape_dims": (2, 3, 0)}, "set zero_is_placeholder to False"),
        ("slice", {"start": (0, 1)}, "reads axis 1 from 1 to 3"),
        ("slice", {"stride": (1,)}, "a number for each of the 2 axes"),
        ("slice", {"shape": (-1, 3)}, r"set_input\(2"),
        ("slice", {"axes": (1, -1)}, "axes"),
        ("join", {"axis": 1}, "may differ only along axis 1"),
        ("gather", {"num_elementwise_dims": 1}, "first 1 lengths must be equal"),
        ("gather", {"num_elementwise_dims": 2}, "allow 0 to 1"),
        ("gather", {"mode": "element"}, "longer only along axis 1"),
        ("gather", {"mode": "nd"}, "from 1 to 2"),
    ],
)
def test_attributes_that_do_not_fit_raise_at_build_and_cite_the_line(kind, attributes, message):
    net = Network()
    layer = ADD[kind](net, net.add_input("x", "int32", (2, 3)))
    net.mark_output(configured(layer, **attributes, metadata="block 3"))
    site = rf"test_moving_layers\.py:{ADD[kind].__code__.co_firstlineno}"
    with pytest.raises(ValueError, match=rf"{site}, metadata 'block 3'\): .*{message}"):
        net.build()
