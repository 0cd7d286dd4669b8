"""The cast layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from distops.arrays import Array
from distops.dtypes import DType, as_dtype, check_arithmetic
from distops.kernels.floats import assign, converted
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


@dataclass(frozen=True)
class Cast(Op):
    to_type: DType

    kind = "cast"
    is_pointwise = True
    attributes: ClassVar[Mapping[str, Converter]] = {"to_type": as_dtype}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        check_arithmetic(dtype, "input")
        check_arithmetic(self.to_type, "the result")
        if dtype.kind == "c" and self.to_type.kind != "c":
            raise TypeError(
                f"input is {dtype}, and {self.to_type} would drop its imaginary parts. Pass the "
                "real parts as an input of their own."
            )
        return (Spec(self.to_type, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        source, target = inputs[0].dtype, self.to_type
        if source.kind not in "biuc" and target.kind == "b":
            return _testing(setting.arrays, source)
        if source.kind not in "biuc" and target.kind in "iu":
            return _saturating(setting.arrays, source, target)
        if source != target and "bfloat16" in (source.name, target.name):
            # Libraries differ in which other conversions they have, and in how those round.
            return lambda x, out: assign(converted(setting.arrays, x, np.float32), out)
        return assign

    def __str__(self) -> str:
        return f"cast to {self.to_type}"


def _testing(xp: Any, source: DType) -> Kernel:
    """Compare the bits, since CuPy takes a denormal for 0."""
    bits, all_but_sign = f"i{source.itemsize}", 2 ** (8 * source.itemsize - 1) - 1
    return lambda x, out: xp.not_equal(x.view(bits) & all_but_sign, 0, out=out)


def _saturating(xp: Any, source: DType, target: DType) -> Kernel:
    """Convert only values in range, as processors disagree on the rest."""
    wide, limits = "float64" if source.itemsize == 8 else "float32", np.iinfo(target)
    low, beyond = float(limits.min), float(limits.max + 1)  # both exact
    least, most = (xp.asarray(np.array(limit, target)) for limit in (limits.min, limits.max))

    def convert(x: Array, out: Array) -> None:
        x = x.astype(wide, copy=False)
        out[...] = xp.where((x >= low) & (x < beyond), x, 0)
        xp.copyto(out, least, where=x < low)
        xp.copyto(out, most, where=x >= beyond)

    return convert
