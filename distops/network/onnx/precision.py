"""The floats that an expanded operator works in.

ONNX's function bodies round after every step, often to 16 bits, and some cast float64 to float32.
Here no float in a body is narrower than float32 or than the operator's inputs.
"""

import numpy as np
from onnx.defs import OpSchema
from onnx.helper import np_dtype_to_tensor_dtype

from distops.dtypes import DType
from distops.kernels.floats import FLOATS
from distops.network.onnx.context import Context, Tensors
from distops.network.onnx.model import dtype_of


def widest(inputs: Tensors) -> DType:
    has_doubles = any(x is not None and x.dtype == np.float64 for x in inputs)
    return np.dtype(np.float64 if has_doubles else np.float32)


def at_least(element_type: int, working: DType) -> int:
    return int(np_dtype_to_tensor_dtype(_wide(dtype_of(element_type), working)))


def widened(on: Context, tensors: Tensors, working: DType) -> Tensors:
    return [x and on.cast(x, _wide(x.dtype, working)) for x in tensors]


def narrowed(on: Context, outputs: Tensors, schema: OpSchema, inputs: Tensors) -> Tensors:
    """Give each output the dtype of the input whose type it shares in the operator's schema."""
    pairs = zip(schema.inputs, inputs, strict=False)
    dtypes = {formal.type_str: x.dtype for formal, x in reversed(list(pairs)) if x is not None}
    return [
        y and on.cast(y, dtypes.get(formal.type_str, y.dtype))
        for formal, y in zip(schema.outputs, outputs, strict=False)
    ]


def _wide(dtype: DType, working: DType) -> DType:
    return working if dtype.name in FLOATS and dtype.itemsize < working.itemsize else dtype
