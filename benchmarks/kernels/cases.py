"""What the kernels are timed on, and how a result is judged."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.int8))
}
SQUARE = (2048, 2048)
ELEMENTS = math.prod(SQUARE)


@dataclass(frozen=True)
class Case:
    operation: Literal["sum", "max", "argmax", "add"]
    shapes: tuple[tuple[int, ...], ...]  # of the operands
    axis: int | None = None


CASES = {
    "sum-all": Case("sum", (SQUARE,)),
    "sum-rows": Case("sum", (SQUARE,), axis=1),
    "sum-columns": Case("sum", (SQUARE,), axis=0),
    "sum-short-rows": Case("sum", ((ELEMENTS // 8, 8),), axis=1),
    "sum-middle": Case("sum", ((128, 256, 128),), axis=1),
    "max": Case("max", (SQUARE,)),
    "argmax-rows": Case("argmax", (SQUARE,), axis=1),
    "argmax-columns": Case("argmax", (SQUARE,), axis=0),
    "add": Case("add", (SQUARE, SQUARE)),
    "add-broadcast": Case("add", (SQUARE, SQUARE[1:])),
}


def random_values(dtype: np.dtype[Any]) -> Array:
    """Return two rows of values, one for each operand that a case may have."""
    generator, shape = np.random.default_rng(0), (2, ELEMENTS)
    if dtype.kind == "i":
        return generator.integers(-100, 100, shape, dtype)  # no search may stop early, at 127
    return generator.standard_normal(shape, np.float32).astype(dtype)


class Problem:
    """A case with its data. All libraries work on the same memory."""

    def __init__(self, case: Case, values: Array) -> None:
        self.operation, self.axis, self.dtype = case.operation, case.axis, values.dtype
        self.operands = [
            row[: math.prod(shape)].reshape(shape)
            for row, shape in zip(values, case.shapes, strict=False)
        ]
        self._expected = self._solve()
        self.out = np.empty_like(self._expected)

    def spoil_out(self) -> None:
        """Make sure that no library passes on the result of the one before."""
        self.out[...] = ~self._expected if self.out.dtype.kind == "i" else np.nan

    def is_solved_by(self, result: Array) -> bool:
        if result.shape != self._expected.shape:
            return False
        if self.operation != "sum" or self.dtype.kind == "i":
            return np.array_equal(result, self._expected)
        # Orders of summation differ. Partial sums of normal values grow as the root of the count.
        typical_sum = math.sqrt(ELEMENTS / result.size)
        epsilon = float(np.spacing(self.dtype.type(1)))
        tolerance = typical_sum * max(4 * epsilon, 1e-4)
        return bool(np.all(abs(result.astype(float) - self._expected.astype(float)) <= tolerance))

    def _solve(self) -> Array:
        wide = [x.astype(np.int64 if x.dtype.kind == "i" else np.float64) for x in self.operands]
        if self.operation == "add":
            return np.asarray(np.add(*wide)).astype(self.dtype)
        result = np.asarray(getattr(np, self.operation)(wide[0], axis=self.axis))
        return result if self.operation == "argmax" else result.astype(self.dtype)
