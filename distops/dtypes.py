"""Element types: which ones arithmetic takes, and their names between ranks."""

from functools import lru_cache
from typing import Any

import numpy as np

from distops.enums import BitwiseOperation, DataType, ReduceOperation, Reduction

DType = np.dtype[Any]
Array = np.ndarray[Any, Any]  # for the GPU kinds a cupy.ndarray, which has most of its interface

# A name's position is its code in the core: see DType in csrc/dtypes.h.
ARITHMETIC = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip

_TENSORRT_NAMES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.INT8: "int8",
    DataType.INT32: "int32",
    DataType.BOOL: "bool",
    DataType.UINT8: "uint8",
    DataType.FP8: "float8_e4m3fn",
    DataType.BF16: "bfloat16",
    DataType.INT64: "int64",
}


def as_dtype(value: Any, argument: str = "dtype") -> DType:
    """Return the native dtype that a `DataType`, a name or anything NumPy takes stands for."""
    if isinstance(value, DataType):
        value = _TENSORRT_NAMES[value]
    if isinstance(value, str) and value.startswith(("bfloat16", "float8_")):
        import ml_dtypes  # noqa: F401  (teaches NumPy these names; slow, so only on demand)
    try:
        return native(np.dtype(value))
    except TypeError:
        raise TypeError(
            f"{argument} is {value!r}, which is no dtype. Pass a NumPy dtype, a name such as "
            "'float32', or a DataType."
        ) from None


def native(dtype: DType) -> DType:
    # isnative does not look inside a field that is itself an array.
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


@lru_cache(maxsize=256)
def code(dtype: DType) -> int:
    """Return the core's code for a dtype that arithmetic takes."""
    return ARITHMETIC.index(dtype.name)


def of_code(number: int) -> DType:
    return as_dtype(ARITHMETIC[number])


def check_arithmetic(dtype: DType, argument: str = "x") -> None:
    try:
        code(dtype)
    except ValueError:
        raise TypeError(
            f"{argument} has dtype {dtype}, which arithmetic does not take. Convert it to one of: "
            f"{', '.join(ARITHMETIC)}."
        ) from None


def check_reducible(dtype: DType, op: Reduction, argument: str = "x") -> None:
    """Raise TypeError unless `op` is defined on `dtype`."""
    check_arithmetic(dtype, argument)
    if isinstance(op, BitwiseOperation) and dtype.kind not in "biu":
        raise TypeError(f"{argument} is {dtype}, which has no {op.name}. Pass integers or bools.")
    if dtype.kind == "b" and op is ReduceOperation.AVG:
        raise TypeError(f"{argument} is bool, which has no AVG. Convert it to a float dtype first.")
    if dtype.kind == "c" and op in (ReduceOperation.MAX, ReduceOperation.MIN):
        raise TypeError(
            f"{argument} is {dtype}, which has no order and so no {op.name}. Reduce the real parts "
            "or the magnitudes."
        )


def empty_value(dtype: DType, op: Reduction) -> float:
    """Return what reducing no elements gives."""
    if isinstance(op, BitwiseOperation):
        return np.invert(dtype.type(0)).item() if op is BitwiseOperation.BAND else 0
    lowest: float = -np.inf
    highest: float = np.inf
    mean: float = np.nan
    if dtype.kind == "b":
        lowest, highest = False, True
    elif dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        mean = -128 if dtype == np.int8 else 0  # TensorRT's int8 is quantized, and this is its NaN
    return (0, 1, lowest, highest, mean)[op]


@lru_cache(maxsize=256)
def encode(dtype: DType) -> Any:
    """Return plain data that is equal for dtypes that differ at most in byte order."""
    dtype = native(dtype)
    if dtype.subdtype is not None:
        return encode(dtype.base), dtype.shape
    if dtype.fields is not None and dtype.names is not None:
        fields = ((name, *dtype.fields[name][:2]) for name in dtype.names)
        return tuple((name, encode(kind), at) for name, kind, at in fields), dtype.itemsize
    return dtype.str if dtype.type in (np.str_, np.bytes_, np.void) else dtype.name


@lru_cache(maxsize=256)
def decode(encoded: Any) -> DType:
    """Undo `encode`."""
    if isinstance(encoded, str):
        if encoded.partition("[")[0] not in np.sctypeDict and encoded[0].isalpha():
            import ml_dtypes  # noqa: F401  (a peer sent one of its types)
        return np.dtype(encoded)
    inner, extent = encoded
    if isinstance(extent, tuple):
        return np.dtype((decode(inner), extent))
    return np.dtype(
        {
            "names": [name for name, _, _ in inner],
            "formats": [decode(kind) for _, kind, _ in inner],
            "offsets": [at for _, _, at in inner],
            "itemsize": extent,
        }
    )
