"""The local kernels on one GPU, beside CuPy, PyTorch and a plain copy."""

import copy
import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.contestant import BenchmarkError
from benchmarks.kernels import libraries
from benchmarks.kernels.cases import CASES, DTYPES, ELEMENTS, Array, Case, Problem
from benchmarks.kernels.libraries import Call
from benchmarks.kernels.table import print_row
from distops.bench.devices import Gpu

TARGET_SHARE = 0.85
FEWEST_ELEMENTS = max(math.prod(case.shapes[0][1:]) for case in CASES.values())
_TURNS = 5
_BATCH_SECONDS = 0.02


class CudaPyTorch(libraries.PyTorch):
    """The environment's own PyTorch, on the memory of CuPy's arrays."""

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self.version = self._torch.__version__
        self.has_gpu = self._torch.cuda.is_available()

    def calls(self, problem: Problem) -> list[Call]:
        with self._torch.device("cuda"):  # for the outputs that it allocates
            return super().calls(problem)

    def _tensor(self, array: Any) -> Any:
        bits = self._torch.from_dlpack(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(self._torch, array.dtype.name))


class Solved(Problem):
    """A problem whose exact solution is known, since finding it takes the host seconds."""

    def __init__(self, case: Case, values: Array, solution: Array) -> None:
        self._solution = solution
        super().__init__(case, values)

    def is_solved_by(self, result: Array) -> bool:
        bits = f"u{result.itemsize}"
        is_exact = result.dtype == self._expected.dtype and np.array_equal(
            result.view(bits), self._expected.view(bits)
        )
        return is_exact or super().is_solved_by(result)

    def _solve(self) -> Array:
        solution = self._solution
        return solution if self.operation == "argmax" else solution.astype(self.dtype)


def _solve(case: Case, numbers: Array) -> Array:
    """NumPy sums int8 in int64, and two of these numbers add up within int8."""
    operands = _operands(case.shapes, numbers)
    axis = {} if case.operation == "add" else {"axis": case.axis}
    return np.asarray(getattr(np, case.operation)(*operands, **axis))


def _operands(shapes: Sequence[tuple[int, ...]], values: Array) -> list[Array]:
    return [values[at, : math.prod(shape)].reshape(shape) for at, shape in enumerate(shapes)]


def compare(gpu: Gpu, dtypes: Sequence[str], cases: Sequence[str], elements: int) -> None:
    pytorch = _find_pytorch()
    print(f"\n{elements:,} elements, in microseconds; the share is of a copy's bytes a second")
    print_row("", "copy GB/s", "distops", "CuPy", "PyTorch", "speed-up", "share")
    shares = {}
    # Small whole numbers: every dtype holds them, and float32 sums them exactly in any order.
    normal = np.random.default_rng(0).standard_normal((2, elements), np.float32)
    numbers = np.rint(2 * normal).astype(np.int8)
    resized = {case: _resized(CASES[case], elements) for case in cases}
    solutions = {case: _solve(resized[case], numbers) for case in cases}
    for dtype in dtypes:
        values = numbers.astype(DTYPES[dtype])
        values_there: Any = gpu.xp.asarray(values)
        for case in cases:
            problem, label = Solved(resized[case], values, solutions[case]), f"{dtype} {case}"
            seconds = _time_problem(gpu, problem, values_there, pytorch, label)
            copy_rate = 2 * problem.operands[0].nbytes / seconds.pop("copy")  # read and written
            ours = seconds.pop("distops")
            share = sum(x.nbytes for x in (*problem.operands, problem.out)) / ours / copy_rate
            if problem.operation != "add":
                shares[label] = share
            peers = (
                f"{seconds[n] * 1e6:.1f}" if n in seconds else "-" for n in ("CuPy", "PyTorch")
            )
            speedup = f"{min(seconds.values()) / ours:.2f}" if seconds else "-"
            rate, time = f"{copy_rate / 1e9:.0f}", f"{ours * 1e6:.1f}"
            print_row(label, rate, time, *peers, speedup, f"{share:.0%}")
    print("All timed calls gave right results.")
    if shares:
        lowest = min(shares, key=shares.__getitem__)
        met = sum(share >= TARGET_SHARE for share in shares.values())
        print(
            f"{met} of {len(shares)} reductions reach the target, {TARGET_SHARE:.0%} of the copy "
            f"bandwidth. The lowest is {lowest}, at {shares[lowest]:.0%}."
        )


def _find_pytorch() -> CudaPyTorch | None:
    if find_spec("torch") is None:
        print("PyTorch is left out: it is not installed.")
        return None
    pytorch = CudaPyTorch()
    print(
        f"PyTorch {pytorch.version}" + ("" if pytorch.has_gpu else " is left out: it has no CUDA.")
    )
    return pytorch if pytorch.has_gpu else None


def _resized(case: Case, elements: int) -> Case:
    """Return the case with a longer or shorter first axis."""
    full = case.shapes[0]
    resized = (full[0] * elements // ELEMENTS, *full[1:])
    return replace(case, shapes=tuple(resized if shape == full else shape for shape in case.shapes))


def _time_problem(
    gpu: Gpu, problem: Problem, values: Any, pytorch: CudaPyTorch | None, label: str
) -> dict[str, float]:
    cupy = gpu.xp
    problem.spoil_out()
    spoilt = cupy.asarray(problem.out)
    there = copy.copy(problem)
    there.operands = _operands([x.shape for x in problem.operands], values)
    there.out = spoilt.copy()

    def is_right(call: Call) -> bool:
        cupy.copyto(there.out, spoilt)
        result = call()
        return problem.is_solved_by(
            gpu.to_host(result if isinstance(result, cupy.ndarray) else there.out)
        )

    calls = {"distops": libraries.distops_calls(there)}
    if not all(map(is_right, calls["distops"])):
        raise BenchmarkError(f"distops got a wrong result for {label}.")
    peers = {"CuPy": _cupy_calls(cupy, there)} | (
        {"PyTorch": pytorch.calls(there)} if pytorch else {}
    )
    for name, ways in peers.items():
        for call in ways:
            try:
                fault = None if is_right(call) else "its result is wrong"
            except Exception as error:  # each has its own way to refuse a dtype
                fault = f"{type(error).__name__}: {error}".splitlines()[0]
            if fault:
                print(f"A call of {name} for {label} is left out: {fault}")
            else:
                calls.setdefault(name, []).append(call)
    x = there.operands[0]
    calls["copy"] = [partial(cupy.copyto, cupy.empty_like(x), x)]
    return _race(gpu, calls)


def _cupy_calls(cupy: Any, problem: Problem) -> list[Call]:
    x: Any = problem.operands[0]
    axis, out = problem.axis, problem.out
    match problem.operation:
        case "sum":
            # CuPy's choice between CUB and its own kernels depends on the dtype that it sums in.
            wide = np.int64 if x.dtype.kind == "i" else np.float32
            return [
                partial(x.sum, axis, x.dtype, out),
                lambda: x.sum(axis, wide).astype(x.dtype, copy=False),
            ]
        case "max" | "argmax":
            return [partial(getattr(x, problem.operation), axis, out)]
        case "add":
            return [partial(cupy.add, x, problem.operands[1], out)]


def _race(gpu: Gpu, calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """Return each library's median seconds for a call, by its fastest way. They take turns."""
    ways = [(name, call) for name in calls for call in calls[name]]
    sizes = [math.ceil(_BATCH_SECONDS / _time_batch(gpu, call, 1)) for _, call in ways]
    batches: list[list[float]] = [[] for _ in ways]
    for turn in range(_TURNS):
        for index in np.roll(range(len(ways)), turn):
            batches[index].append(_time_batch(gpu, ways[index][1], sizes[index]))
    seconds = dict.fromkeys(calls, math.inf)
    for (name, _), times in zip(ways, batches, strict=True):
        seconds[name] = min(seconds[name], median(times))
    return seconds


def _time_batch(gpu: Gpu, call: Call, calls: int) -> float:
    gpu.drain()
    start = perf_counter()
    for _ in range(calls):
        call()
    gpu.drain()
    return (perf_counter() - start) / calls
