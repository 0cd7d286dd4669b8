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
_BITWISE = {"BAND": "BitAnd", "BOR": "BitOr", "BXOR": "BitXor"}
_IGNORE_SIGN = ("SUM", "PROD", "SUB", "EQUAL")
_REMAINDERS = ("FMOD", "REMAINDER")
_COMPUTE_BOUND = ("POW", "FLOOR_DIV", *_REMAINDERS)  # packs would only make these slow to compile

# The functions of unary.h.
UNARY = (
    "abs", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "ceil", "cos", "cosh",
    "erf", "erfc", "exp", "expm1", "floor", "log", "log1p", "negative", "reciprocal", "rint",
    "sign", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
# Between floats, as pairs of source and target.
CONVERSIONS = frozenset(
    pair
    for other in ("float16", "bfloat16", "float64")
    for pair in ((other, "float32"), ("float32", other))
)

_DIGIT_WORDS = {"float16": 4, "bfloat16": 11, "float32": 11, "float64": 68}
_PACK_BYTES = 16
_SHORT_ROW_LANES = 8
_SHORT_ROW_BYTES = 64  # that a thread has in flight
_TOTALS_BYTES = 128  # that a thread holds

_HEAD = '#include "cuda/{}.h"\nusing namespace distops::DISTOPS_ISA;\n'
_ENTRY = """
extern "C" __global__ void __launch_bounds__(kThreads)
{name}(const char* first, char* second, char* out, const __grid_constant__ {plan}Plan plan) {{
{check}  {family}<{operation}, {walk}>(first, second, out, plan);
}}
"""
_CHECK = "  static_assert(sizeof({operation}::Accumulator) == {total_bytes});\n"


class Kernel(NamedTuple):
    family: str  # a function template, and its header in csrc/cuda
    dtype: str
    operation: str  # a C++ type
    walk: str  # the template's other argument
    lanes: int  # of a pack
    results: int  # of an item
    total_bytes: int = 0  # of an accumulator

    @property
    def name(self) -> str:
        words = re.findall(r"\w+", f"{self.operation} {self.walk}")
        return "_".join(["distops", self.family, *words])

    @property
    def unit(self) -> tuple[str, str]:
        """What is compiled together."""
        return self.family, self.dtype


class Reducer(NamedTuple):
    """An operation's kernel for each walk of reduce.h."""

    elements: Kernel
    columns: Kernel
    rows: Kernel
    short_rows: (
        Kernel | None
    )  # only for the common operations, as each kernel takes time to compile


@cache
def reducer(dtype: str, op: str) -> Reducer:
    dtype, operation = _operation(dtype, op)
    total_bytes = _bytes(dtype)
    if op == "AVG" and dtype in _INTEGERS:
        total_bytes = 16 if total_bytes == 8 else 8
    elif dtype in _FLOATS and op not in ("MAX", "MIN"):
        total_bytes = max(total_bytes, 4)
    is_common = operation.startswith(("Sum", "Max", "Min", "FloatAvg")) and dtype not in _COMPLEX
    return _reducer(dtype, f"Plain<{operation}>", total_bytes, is_common)


@cache
def folder(dtype: str, op: str) -> Kernel:
    """The fold over ranks. Bitwise operations take integers of any width as bytes."""
    if op not in _BITWISE:
        return reducer(dtype, op).columns
    dtype = dtype if dtype == "bool" else "uint8"
    return _reducer(dtype, f"Plain<{_BITWISE[op]}<{_TYPES[dtype]}>>", 1).columns


@cache
def quantized_reducer(op: str) -> Reducer:
    return _reducer("int8", f"Quantized<{_operation('float32', op)[1]}>", 4)


@cache
def searcher(dtype: str, largest: bool) -> Reducer:
    search = "ByteSearch" if _bytes(dtype) == 1 else "Search"
    operation = f"{search}<{_TYPES[dtype]}, {str(largest).lower()}>"
    return _reducer(dtype, operation, 2 * max(_bytes(dtype), 4))


def _reducer(dtype: str, operation: str, total_bytes: int, is_common: bool = False) -> Reducer:
    def kernel(walk: str, lanes: int, results: int) -> Kernel:
        return Kernel("reduce", dtype, operation, walk, lanes, results, total_bytes)

    lanes = _lanes(dtype)
    columns = min(lanes, _TOTALS_BYTES // total_bytes)
    short = min(lanes, _SHORT_ROW_LANES)
    rows = _SHORT_ROW_BYTES // (short * _bytes(dtype))
    elements, is_wide = kernel("Elements", 1, 1), lanes <= 2  # such loads need no packs to be quick
    return Reducer(
        elements,
        elements if is_wide else kernel(f"Columns<{columns}>", columns, columns),
        elements if is_wide else kernel(f"Rows<{lanes}>", lanes, 1),
        kernel(f"ShortRows<{short}, {rows}>", short, rows) if is_common else None,
    )


@cache
def exact_sum(dtype: str) -> Kernel:
    """Its total is the words of digits.h. A complex number's parts are summed apart."""
    if dtype in _COMPLEX:
        dtype = f"float{4 * _bytes(dtype)}"
    digits = f"{'Digits' if dtype in _FLOATS else 'IntegerDigits'}<{_TYPES[dtype]}>"
    return Kernel("exact", "any", digits, "0", 1, 1, 8 * _DIGIT_WORDS.get(dtype, 3))


@cache
def combiner(dtype: str, op: str) -> Kernel:
    dtype, operation = _operation(dtype, op)
    slow = op in _COMPUTE_BOUND or (op == "DIV" and dtype not in _FLOATS)
    return _elementwise(dtype, operation, 1 if slow else _lanes(dtype))


@cache
def converter(source: str, target: str) -> Kernel:
    operation = f"Convert<{_TYPES[source]}, {_TYPES[target]}>"
    return _elementwise(source, operation, min(_lanes(source), _lanes(target)))


@cache
def unary(name: str) -> Kernel:
    return _elementwise("float32", f"Unary_{name}", 1)._replace(family="unary")


def _elementwise(dtype: str, operation: str, lanes: int) -> Kernel:
    return Kernel("elementwise", dtype, operation, str(lanes), lanes, lanes)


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
    reducers = {
        *(reducer(dtype, op) for dtype in numbers for op in ("SUM", "PROD", "AVG")),
        *(reducer(dtype, op) for dtype in ["bool", *ordered] for op in ("MAX", "MIN")),
        *(quantized_reducer(op) for op in ("SUM", "PROD", "MAX", "MIN", "AVG")),
        *(searcher(dtype, largest) for dtype in ["bool", *ordered] for largest in (False, True)),
    }
    return {
        *(kernel for walks in reducers for kernel in walks if kernel),
        *(folder(dtype, op) for dtype in ("bool", "uint8") for op in _BITWISE),
        *(combiner("bool", op) for op in ("AND", "OR", "XOR")),
        *(combiner(dtype, op) for dtype in numbers for op in (*_IGNORE_SIGN, "DIV", "POW")),
        *(
            combiner(dtype, op)
            for dtype in ordered
            for op in ("MAX", "MIN", "FLOOR_DIV", "GREATER", *_REMAINDERS)
        ),
        *(converter(dtype, dtype) for dtype in _UNSIGNED),
        *(converter(*pair) for pair in CONVERSIONS),
        *map(unary, UNARY),
        *map(exact_sum, _TYPES),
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
    return _PACK_BYTES // _bytes(dtype)
