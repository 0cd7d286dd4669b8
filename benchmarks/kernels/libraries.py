"""How each library solves a problem. Where it has several ways, the fastest counts."""

import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import distops
import distops.kernels  # its import sets the threads, so it must come before `set_threads`
from benchmarks.harness.peers import HOMES, install
from benchmarks.kernels.cases import Array, Problem
from distops import _core

TORCH = "torch==2.13.0"

Call = Callable[[], Any]


def distops_calls(problem: Problem) -> list[Call]:
    x, axis, out = problem.operands[0], problem.axis, problem.out
    match problem.operation:
        case "sum" | "max":
            return [partial(distops.reduce, x, problem.operation, axis, out=out)]
        case "argmax":
            assert axis is not None
            return [partial(distops.reduce_extreme, x, axis, "argmax")]
        case "add":
            return [partial(distops.elementwise, x, problem.operands[1], "sum", out=out)]


def numpy_calls(problem: Problem) -> list[Call]:
    x, axis, out = problem.operands[0], problem.axis, problem.out
    match problem.operation:
        case "sum" if x.itemsize == 2:
            return [partial(_sum_in_float32, x, axis, np.empty(out.shape, np.float32), out)]
        case "sum":
            return [partial(np.add.reduce, x, axis, x.dtype, out)]
        case "max":
            return [partial(np.maximum.reduce, x, axis, out=out)]
        case "argmax":
            return [partial(x.argmax, axis, out)]
        case "add":
            return [partial(np.add, x, problem.operands[1], out)]


def _sum_in_float32(x: Array, axis: int | None, sums: Array, out: Array) -> Array:
    """Left to itself, NumPy rounds 16-bit floats after each addition and fails the check."""
    out[...] = np.add.reduce(x, axis, sums.dtype, out=sums)
    return out


def bare_read(problem: Problem) -> Call:
    """Return a pass over the operands on one thread: an integer maximum outruns the memory."""
    words = [x.reshape(-1).view(np.uint32) for x in problem.operands]
    return lambda: [np.maximum.reduce(x) for x in words]


class PyTorch:
    def __init__(self) -> None:
        home = HOMES / "torch"
        install("PyTorch", home, [TORCH])
        # Loaded into this process, so that it is timed on the very same pages as the others.
        sys.path.insert(0, sysconfig.get_path("platlib", "venv", {"platbase": str(home)}))
        import torch

        self._torch = torch
        self.version = torch.__version__

    def set_threads(self, threads: int) -> None:
        self._torch.set_num_threads(threads)

    def calls(self, problem: Problem) -> list[Call]:
        torch, axis = self._torch, problem.axis
        x, *others, out = map(self._tensor, [*problem.operands, problem.out])
        match problem.operation:
            case "sum":
                return [partial(torch.sum, x, axis, dtype=x.dtype, out=out)]
            case "max":
                return [partial(torch.amax, x, out=out), partial(torch.max, x, out=out)]
            case "argmax":
                pair = (torch.empty(out.shape, dtype=x.dtype), out)
                return [
                    partial(torch.argmax, x, axis, out=out),
                    lambda: torch.max(x, axis, out=pair).indices,
                ]
            case "add":
                return [partial(torch.add, x, *others, out=out)]

    def _tensor(self, array: Array) -> Any:
        bits = self._torch.from_numpy(array.view(f"i{array.itemsize}"))  # it refuses bfloat16
        return bits.view(getattr(self._torch, array.dtype.name))


def set_threads(pytorch: PyTorch, threads: int) -> None:
    """NumPy's kernels have one thread, whatever is asked."""
    _core.set_threads(threads)
    pytorch.set_threads(threads)
