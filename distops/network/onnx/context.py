"""What an operator's converter works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from distops.dtypes import DType
from distops.network.handles import Layer, Tensor
from distops.network.onnx.ops.views import Slice
from distops.network.ops.base import Op
from distops.network.spec import Spec

if TYPE_CHECKING:
    from distops.network.builder import Network

# Takes a Context, then the node's inputs by position (None for one that is left out) and its
# attributes by keyword. A node with an attribute that its converter does not name is refused.
Converter = Callable[..., Tensor | Sequence[Tensor]]
Tensors = Sequence[Tensor | None]


@dataclass(frozen=True)
class Context:
    """The network, the number of outputs that the node has, and shorthands for adding layers."""

    net: "Network"
    output_count: int

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        return only(self.net._add(op, **{f"input{at}": x for at, x in enumerate(inputs)}))

    def constant(self, values: Any, dtype: Any = np.int64) -> Tensor:
        array = np.asarray(values, dtype)
        return only(self.net.add_constant(array.shape, array))

    def known(self, x: Tensor) -> tuple[Any, ...] | None:
        """Return the flat values of a small tensor, if no run can change them."""
        spec: Spec = x._spec()
        return spec.numbers(x.name) if spec.is_known else None

    def unary(self, x: Tensor, op: str) -> Tensor:
        return only(self.net.add_unary(x, op))

    def binary(self, a: Tensor, b: Tensor | float, op: str) -> Tensor:
        b = b if isinstance(b, Tensor) else self.constant(b, a.dtype)
        return only(self.net.add_elementwise(a, b, op))

    def select(self, condition: Tensor, a: Tensor | float, b: Tensor) -> Tensor:
        a = a if isinstance(a, Tensor) else self.constant(a, b.dtype)
        return only(self.net.add_select(condition, a, b))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else only(self.net.add_cast(x, dtype))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        layer = self.net.add_shuffle(x)
        layer.reshape_dims = shape
        return only(layer)

    def lengths(self, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
        """Return `x.shape[start:end]` as a tensor."""
        shape, ndim = only(self.net.add_shape(x)), len(x.shape)
        start, end, _ = slice(start, end).indices(ndim)
        if (start, end) == (0, ndim):
            return shape
        return self.add(Slice(), shape, *(self.constant([n]) for n in (start, end, 0, 1)))


def only(layer: Layer) -> Tensor:
    return layer.get_output(0)
