"""What ONNX's ops share: settings that arrive as tensors."""

from collections.abc import Sequence

from distops.kernels.reduce import as_axes
from distops.network.ops.base import Op
from distops.network.ops.integers import integers
from distops.network.spec import Spec


class Steered(Op):
    """An op on its first input, whose other inputs hold axes, lengths and the like."""

    def value_inputs(self, count: int) -> Sequence[int]:
        return range(1, count)


def known_integers(spec: Spec, argument: str) -> tuple[int, ...]:
    return tuple(value for value in integers(spec, argument) if value is not None)


def known_axes(spec: Spec, ndim: int) -> tuple[int, ...] | None:
    """Return distinct axes from the front, or None if any is known only at run time."""
    axes = integers(spec, "axes")
    if len(axes) > ndim:
        raise ValueError(f"axes holds {len(axes)} axes, but there are only {ndim} dimensions.")
    return None if None in axes else as_axes(axes, ndim, "axes")


def check_counts(values: Sequence[int | None], argument: str) -> None:
    if any(value is not None and value < 0 for value in values):
        raise ValueError(f"{argument} is {list(values)}, but none of them may be negative.")
