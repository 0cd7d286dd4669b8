"""Conversions between NumPy's dtypes and MPI's datatypes."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distops.dtypes import DType, as_dtype
from distops.MPI.constants import ORDER_C
from distops.MPI.datatypes import Datatype, Definition, pair_dtype

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]


def from_numpy_dtype(dtype: DTypeLike) -> Datatype:
    """Return a new datatype with the layout of `dtype`, for the caller to commit and free."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise ValueError(f"from_numpy_dtype: {dtype} holds objects. Send them with comm.send.")
    if not dtype.isnative:
        raise ValueError(f"from_numpy_dtype: {dtype} has a non-native byte order. Convert it.")
    if dtype.fields and dtype.names:
        fields = [dtype.fields[name] for name in dtype.names]
        members = [from_numpy_dtype(field[0]) for field in fields]
        struct = Datatype.Create_struct([1] * len(fields), [field[1] for field in fields], members)
        return struct.Create_resized(0, dtype.itemsize)
    if dtype.subdtype:
        base, shape = from_numpy_dtype(dtype.base), dtype.shape
        if len(shape) == 1:
            return base.Create_contiguous(*shape)
        return base.Create_subarray(shape, shape, [0] * len(shape))
    named = Datatype.fromcode(dtype.char)
    # A string's dtype is as long as all its characters.
    characters = dtype.itemsize // named.size
    return named.Create_contiguous(characters) if characters > 1 else named.Dup()


def to_numpy_dtype(datatype: Datatype) -> DType:
    """Return the dtype with the layout of `datatype`. Blocks become the fields f0, f1 and so on."""
    if datatype._definition is None:
        raise ValueError("to_numpy_dtype: the Datatype is null. Pass one that is in use.")
    return _dtype(datatype._definition)


def _dtype(definition: Definition) -> DType:
    scalar, given, combiner = definition.scalar, definition.arguments, definition.combiner
    if scalar is not None:
        if scalar.family == "pair":
            return pair_dtype(definition, align=True)
        return as_dtype(scalar.code or "bfloat16")
    extent = definition.layout.extent
    if combiner == "RESIZED" and definition.olds[0].combiner == "STRUCT":
        definition = definition.olds[0]
        given, combiner = definition.arguments, "STRUCT"
    olds = [_dtype(old) for old in definition.olds]

    if combiner == "DUP":
        return olds[0]
    if combiner == "CONTIGUOUS":
        return np.dtype((olds[0], (given["count"],)))
    if combiner == "SUBARRAY" and given["subsizes"] == given["sizes"]:
        return np.dtype((olds[0], tuple(given["sizes"][:: 1 if given["order"] == ORDER_C else -1])))
    if combiner == "STRUCT":
        blocks = zip(olds, given["blocklengths"], strict=True)
        formats = [old if length == 1 else (old, (length,)) for old, length in blocks]
        return _record(formats, given["displacements"], extent)
    if "stride" in given or "displacements" in given:
        unit = 1 if combiner.startswith("H") else definition.olds[0].layout.extent
        places = given.get("displacements")
        if places is None:
            places = [block * given["stride"] for block in range(given["count"])]
        lengths = given.get("blocklengths") or [given.get("blocklength")] * len(places)
        formats = [(olds[0], (length,)) for length in lengths]
        return _record(formats, [at * unit for at in places], extent if "stride" in given else None)
    raise ValueError(
        f"to_numpy_dtype: no dtype has the layout of this {definition.describe()}. Describe its "
        "blocks with Create_struct."
    )


def _record(formats: list[Any], offsets: list[int], itemsize: int | None) -> DType:
    """Return a structured dtype, which is marked as aligned if it is so at every depth."""
    names = [f"f{number}" for number in range(len(formats))]
    fields: Any = {"names": names, "formats": formats, "offsets": offsets}
    if itemsize is not None:
        fields["itemsize"] = itemsize
    record: DType = np.dtype(fields)
    if all(map(_is_aligned, map(np.dtype, formats))):
        with contextlib.suppress(ValueError):
            record = np.dtype(fields, align=True)
    return record


def _is_aligned(dtype: DType) -> bool:
    if dtype.subdtype:
        return _is_aligned(dtype.base)
    return dtype.names is None or dtype.isalignedstruct
