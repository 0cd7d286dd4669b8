"""matrix_multiply, and the rules for its shapes and dtypes."""

from typing import Any

import numpy as np

from distops import dtypes
from distops._core import Matmul
from distops.arrays import GPU_KINDS, Kind, Shape, as_array, as_kind, as_out, usable
from distops.dtypes import DType
from distops.enums import MatrixOperation, as_member, spellings
from distops.errors import in_call
from distops.kernels import blas
from distops.kernels.placement import one_gpu
from distops.kernels.shapes import DYNAMIC, broadcast

_native = Matmul(spellings(MatrixOperation), blas.multiply).multiply


def matrix_multiply(
    a: Any,
    b: Any,
    op_a: MatrixOperation | str = "none",
    op_b: MatrixOperation | str = "none",
    *,
    out: Any = None,
) -> Any:
    """Return the products of the matrices in the last two dimensions; the others broadcast.

    TRANSPOSE swaps an operand's last two dimensions. VECTOR reads `[..., K]` as a collection of
    vectors, and leaves no dimension of its own in the result.
    """
    if (result := _native(a, b, op_a, op_b, out)) is not NotImplemented:
        return result
    try:
        return _converted(a, b, op_a, op_b, out)
    except Exception as error:
        raise in_call(error, "matrix_multiply") from None


def product_dtype(a: DType, b: DType, names: tuple[str, str] = ("a", "b")) -> DType:
    """Return the dtype of a product, or raise TypeError."""
    dtypes.check_arithmetic(a, names[0])
    dtypes.check_arithmetic(b, names[1])
    if dtypes.code(a) != dtypes.code(b):
        raise TypeError(
            f"{names[0]} has dtype {a.name} and {names[1]} has dtype {b.name}, but both must have "
            "one dtype. Convert one of them."
        )
    return dtypes.native(a)


def product_shape(
    a: Shape,
    op_a: MatrixOperation,
    b: Shape,
    op_b: MatrixOperation,
    names: tuple[str, str] = ("a", "b"),
) -> Shape:
    """Return the shape of a product, or raise ValueError. Lengths may be DYNAMIC."""
    a_batch, a_matrix = _read(a, op_a, names[0])
    b_batch, b_matrix = _read(b, op_b, names[1])
    (*rows, a_inner), (b_inner, *columns) = a_matrix, b_matrix
    given = f"{names[0]} has shape {a} ({op_a.name}) and {names[1]} has shape {b} ({op_b.name})"
    if a_inner != b_inner and DYNAMIC not in (a_inner, b_inner):
        raise ValueError(
            f"{given}, so rows of {a_inner} meet columns of {b_inner}. These lengths must be "
            "equal; TRANSPOSE swaps an operand's last two dimensions."
        )
    batch = broadcast(a_batch, b_batch)
    if batch is None:
        raise ValueError(
            f"{given}, but the batch dimensions {a_batch} and {b_batch} do not broadcast. Counted "
            "from the last, each pair must be equal or hold a 1."
        )
    return (*batch, *rows, *columns)


def _read(shape: Shape, op: MatrixOperation, name: str) -> tuple[Shape, Shape]:
    """Return the batch dimensions, and those of a matrix or vector as `op` reads it."""
    own = 1 if op is MatrixOperation.VECTOR else 2
    if len(shape) < own:
        needs = "a dimension" if own == 1 else "two dimensions"
        way_out = "Use VECTOR for a vector." if shape else "Use elementwise PROD to scale."
        raise ValueError(f"{name} has shape {shape}, but {op.name} needs {needs}. {way_out}")
    batch, matrix = shape[:-own], shape[-own:]
    return batch, matrix[::-1] if op is MatrixOperation.TRANSPOSE else matrix


def _converted(a: Any, b: Any, op_a: Any, op_b: Any, out: Any) -> Any:
    op_a, op_b = as_member(MatrixOperation, op_a, "op_a"), as_member(MatrixOperation, op_b, "op_b")
    (a, a_kind), (b, b_kind) = as_array(a, "a"), as_array(b, "b")
    shape = product_shape(a.shape, op_a, b.shape, op_b)
    dtype = product_dtype(a.dtype, b.dtype)
    if a_kind in GPU_KINDS or b_kind in GPU_KINDS:
        import distops.kernels.cuda as cuda

        kind: Kind = "torch-cuda" if "torch-cuda" in (a_kind, b_kind) else "cupy"
        target = None if out is None else as_out(out, shape, dtype, gpu=True)
        with one_gpu(kind, a=a, b=b, out=target):
            product = cuda.multiply(a, op_a, b, op_b, shape, target)
            return as_kind(product, kind) if out is None else out
    target = None if out is None else as_out(out, shape, dtype)
    a, b = usable(a), usable(b)
    if target is None:
        result = _native(a, b, op_a, op_b, None)
        return as_kind(np.asarray(result), "torch") if "torch" in (a_kind, b_kind) else result
    if _native(a, b, op_a, op_b, target) is NotImplemented:  # swapped, unaligned or overlapping
        target[...] = _native(a, b, op_a, op_b, None)
    return out
