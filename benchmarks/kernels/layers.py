"""Time the kernels of a transformer's layers beside NumPy and PyTorch, in turns, on one thread."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from timeit import Timer
from typing import Any

import numpy as np
import torch

from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels.race import race
from distops import ActivationType, UnaryOperation, _core
from distops.arrays import Array
from distops.kernels.activation import activation
from distops.kernels.rows import normalization, softmax
from distops.kernels.unary import unary

SHAPES = ((1, 768), (1, 3072), (12, 40), (1024, 3072))
Calls = dict[str, Callable[[], Any]]


def numpy_gelu_tanh(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def numpy_softmax(x: Array, out: Array) -> Array:
    np.exp(np.subtract(x, x.max(-1, keepdims=True), out), out)
    out /= out.sum(-1, keepdims=True)
    return out


def numpy_layer_norm(x: Array, scale: Array, bias: Array, out: Array) -> Array:
    np.subtract(x, x.mean(-1, keepdims=True), out)
    out *= 1 / np.sqrt(np.vecdot(out, out)[:, None] / x.shape[-1] + 1e-5)
    out *= scale
    out += bias
    return out


def contests(x: Array, out: Array) -> Iterator[tuple[str, Calls]]:
    """Yield each function's calls. That of distops fills `out`, and the others return a result."""
    scale, bias = x[0] + 1, x[-1] - 1
    t, t_scale, t_bias, t_out = map(torch.from_numpy, (x, scale, bias, np.empty_like(x)))
    gelu, dtype = torch.nn.functional.gelu, x.dtype
    norm = normalization(np, dtype, (x.shape, scale.shape, bias.shape), (1,), 1e-5)
    yield "erf", {
        "distops": partial(unary(np, dtype, UnaryOperation.ERF), x, out),
        "PyTorch": partial(torch.erf, t, out=t_out),
    }  # fmt: skip
    yield "gelu_erf", {
        "distops": partial(activation(np, dtype, ActivationType.GELU_ERF, ()), x, out),
        "PyTorch": partial(gelu, t, out=t_out),
    }  # fmt: skip
    yield "gelu_tanh", {
        "distops": partial(activation(np, dtype, ActivationType.GELU_TANH, ()), x, out),
        "NumPy": partial(numpy_gelu_tanh, x),
        "PyTorch": partial(gelu, t, approximate="tanh", out=t_out),
    }  # fmt: skip
    yield "softmax", {
        "distops": partial(softmax(np, dtype, x.shape, 1), x, out),
        "NumPy": partial(numpy_softmax, x, np.empty_like(x)),
        "PyTorch": partial(torch.softmax, t, 1, out=t_out),
    }  # fmt: skip
    yield "layer norm", {
        "distops": partial(norm, x, scale, bias, out),
        "NumPy": partial(numpy_layer_norm, x, scale, bias, np.empty_like(x)),
        "PyTorch": partial(torch.layer_norm, t, scale.shape, t_scale, t_bias),
    }  # fmt: skip


def main() -> None:
    _core.set_threads(1)
    torch.set_num_threads(1)
    libraries = ("distops", "NumPy", "PyTorch")
    print(f"float32, in microseconds; {_core.instruction_set()}, PyTorch {torch.__version__}")
    print(" " * 24, *(f"{name:>9}" for name in libraries))
    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        out = np.empty_like(x)
        for label, calls in contests(x, out):
            _, *results = (call() for call in calls.values())
            if not all(np.allclose(out, np.asarray(each), atol=1e-5) for each in results):
                raise BenchmarkError(f"the libraries disagree on {label} of shape {shape}.")
            seconds = race({name: [Timer(call)] for name, call in calls.items()})
            cells = (f"{seconds[name] * 1e6:.2f}" if name in seconds else "-" for name in libraries)
            print(f"{label:11} {shape!s:12}", *(f"{cell:>9}" for cell in cells))


if __name__ == "__main__":
    main()
