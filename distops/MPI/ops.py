"""Reduction operations: on Python's objects, and on the packed bytes of buffers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from distops import _core
from distops.dtypes import ARITHMETIC, Array, as_dtype
from distops.MPI.buffers import buffer
from distops.MPI.constants import IN_PLACE
from distops.MPI.datatypes import BYTE, Datatype, Definition, committed, datatype_for, pair_dtype
from distops.MPI.errors import ERR_BUFFER, ERR_OP, Exception, not_freeable, null_handle
from distops.MPI.handles import Handle, predefine
from distops.MPI.signatures import element_name

__all__ = [
    "BAND", "BOR", "BXOR", "LAND", "LOR", "LXOR", "MAX", "MAXLOC", "MIN", "MINLOC", "NO_OP",
    "OP_NULL", "PROD", "REPLACE", "SUM", "Op",
]  # fmt: skip

Fold = Callable[[Array, Array], Array]


class _Rule(NamedTuple):
    name: str
    on_objects: Callable[[Any, Any], Any]
    on_arrays: Fold | None = None
    families: tuple[str, ...] = ()  # of the datatypes that MPICH takes
    commutes: bool = True
    function: Callable[..., Any] | None = None  # the program's own


class Op(Handle):
    """A way to combine two values, of which the left comes from the lower ranks."""

    __slots__ = ("__dict__", "__weakref__", "_folds")  # a slot is faster to read
    _rule: _Rule | None
    _folds: dict[object, str | Fold]  # the core's cache, by a datatype's `_map`

    def _identity(self) -> object:
        return self._rule

    def _become(self, other: "Op | None") -> None:
        self._rule, self._folds = (None, {}) if other is None else (other._rule, other._folds)

    def _live(self, call: str) -> _Rule:
        if self._rule is None:
            raise null_handle(ERR_OP, call, self)
        return self._rule

    def __repr__(self) -> str:
        return f"<Op {'OP_NULL' if self._rule is None else self._rule.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._rule is None or self._rule.function is None:
            return super().__reduce__()
        return self.Create, (self._rule.function, self._rule.commutes)

    def __call__(self, x: Any, y: Any) -> Any:
        if self._rule is None:
            raise ValueError("The Op is null, and cannot be called. Use one such as MPI.SUM.")
        return self._rule.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """Return the operation of `function(inbuf, inoutbuf, datatype)`.

        For objects the datatype is None, and the function returns its result.
        """
        if not callable(function):
            raise TypeError(f"Op.Create: {function!r} is no function. Pass f(a, b, datatype).")
        self = cls.__new__(cls)
        name = getattr(function, "__qualname__", type(function).__qualname__)
        self._rule = _Rule(
            name, lambda x, y: function(x, y, None), None, (), bool(commute), function
        )
        return self

    def Free(self) -> None:
        if self.is_predefined:
            raise not_freeable(ERR_OP, self)
        self._become(None)

    def Is_commutative(self) -> bool:
        return self._live("Op.Is_commutative").commutes

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        return self._rule is None or self._rule.function is None

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        call = "Op.Reduce_local"
        if inbuf is IN_PLACE:
            raise Exception(ERR_BUFFER, f"{call}: inbuf is IN_PLACE. Pass two buffers.")
        datatype, other = _datatype_of(inbuf), _datatype_of(inoutbuf)
        if datatype != other:
            raise ValueError(f"{call}: inbuf has {datatype!r}, but inoutbuf {other!r}. Use one.")
        if len(a := _core.pack(inbuf)) != len(b := _core.pack(inoutbuf)):
            raise ValueError(
                f"{call}: inbuf has {len(a)} bytes, but inoutbuf {len(b)}. Pass the same count."
            )
        if len(a) and inbuf is inoutbuf:
            raise Exception(ERR_BUFFER, f"{call}: inbuf is inoutbuf. Pass a copy as inbuf.")
        _core.unpack(inoutbuf, self._fold(datatype, call)(a, b))

    def _fold_for(self, datatype: Datatype) -> str | Fold:
        """Return the name of the core's own reduction, or else a function of packed bytes."""
        call = "A reduction"
        rule, fold = self._live(call), self._fold(datatype, call)
        scalar = committed(datatype, call).scalar
        if rule.function is not None or scalar is None:
            return fold
        native = scalar.dtype is not None and scalar.dtype.name in ARITHMETIC
        answer = rule.name.lower() if native and rule.name in _NATIVE else fold
        if datatype.is_named:
            self._folds[datatype._map] = answer
        return answer

    def _fold(self, datatype: Datatype, call: str) -> Fold:
        rule, definition = self._live(call), committed(datatype, call)
        if rule.function is None:
            fold = _predefined_fold(rule, definition, call)
        else:
            fold = _own_fold(rule.function, Datatype(datatype), definition)
        kinds = " and ".join(map(element_name, sorted(definition.layout.elements.kinds)))
        fold.__qualname__ = f"{rule.name} of {kinds}"
        return fold


def _predefined_fold(rule: _Rule, definition: Definition, call: str) -> Fold:
    scalar, combine = definition.scalar, rule.on_arrays
    if combine is None or scalar is None or scalar.family not in rule.families:
        cure = f"a named {' or '.join(rule.families)} type, or " if rule.families else ""
        raise Exception(
            ERR_OP,
            f"{call} cannot apply MPI.{rule.name} to {definition.name or definition.describe()}. "
            f"Use {cure}an operation of Op.Create.",
        )
    if scalar.family == "pair":
        dtype = pair_dtype(definition, align=False)
    else:
        dtype = as_dtype("bfloat16") if scalar.dtype is None else scalar.dtype

    def fold(a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return combine(a.view(dtype), b.view(dtype)).astype(dtype, copy=False).view(np.uint8)

    return fold


def _own_fold(function: Callable[..., Any], datatype: Datatype, definition: Definition) -> Fold:
    layout = definition.layout

    def laid_out(packed: Array, count: int) -> tuple[buffer, object]:
        """Return the function's buffer, and a specification that reaches beyond it as types may."""
        last, nbytes = (count - 1) * layout.extent, max(count * layout.extent, 0)
        before = -(min(layout.true_lb + min(last, 0), 0) // 16 * 16)  # keeps the alignment
        after = max(layout.true_ub + max(last, 0), nbytes)
        view = buffer.allocate(before + after, clear=True)[before : before + nbytes]
        spec = buffer.fromaddress(view.address, nbytes), count, datatype
        _core.unpack(spec, packed)
        return view, spec

    def fold(a: Array, b: Array) -> Array:
        if len(b) == 0:
            return b.copy()
        (left, _), (right, spec) = (laid_out(packed, len(b) // layout.size) for packed in (a, b))
        function(left, right[:], datatype)
        return np.array(_core.pack(spec))

    return fold


def _datatype_of(spec: Any) -> Datatype:
    """Return the datatype of a specification that the core has accepted."""
    data, *rest = spec if isinstance(spec, list | tuple) else [spec]
    if rest and isinstance(rest[-1], Datatype | str):
        return datatype_for(rest[-1]) if isinstance(rest[-1], str) else rest[-1]
    owner = None if isinstance(data, buffer) else _core.memory_of(data, False)[3]
    if owner is None:
        return BYTE
    return datatype_for(owner.format if isinstance(owner, memoryview) else owner.dtype)


def _op(
    name: str,
    on_objects: Callable[[Any, Any], Any],
    on_arrays: Fold | None = None,
    *families: str,
) -> Op:
    op = Op()
    op._rule = _Rule(name, on_objects, on_arrays, families, commutes=on_arrays is not None)
    return predefine(op, name)


def _located(name: str, beats: Callable[[Any, Any], Any]) -> Op:
    """Return MINLOC or MAXLOC. Between equal values the lower index wins."""

    def on_objects(x: Any, y: Any) -> tuple[Any, Any]:
        (u, i), (v, j) = x, y
        return (v, j) if not beats(u, v) and (beats(v, u) or j < i) else (u, i)

    def on_arrays(x: Array, y: Array) -> Array:
        u, i, v, j = x["f0"], x["f1"], y["f0"], y["f1"]
        return np.where(~beats(u, v) & (beats(v, u) | (j < i)), y, x)

    return _op(name, on_objects, on_arrays, "pair")


_INTEGERS = "integer", "Fortran integer"
_NATIVE = "SUM", "PROD", "MAX", "MIN", "BAND", "BOR", "BXOR"

OP_NULL = predefine(Op(), "OP_NULL")
MAX = _op("MAX", max, np.maximum, *_INTEGERS, "real")
MIN = _op("MIN", min, np.minimum, *_INTEGERS, "real")
SUM = _op("SUM", operator.add, np.add, *_INTEGERS, "real", "complex")
PROD = _op("PROD", operator.mul, np.multiply, *_INTEGERS, "real", "complex")
BAND = _op("BAND", operator.and_, np.bitwise_and, *_INTEGERS, "byte")
BOR = _op("BOR", operator.or_, np.bitwise_or, *_INTEGERS, "byte")
BXOR = _op("BXOR", operator.xor, np.bitwise_xor, *_INTEGERS, "byte")
LAND = _op("LAND", lambda x, y: bool(x) & bool(y), np.logical_and, "integer", "logical")
LOR = _op("LOR", lambda x, y: bool(x) | bool(y), np.logical_or, "integer", "logical")
LXOR = _op("LXOR", lambda x, y: bool(x) ^ bool(y), np.logical_xor, "integer", "logical")
MAXLOC = _located("MAXLOC", operator.gt)
MINLOC = _located("MINLOC", operator.lt)
REPLACE = _op("REPLACE", lambda x, y: y)
NO_OP = _op("NO_OP", lambda x, y: x)
