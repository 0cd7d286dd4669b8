"""On a GPU, ONNX's operators keep the CPU's rules where CuPy's own functions have others."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.math_layers import assert_same_bits
from support.onnx_models import parse

from distops import Network

TYPES = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float", "float64": "double"}
FLUSHED = ["float32", "bfloat16"]


def declared(name, x):
    return f"{TYPES.get(x.dtype.name, x.dtype.name)}[{','.join(map(str, x.shape))}] {name}"


def on_gpu(node, wanted, opset=28, **inputs):
    """Return what `node` gives, which must have the dtype and shape of `wanted`."""
    arguments = ", ".join(itertools.starmap(declared, inputs.items()))
    text = f"({arguments}) => ({declared('y', wanted)}) {{ y = {node} }}".replace("[]", "")
    return Network.from_onnx(parse(text, opset)).build(device="cuda").run(inputs)["y"].get()


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(float)


def step(dtype):
    return float(ml_dtypes.finfo(dtype).smallest_subnormal)


@pytest.mark.parametrize("dtype", [*TYPES, "int8", "int64", "uint64"])
def test_mod_gives_numpys_bits(cupy, dtype):
    if dtype in TYPES:
        sizes = [0, 3 * step(dtype), 7 * step(dtype), 0.1, 3, 6e4, np.inf, np.nan]
        edges = np.array([*sizes, *np.negative(sizes)]).astype(dtype)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = np.array([least, most, most - 2, 0, 1, 7, *([-1, -7] if least else [])], dtype)
    a, b = edges[:, None], edges[None]
    for fmod, function in enumerate([np.remainder, np.fmod]):
        with np.errstate(all="ignore"):
            wanted = function(a, b)
        assert_same_bits(on_gpu(f"Mod<fmod={fmod}>(a, b)", wanted, a=a, b=b), wanted, function)


@pytest.mark.parametrize("dtype", FLUSHED)
def test_cumsum_keeps_denormals(cupy, dtype):
    x = whole(3, 9) * step(dtype)
    wanted = np.cumsum(x[:, ::-1], 1)[:, ::-1].astype(dtype)
    got = on_gpu("CumSum<reverse=1>(x, axis)", wanted, x=x.astype(dtype), axis=np.array(1))
    np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("dtype", FLUSHED)
@pytest.mark.parametrize("operator", ["Log1p", "Expm1"])
def test_functions_near_zero_keep_denormals(cupy, operator, dtype):
    pytest.importorskip("onnx", minversion="1.24")  # the first to have opset 29
    x = (np.array([1, -2, 5, 100]) * step(dtype)).astype(dtype)
    assert_same_bits(on_gpu(f"{operator}(x)", x, 29, x=x), x, operator)


EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "i,i": [(5,), (5,)],
    "ij->j": [(3, 4)],
    "bA": [(2, 3)],
    "i,j->ji": [(2,), (3,)],
    "ij,ij->ij": [(2, 3), (1, 3)],
    "ij,jk->ki": [(2, 1), (3, 4)],
    "iji,k->jk": [(3, 2, 3), (4,)],
    "iii": [(3, 3, 3)],
    "...ij,...jk": [(2, 1, 2, 3), (4, 3, 2)],
    "a...b,b->...a": [(2, 3, 4, 2), (2,)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 2), (2, 3, 5, 2)],
    "ij,kl,jk,l->i": [(2, 3), (2, 2), (3, 2), (2,)],
    ",ij->ji": [(), (2, 3)],
    "ab,bc->ac": [(2, 0), (0, 3)],
    "ab,bc->ca": [(0, 2), (2, 3)],
}


@pytest.mark.parametrize("dtype", [*FLUSHED, "int32"])
def test_einsum_keeps_denormals(cupy, dtype):
    for equation, shapes in EQUATIONS.items():
        operands = [whole(*shape, seed=at) for at, shape in enumerate(shapes)]
        operands[0] = operands[0] * (1 if dtype == "int32" else step(dtype))
        wanted = np.array(np.einsum(equation, *operands)).astype(dtype)
        inputs = {f"x{at}": np.array(x).astype(dtype) for at, x in enumerate(operands)}
        got = on_gpu(f'Einsum<equation="{equation}">({", ".join(inputs)})', wanted, **inputs)
        np.testing.assert_array_equal(got, wanted, equation, strict=True)


# Each has an index for the last axis, of length 3, in the last place of `at`.
INDEXED = {
    "Gather<axis=1>(x, at)": ([0, 2], (2, 2)),
    "GatherElements<axis=1>(x, at)": ([[0], [2]], (2, 1)),
    "GatherND(x, at)": ([[0, 1], [1, 2]], (2,)),
    "ScatterND(x, at, new)": ([[0, 1], [1, 2]], (2, 3)),
}


@pytest.mark.parametrize("node", INDEXED)
def test_an_index_out_of_range_raises_and_nothing_is_written(device, node):
    at, shape = np.array(INDEXED[node][0]), INDEXED[node][1]
    inputs = {"x": np.arange(6, dtype="f4").reshape(2, 3), "at": at, "new": np.array([8, 9], "f4")}
    arguments = ", ".join(itertools.starmap(declared, inputs.items()))
    before = np.full(shape, -1, "f4")
    model = parse(f"({arguments}) => ({declared('y', before)}) {{ [pick] y = {node} }}")
    engine = Network.from_onnx(model).build(device=device)
    out = engine.run(inputs)["y"]
    wanted = out.tolist()
    out.fill(-1)
    for index in (3, -4, 2**40):
        at.flat[-1] = index
        with pytest.raises(ValueError, match=f"index {index} is outside an axis of length 3") as it:
            engine.run(inputs, out={"y": out})
        assert "node 'pick'" in it.exconly()
        assert out.tolist() == before.tolist()
    at.flat[-1] = -1
    assert engine.run(inputs)["y"].tolist() == wanted
