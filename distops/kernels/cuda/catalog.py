"""Which device code serves an operation on a dtype, and the source that instantiates it."""

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

_SIGNED = {"int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64"}
_UNSIGNED = {f"u{name}": f"u{type[1:]}" for name, type in _SIGNED.items()}
_FLOATS = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}
_COMPLEX = {"complex64": "Complex<float>", "complex128": "Complex<double>"}
_INTEGERS = _SIGNED | _UNSIGNED
_TYPES = {"bool": "Bool"} | _INTEGERS | _FLOATS | _COMPLEX

_ON_BOOLS = {"SUM": "MAX", "OR": "MAX", "PROD": "MIN", "AND": "MIN"}
_IGNORE_SIGN = ("SUM", "PROD", "SUB", "EQUAL")
_COMPUTE_BOUND = ("POW", "FLOOR_DIV")  # packs would only make these slow to compile

_PACK_BYTES = 16
_MOST_LANES = 8

_HEAD = '#include "cuda/{}.h"\nusing namespace distops::DISTOPS_ISA;\n'
_ENTRY = """
extern "C" __global__ void __launch_bounds__(kThreads)
{name}(const char* first, char* second, char* out, const __grid_constant__ {plan}Plan plan) {{
{check}  {family}<{operation}, {lanes}>(first, second, out, plan);
}}
"""
_CHECK = "  static_assert(sizeof({operation}::Accumulator) <= {total_bytes});\n"


class Kernel(NamedTuple):
    family: str  # a function template, and its header in csrc/cuda
    dtype: str
    operation: str  # a C++ type
    lanes: int
    total_bytes: int = 0  # enough for an accumulator

    @property
    def name(self) -> str:
        return "_".join(["distops", self.family, *re.findall(r"\w+", self.operation)])

    @property
    def unit(self) -> tuple[str, str]:
        """What is compiled together."""
        return self.family, self.dtype


@cache
def reducer(dtype: str, op: str) -> Kernel:
    dtype, operation = _operation(dtype, op)
    exact = op == "AVG" and dtype in _INTEGERS
    total_bytes = (16 if _bytes(dtype) == 8 else 8) if exact else max(_bytes(dtype), 4)
    return Kernel("reduce", dtype, f"Plain<{operation}>", _lanes(dtype), total_bytes)


@cache
def quantized_reducer(op: str) -> Kernel:
    return Kernel("reduce", "int8", f"Quantized<{_operation('float32', op)[1]}>", _lanes("int8"), 4)


@cache
def searcher(dtype: str, largest: bool) -> Kernel:
    operation = f"Search<{_TYPES[dtype]}, {str(largest).lower()}>"
    return Kernel("reduce", dtype, operation, min(_lanes(dtype), 4), 3 * max(_bytes(dtype), 4))


@cache
def combiner(dtype: str, op: str) -> Kernel:
    dtype, operation = _operation(dtype, op)
    slow = op in _COMPUTE_BOUND or (op == "DIV" and dtype not in _FLOATS)
    return Kernel("elementwise", dtype, operation, 1 if slow else min(_lanes(dtype), 4))


@cache
def converter(source: str, target: str) -> Kernel:
    return Kernel(
        "elementwise",
        source,
        f"Convert<{_TYPES[source]}, {_TYPES[target]}>",
        min(_lanes(source), 4),
    )


@cache
def sources() -> dict[tuple[str, str], str]:
    """Return the source of every unit."""
    units = defaultdict(list)
    for kernel in sorted(every_kernel()):
        fields = {"name": kernel.name, "plan": kernel.family.title(), **kernel._asdict()}
        entry = _ENTRY.format(check=_CHECK.format(**fields) if kernel.total_bytes else "", **fields)
        units[kernel.unit].append(entry)
    return {unit: _HEAD.format(unit[0]) + "".join(entries) for unit, entries in units.items()}


def every_kernel() -> set[Kernel]:
    ordered, numbers = [*_INTEGERS, *_FLOATS], [*_INTEGERS, *_FLOATS, *_COMPLEX]
    return {
        *(reducer(dtype, op) for dtype in numbers for op in ("SUM", "PROD", "AVG")),
        *(reducer(dtype, op) for dtype in ["bool", *ordered] for op in ("MAX", "MIN")),
        *(quantized_reducer(op) for op in ("SUM", "PROD", "MAX", "MIN", "AVG")),
        *(searcher(dtype, largest) for dtype in ["bool", *ordered] for largest in (False, True)),
        *(combiner("bool", op) for op in ("AND", "OR", "XOR")),
        *(combiner(dtype, op) for dtype in numbers for op in (*_IGNORE_SIGN, "DIV", "POW")),
        *(
            combiner(dtype, op)
            for dtype in ordered
            for op in ("MAX", "MIN", "FLOOR_DIV", "GREATER")
        ),
        *(converter(dtype, dtype) for dtype in _UNSIGNED),
        *(converter(dtype, "float32") for dtype in ("float16", "bfloat16")),
        *(converter("float32", dtype) for dtype in ("float16", "bfloat16")),
    }


def _operation(dtype: str, op: str) -> tuple[str, str]:
    """Return the dtype that `op` is computed on, and its type in ops.h or elementwise_ops.h."""
    if op == "XOR":
        return dtype, "Xor"
    if dtype == "bool":
        op = _ON_BOOLS.get(op, op)
    if dtype in _SIGNED and op in _IGNORE_SIGN:
        dtype = f"u{dtype}"
    if op != "AVG":
        return dtype, f"{op.title().replace('_', '')}<{_TYPES[dtype]}>"
    if dtype in _INTEGERS:
        return dtype, f"IntegerAvg<{_TYPES[dtype]}, {'i128' if _bytes(dtype) == 8 else 'i64'}>"
    return dtype, f"FloatAvg<{_TYPES[dtype]}>"


def _bytes(dtype: str) -> int:
    return int(re.sub(r"\D", "", dtype) or 8) // 8


def _lanes(dtype: str) -> int:
    return min(_PACK_BYTES // _bytes(dtype), _MOST_LANES)
