"""Datatypes: the named ones, and those that programs derive from them."""

import operator
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from distops import _core
from distops.dtypes import DType
from distops.MPI import constants, subarrays, typemaps
from distops.MPI.attributes import Attributes, Callback, create_keyval, free_keyval
from distops.MPI.buffers import Aint_add as Aint_add
from distops.MPI.buffers import Aint_diff as Aint_diff
from distops.MPI.buffers import Get_address as Get_address
from distops.MPI.buffers import buffer
from distops.MPI.constants import MAX_OBJECT_NAME, ORDER_C
from distops.MPI.errors import (
    ERR_ARG,
    ERR_COMM,
    ERR_COUNT,
    ERR_TYPE,
    Exception,
    at_least,
    not_freeable,
    null_handle,
    refusal,
)
from distops.MPI.handles import Handle, as_int, as_text, expect, predefine
from distops.MPI.signatures import element_name as element_name
from distops.MPI.typemaps import Layout


class Scalar(NamedTuple):
    """What a predefined datatype holds."""

    family: str  # which decides the operations that it has
    dtype: DType | None
    code: str | None  # mpi4py's name for it: a character of NumPy's, or a kind and a size


@dataclass(eq=False)
class Definition:
    """What the handles of one datatype share."""

    layout: Layout
    combiner: str = "NAMED"
    arguments: dict[str, Any] = field(default_factory=dict)  # the constructor's numbers
    olds: Sequence["Definition"] = ()
    scalar: Scalar | None = None  # if it is predefined
    name: str = ""
    attributes: Attributes = field(default_factory=lambda: Attributes("Datatype"))
    map: _core.TypeMap | None = None
    uncommitted: list["weakref.ref[Datatype]"] = field(default_factory=list)
    owners: int = 1  # the handles that the program must free

    def commit(self) -> None:
        if self.map is not None:
            return
        layout = self.layout
        strided = len(layout.runs) == 1
        self.map = _core.TypeMap(
            self.name or self.describe(),
            layout.size,
            layout.extent,
            np.ascontiguousarray(layout.runs if strided else typemaps.expanded(layout)),
            list(layout.dims) if strided else [],
            layout.elements.signature(),
            self.scalar.dtype if self.scalar else None,
        )
        while self.uncommitted:
            if (handle := self.uncommitted.pop()()) is not None and handle._definition is self:
                handle._map = self.map

    def describe(self) -> str:
        kinds = " and ".join(map(element_name, sorted(self.layout.elements.kinds)))
        return f"{self.combiner.lower()} of {kinds or 'nothing'}"


class Datatype(Handle):
    """Which bytes of a buffer make up one element of a message."""

    __slots__ = ("__dict__", "__weakref__", "_map")  # a slot is faster to read
    _definition: Definition | None
    _map: _core.TypeMap | None  # what the core reads. None until it is committed.

    def _identity(self) -> object:
        return self._definition

    def _become(self, other: "Datatype | None") -> None:
        self._refer(None if other is None else other._definition)

    def _refer(self, definition: Definition | None) -> None:
        self._definition = definition
        self._map = None if definition is None else definition.map
        if definition is not None and definition.map is None:
            definition.uncommitted.append(weakref.ref(self))

    @classmethod
    def _of(cls, definition: Definition | None) -> Self:
        self = cls.__new__(cls)
        self._refer(definition)
        return self

    def _live(self, call: str) -> Definition:
        return definition_of(self, f"Datatype.{call}")

    def _constant_name(self) -> str | None:
        derived = self._definition is not None and self._definition.combiner != "NAMED"
        return None if derived else super()._constant_name()

    def __repr__(self) -> str:
        own = self._definition
        return f"<Datatype {'MPI_DATATYPE_NULL' if own is None else own.name or own.describe()}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self._constant_name():
            return super().__reduce__()
        return _datatype_create, self._decode(owned=False)

    # Sizes

    def Get_size(self) -> int:
        return self._live("Get_size").layout.size

    def Get_extent(self) -> tuple[int, int]:
        layout = self._live("Get_extent").layout
        return layout.lb, layout.extent

    def Get_true_extent(self) -> tuple[int, int]:
        layout = self._live("Get_true_extent").layout
        return layout.true_lb, layout.true_ub - layout.true_lb

    size = property(Get_size)
    lb = property(lambda self: self.Get_extent()[0])
    ub = property(lambda self: sum(self.Get_extent()))
    extent = property(lambda self: self.Get_extent()[1])
    true_lb = property(lambda self: self.Get_true_extent()[0])
    true_ub = property(lambda self: sum(self.Get_true_extent()))
    true_extent = property(lambda self: self.Get_true_extent()[1])

    # Constructors

    def Dup(self) -> Self:
        old = self._live("Dup")
        new = Definition(old.layout, "DUP", {}, [old], attributes=old.attributes.copy(self))
        if old.map is not None:
            new.commit()
        return self._of(new)

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        old = self._live("Create_contiguous")
        count = at_least(0, count, "Datatype.Create_contiguous", "count", ERR_COUNT)
        layout = typemaps.repeated(old.layout, count, old.layout.extent)
        return self._of(Definition(layout, "CONTIGUOUS", {"count": count}, [old]))

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("vector", count, blocklength, stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        return self._vector("hvector", count, blocklength, stride)

    def _vector(self, kind: str, count: int, blocklength: int, stride: int) -> Self:
        call = f"Datatype.Create_{kind}"
        old, stride = definition_of(self, call), as_int(stride)
        count = at_least(0, count, call, "count", ERR_COUNT)
        blocklength = at_least(0, blocklength, call, "blocklength", ERR_COUNT)
        layout = typemaps.repeated(old.layout, blocklength, old.layout.extent)
        layout = typemaps.repeated(layout, count if blocklength else 0, stride * _unit(kind, old))
        arguments = {"count": count, "blocklength": blocklength, "stride": stride}
        return self._of(Definition(layout, kind.upper(), arguments, [old]))

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("indexed", blocklengths=blocklengths, displacements=displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        return self._indexed("hindexed", blocklengths=blocklengths, displacements=displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed("indexed_block", blocklength, displacements=displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        return self._indexed("hindexed_block", blocklength, displacements=displacements)

    def _indexed(self, kind: str, blocklength: int = 0, **sequences: Sequence[int]) -> Self:
        call = f"Datatype.Create_{kind}"
        old = definition_of(self, call)
        arguments: dict[str, Any] = _lists(call, **sequences)
        offsets = np.array(arguments["displacements"], np.int64) * _unit(kind, old)
        if kind.endswith("block"):
            blocklength = at_least(0, blocklength, call, "blocklength", ERR_COUNT)
            arguments = {"blocklength": blocklength, **arguments}
        lengths = np.full(len(offsets), arguments.get("blocklengths", blocklength), np.int64)
        layout = typemaps.indexed(old.layout, lengths, offsets)
        return self._of(Definition(layout, kind.upper(), arguments, [old]))

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence["Datatype"],
    ) -> Self:
        call = "Datatype.Create_struct"
        arguments = _lists(call, blocklengths=blocklengths, displacements=displacements)
        if isinstance(datatypes, Datatype):
            datatypes = [datatypes] * len(blocklengths)
        olds = [definition_of(datatype, call) for datatype in datatypes]
        _same_lengths(call, {**arguments, "datatypes": olds})
        layout = typemaps.struct([old.layout for old in olds], *arguments.values())
        # MPICH takes blocks of one type, or of its duplicates, for an indexed type.
        if any(old.layout is not olds[0].layout for old in olds):
            layout = typemaps.padded(layout)
        return cls._of(Definition(layout, "STRUCT", arguments, olds))

    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        old = self._live("Create_subarray")
        lists = _lists("Datatype.Create_subarray", sizes=sizes, subsizes=subsizes, starts=starts)
        arguments: dict[str, Any] = {**lists, "order": as_int(order)}
        layout = subarrays.subarray(old.layout, **arguments)
        return self._of(Definition(layout, "SUBARRAY", arguments, [old]))

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        call = "Datatype.Create_darray"
        old = definition_of(self, call)
        size, rank, order = map(as_int, (size, rank, order))
        lists = _lists(call, gsizes=gsizes, distribs=distribs, dargs=dargs, psizes=psizes)
        arguments: dict[str, Any] = {"size": size, "rank": rank, **lists, "order": order}
        layout = subarrays.darray(old.layout, **arguments)
        return self._of(Definition(layout, "DARRAY", arguments, [old]))

    def Create_resized(self, lb: int, extent: int) -> Self:
        old = self._live("Create_resized")
        arguments = {"lb": as_int(lb), "extent": as_int(extent)}
        layout = typemaps.resized(old.layout, **arguments)
        return self._of(Definition(layout, "RESIZED", arguments, [old]))

    Resized = Create_resized

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        return cls._f90("integer", (INTEGER1, INTEGER2, INTEGER4, INTEGER8), r=(r, (2, 4, 9, 18)))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        return cls._f90("real", (REAL4, REAL8), p=(p, (6, 15)), r=(r, (37, 307)))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        return cls._f90("complex", (COMPLEX8, COMPLEX16), p=(p, (6, 15)), r=(r, (37, 307)))

    @classmethod
    def _f90(
        cls, kind: str, choices: Sequence["Datatype"], **digits: tuple[int, Sequence[int]]
    ) -> Self:
        """Return the first choice that has the decimal digits: pairs of those wanted and had."""
        call = f"Datatype.Create_f90_{kind}"
        arguments = {name: as_int(wanted) for name, (wanted, _) in digits.items()}
        for at, choice in enumerate(choices):
            if all(wanted <= had[at] for wanted, had in digits.values()):
                old = definition_of(choice, call)
                new = Definition(old.layout, f"F90_{kind.upper()}", arguments, (), old.scalar)
                new.commit()
                return cls._of(new)
        most = {name: had[-1] for name, (_, had) in digits.items()}
        raise Exception(ERR_ARG, f"{call}: no {kind} type has {arguments}. Pass at most {most}.")

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        """Return the pair type for MINLOC and MAXLOC, or a null one if there is none."""
        first, second = (definition_of(part, "Datatype.Get_value_index") for part in (value, index))
        return cls._of(_pairs.get((first, second)))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        choices = {
            constants.TYPECLASS_INTEGER: (INTEGER1, INTEGER2, INTEGER4, INTEGER8),
            constants.TYPECLASS_REAL: (REAL4, REAL8, REAL16),
            constants.TYPECLASS_COMPLEX: (COMPLEX8, COMPLEX16, COMPLEX32),
            constants.TYPECLASS_LOGICAL: (LOGICAL,),
        }.get(as_int(typeclass), ())
        for choice in choices:
            if choice.size == size:
                return cls._of(choice._definition)
        cure = (
            f"a size of {[each.size for each in choices]}" if choices else "a TYPECLASS_ constant"
        )
        raise Exception(
            ERR_ARG, f"Datatype.Match_size: class {typeclass} has no size {size}. Pass {cure}."
        )

    def Commit(self) -> Self:
        self._live("Commit").commit()
        return self

    def Free(self) -> None:
        own = self._definition
        if own is None or own.scalar is not None:
            raise not_freeable(ERR_TYPE, self)
        if own.owners == 1:
            own.attributes.clear(self)
        own.owners -= 1
        self._become(None)

    def free(self) -> None:
        if not self.is_predefined:
            self.Free()
        elif not self._is_constant():
            self._become(None)

    # How it was made

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        own = self._live("Get_envelope")
        integers, counts = _contents(own)
        return len(integers), 0, len(counts), len(own.olds), self.combiner

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        own = self._live("Get_contents")
        if own.combiner == "NAMED":
            raise Exception(
                ERR_TYPE, f"Datatype.Get_contents: {own.name} has none. Check is_named first."
            )
        integers, counts = _contents(own)
        return integers, [], counts, _handles(own.olds, owned=True)

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        """Return the old type, the constructor's name and its arguments."""
        return self._decode(owned=True)

    def _decode(self, owned: bool) -> tuple["Datatype", str, dict[str, Any]]:
        own = self._live("decode")
        olds = [self] if own.combiner == "NAMED" else _handles(own.olds, owned)
        arguments = {k: list(v) if isinstance(v, list) else v for k, v in own.arguments.items()}
        if own.combiner == "STRUCT":
            arguments["datatypes"] = olds
        return olds[0] if len(olds) == 1 else DATATYPE_NULL, own.combiner, arguments

    envelope = property(Get_envelope)
    contents = property(Get_contents)

    @property
    def combiner(self) -> int:
        number: int = getattr(constants, f"COMBINER_{self._live('combiner').combiner}")
        return number

    @property
    def is_named(self) -> bool:
        return self._live("is_named").combiner == "NAMED"

    @property
    def is_predefined(self) -> bool:
        return self._definition is None or self._definition.scalar is not None

    # NumPy's names for it

    def tocode(self) -> str:
        if (code := _typecode(self)) is None:
            raise ValueError(f"Datatype.tocode: {self!r} has no code. Use mpi4py.util.dtlib.")
        return code

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        if code not in _typedict:
            raise ValueError(f"Datatype.fromcode: {code!r} names none. Use mpi4py.util.dtlib.")
        return _typedict[code]

    @property
    def typechar(self) -> str:
        if (code := _typecode(self)) is None:
            return "V" if self else ""
        return code if len(code) == 1 else np.dtype(code).char

    @property
    def typestr(self) -> str:
        if (code := _typecode(self)) is None:
            return f"V{self.extent}" if self else ""
        return {"c": "S1", "U": "U1"}.get(code) or np.dtype(code).str[1:]

    # Packing

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any) -> int:
        count, span = self._packed("Pack", inbuf, buffer.frombuffer(outbuf), position, comm)
        span[:] = _core.pack((inbuf, count, self))
        return as_int(position) + len(span)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any) -> int:
        count, span = self._packed("Unpack", outbuf, buffer(inbuf), position, comm)
        _core.unpack((outbuf, count, self), span)
        return as_int(position) + len(span)

    def _packed(
        self, call: str, typed: Any, packed: buffer, position: int, comm: Any
    ) -> tuple[int, buffer]:
        """Return how many of this type `typed` holds, and their place in `packed`."""
        layout = self._live(call).layout
        if layout.size and layout.extent <= 0:
            raise Exception(
                ERR_TYPE,
                f"Datatype.{call}: an extent of {layout.extent} gives the buffer no count. Give "
                "the datatype a positive one with Create_resized.",
            )
        count = len(buffer(typed)) // max(layout.extent, 1)
        start = at_least(0, position, f"Datatype.{call}", "position", ERR_ARG)
        end = start + self.Pack_size(count, comm)
        if end > len(packed):
            raise Exception(
                ERR_ARG,
                f"Datatype.{call}: {count} elements from position {start} end at byte {end}, but "
                f"the packed buffer has {len(packed)}. Pack_size tells how many they need.",
            )
        return count, packed[start:end]

    def Pack_size(self, count: int, comm: Any) -> int:
        call = "Datatype.Pack_size"
        if not (isinstance(comm, Handle) and comm._family.__name__ == "Comm"):
            raise TypeError(f"{call}: {comm!r} is no Comm. Pass one, such as MPI.COMM_WORLD.")
        if not comm:
            raise null_handle(ERR_COMM, call, comm)
        return at_least(0, count, call, "count", ERR_COUNT) * committed(self, call).layout.size

    def Pack_external(self, *args: object, **kwargs: object) -> NoReturn:
        raise refusal("the external32 representation")

    Unpack_external = Pack_external_size = Pack_external

    # Attributes and names

    def Get_attr(self, keyval: int) -> Any:
        return self._live("Get_attr").attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self._live("Set_attr").attributes.set(self, keyval, attrval)

    def Delete_attr(self, keyval: int) -> None:
        self._live("Delete_attr").attributes.delete(self, keyval)

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | bool | None = None,
        nopython: bool = False,
    ) -> int:
        return create_keyval(copy_fn, delete_fn, nopython, "Datatype")

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        return free_keyval(keyval, "Datatype")

    def Get_name(self) -> str:
        return "MPI_DATATYPE_NULL" if self._definition is None else self._definition.name

    def Set_name(self, name: str) -> None:
        self._live("Set_name").name = as_text(name, "Datatype.Set_name")[: MAX_OBJECT_NAME - 1]

    name = property(Get_name, Set_name)


def definition_of(datatype: Datatype, call: str) -> Definition:
    """Return the definition of a datatype that was passed to `call`."""
    if (definition := expect(Datatype, datatype, call)._definition) is None:
        raise null_handle(ERR_TYPE, call, datatype)
    return definition


def committed(datatype: Datatype, call: str) -> Definition:
    if (definition := definition_of(datatype, call)).map is None:
        raise Exception(ERR_TYPE, f"{call}: {datatype!r} is not committed. Call its Commit().")
    return definition


def _unit(kind: str, old: Definition) -> int:
    return 1 if kind.startswith("h") else old.layout.extent


def _lists(call: str, **sequences: Iterable[int]) -> dict[str, list[int]]:
    lists = {name: list(map(operator.index, values)) for name, values in sequences.items()}
    _same_lengths(call, lists)
    at_least(0, min(lists.get("blocklengths") or [0]), call, "a block's length", ERR_COUNT)
    return lists


def _same_lengths(call: str, lists: dict[str, Any]) -> None:
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{len(values)} {name}" for name, values in lists.items())
        raise ValueError(f"{call}: there are {lengths}. Pass as many of each.")


def _handles(definitions: Sequence[Definition], owned: bool) -> list[Datatype]:
    for definition in definitions:
        definition.owners += owned
    return [Datatype._of(definition) for definition in definitions]


def _contents(own: Definition) -> tuple[list[int], list[int]]:
    """Return the integers and the large counts, as the standard lists the arguments."""
    given = own.arguments
    flat = [n for value in given.values() for n in (value if isinstance(value, list) else [value])]
    if "displacements" in given:
        return [], [len(given["displacements"]), *flat]
    if own.combiner == "SUBARRAY":
        return [len(given["sizes"]), given["order"]], flat[:-1]
    if own.combiner == "DARRAY":
        ndims = len(given["gsizes"])
        return [*flat[:2], ndims, *flat[2 + ndims :]], list(given["gsizes"])
    return (flat, []) if own.scalar else ([], flat)


def _datatype_create(
    datatype: Datatype, combiner: str, params: dict[str, Any], free: bool = False
) -> Datatype:
    """Undo `decode`, and commit the result."""
    made: Datatype = getattr(datatype, f"Create_{combiner.lower()}")(**params)
    for old in params.get("datatypes", [datatype]) if free else ():
        old.free()
    return made.Commit()


def _scalar(datatype: Datatype) -> Scalar | None:
    own = expect(Datatype, datatype, "_typecode")._definition
    while own is not None and own.combiner == "DUP":
        own = own.olds[0]
    return None if own is None else own.scalar


def _typecode(datatype: Datatype) -> str | None:
    return scalar.code if (scalar := _scalar(datatype)) else None


def _typealign(datatype: Datatype) -> int | None:
    return datatype._live("_typealign").layout.alignment if _scalar(datatype) else None


def datatype_for(code: str | DType) -> Datatype:
    """Return the datatype of a buffer's format, of a type code, or of an array's dtype."""
    if isinstance(code, str):
        swapped = code.startswith((">", "!") if sys.byteorder == "little" else "<")
        key = code[1:] if code.startswith(("@", "=", "<", ">", "!", "|")) else code
    else:
        if code.kind in "mM":
            raise BufferError(f"No buffer format stands for {code}. Pass array.view('int64').")
        swapped = not code.isnative
        sized = code.kind in "SUV" or code.isbuiltin == 2  # 2: not NumPy's own
        key = {"|S1": "S1", "<U1": "U1"}.get(code.str, str(code)) if sized else code.char
    if swapped:
        raise BufferError(
            f"The buffer's format {str(code)!r} has a non-native byte order. Convert the array, or "
            "send its bytes as [array, MPI.BYTE]."
        )
    if key not in _typedict:
        raise KeyError(
            f"cannot map {key!r} to an MPI datatype. Give one, as in [buffer, MPI.BYTE]."
        )
    return _typedict[key]


def _predefined(name: str, layout: Layout, scalar: Scalar) -> Datatype:
    definition = Definition(layout, scalar=scalar, name=f"MPI_{name}")
    definition.commit()
    return predefine(Datatype._of(definition), name)


def _named(name: str, family: str, code: str, kind: str | None = None) -> Datatype:
    # Arithmetic takes a character for a signed byte.
    dtype = np.dtype({"c": "b", "U": "U1"}.get(code, code))
    kind = kind or {"g": "longdouble", "G": "clongdouble"}.get(dtype.char, dtype.name)
    layout = typemaps.basic(kind, dtype.itemsize, dtype.alignment)
    return _predefined(name, layout, Scalar(family, dtype, code))


_pairs: dict[tuple[Definition, Definition], Definition] = {}


def _pair(name: str, value: Datatype) -> Datatype:
    first, second = definition_of(value, name), definition_of(INT, name)
    offsets = [0, max(first.layout.size, second.layout.alignment)]
    layout = typemaps.padded(typemaps.struct([first.layout, second.layout], [1, 1], offsets))
    pair = _predefined(name, layout, Scalar("pair", None, None))
    _pairs[first, second] = definition_of(pair, name)
    return pair


def pair_dtype(pair: Definition, align: bool) -> DType:
    """Return the fields of a pair type, as they lie in memory or else as they are packed."""
    (value,) = (first for (first, _), known in _pairs.items() if known is pair)
    return np.dtype(f"{_typecode(Datatype._of(value))},i", align=align)


DATATYPE_NULL = predefine(Datatype(), "DATATYPE_NULL")
PACKED = _named("PACKED", "text", "B", "bytes")
BYTE = _named("BYTE", "byte", "B", "bytes")
CHAR = _named("CHAR", "integer", "c", "bytes")
WCHAR = _named("WCHAR", "text", "U", "wchar")
AINT = _named("AINT", "integer", "p")
OFFSET = _named("OFFSET", "integer", "p")
COUNT = _named("COUNT", "integer", "p")
SIGNED_CHAR = _named("SIGNED_CHAR", "integer", "b")
SHORT = SIGNED_SHORT = _named("SHORT", "integer", "h")
INT = SIGNED_INT = _named("INT", "integer", "i")
LONG = SIGNED_LONG = _named("LONG", "integer", "l")
LONG_LONG = SIGNED_LONG_LONG = _named("LONG_LONG_INT", "integer", "q")
UNSIGNED_CHAR = _named("UNSIGNED_CHAR", "integer", "B")
UNSIGNED_SHORT = _named("UNSIGNED_SHORT", "integer", "H")
UNSIGNED = UNSIGNED_INT = _named("UNSIGNED", "integer", "I")
UNSIGNED_LONG = _named("UNSIGNED_LONG", "integer", "L")
UNSIGNED_LONG_LONG = _named("UNSIGNED_LONG_LONG", "integer", "Q")
INT8_T = SINT8_T = _named("INT8_T", "integer", "i1")
INT16_T = SINT16_T = _named("INT16_T", "integer", "i2")
INT32_T = SINT32_T = _named("INT32_T", "integer", "i4")
INT64_T = SINT64_T = _named("INT64_T", "integer", "i8")
UINT8_T = _named("UINT8_T", "integer", "u1")
UINT16_T = _named("UINT16_T", "integer", "u2")
UINT32_T = _named("UINT32_T", "integer", "u4")
UINT64_T = _named("UINT64_T", "integer", "u8")
C_BOOL = BOOL = _named("C_BOOL", "logical", "b1")
CXX_BOOL = _named("CXX_BOOL", "logical", "?")
FLOAT = FLOAT32_T = _named("FLOAT", "real", "f")
DOUBLE = FLOAT64_T = _named("DOUBLE", "real", "d")
LONG_DOUBLE = _named("LONG_DOUBLE", "real", "g")
FLOAT16_T = _named("FLOAT16_T", "real", "f2")
# Its dtype would cost every program the import of ml_dtypes.
BFLOAT16_T = _predefined("BFLOAT16_T", typemaps.basic("bfloat16", 2, 2), Scalar("real", None, None))
C_COMPLEX = C_FLOAT_COMPLEX = _named("C_COMPLEX", "complex", "F")
C_DOUBLE_COMPLEX = _named("C_DOUBLE_COMPLEX", "complex", "D")
C_LONG_DOUBLE_COMPLEX = _named("C_LONG_DOUBLE_COMPLEX", "complex", "G")
CXX_FLOAT_COMPLEX = _named("CXX_FLOAT_COMPLEX", "complex", "F")
CXX_DOUBLE_COMPLEX = _named("CXX_DOUBLE_COMPLEX", "complex", "D")
CXX_LONG_DOUBLE_COMPLEX = _named("CXX_LONG_DOUBLE_COMPLEX", "complex", "G")

SHORT_INT = _pair("SHORT_INT", SHORT)
INT_INT = TWOINT = _pair("2INT", INT)
LONG_INT = _pair("LONG_INT", LONG)
FLOAT_INT = _pair("FLOAT_INT", FLOAT)
DOUBLE_INT = _pair("DOUBLE_INT", DOUBLE)
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", LONG_DOUBLE)

CHARACTER = _named("CHARACTER", "text", "c", "bytes")
LOGICAL = F_BOOL = _named("LOGICAL", "logical", "i")
INTEGER = F_INT = _named("INTEGER", "Fortran integer", "i")
INTEGER1 = _named("INTEGER1", "Fortran integer", "i1")
INTEGER2 = _named("INTEGER2", "Fortran integer", "i2")
INTEGER4 = _named("INTEGER4", "Fortran integer", "i4")
INTEGER8 = _named("INTEGER8", "Fortran integer", "i8")
REAL = F_FLOAT = _named("REAL", "real", "f")
DOUBLE_PRECISION = F_DOUBLE = _named("DOUBLE_PRECISION", "real", "d")
REAL4 = _named("REAL4", "real", "f4")
REAL8 = _named("REAL8", "real", "f8")
REAL16 = _named("REAL16", "real", "f16")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _named("COMPLEX", "complex", "F")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _named("DOUBLE_COMPLEX", "complex", "D")
COMPLEX8 = _named("COMPLEX8", "complex", "c8")
COMPLEX16 = _named("COMPLEX16", "complex", "c16")
COMPLEX32 = _named("COMPLEX32", "complex", "c32")
# The optional types that MPICH lacks too.
LOGICAL1 = LOGICAL2 = LOGICAL4 = LOGICAL8 = LOGICAL16 = DATATYPE_NULL
INTEGER16 = REAL2 = COMPLEX4 = DATATYPE_NULL


def _by_code(*datatypes: Datatype) -> dict[str, Datatype]:
    return {datatype.tocode(): datatype for datatype in datatypes}


_typedict_c = _by_code(
    C_BOOL, SIGNED_CHAR, SHORT, INT, LONG, LONG_LONG, UNSIGNED_CHAR, UNSIGNED_SHORT, UNSIGNED,
    UNSIGNED_LONG, UNSIGNED_LONG_LONG, FLOAT, DOUBLE, LONG_DOUBLE, C_COMPLEX, C_DOUBLE_COMPLEX,
    C_LONG_DOUBLE_COMPLEX, INT8_T, INT16_T, INT32_T, INT64_T, UINT8_T, UINT16_T, UINT32_T, UINT64_T,
    FLOAT16_T,
)  # fmt: skip
_typedict_c |= {_typedict_c[code].typestr: _typedict_c[code] for code in "fdgFDG"}
_typedict_c["?"] = C_BOOL
_typedict = _typedict_c | {
    code: datatype
    for codes, datatype in [
        ("e", FLOAT16_T),
        ("Zf", C_COMPLEX),
        ("Zd", C_DOUBLE_COMPLEX),
        ("Zg", C_LONG_DOUBLE_COMPLEX),
        ("n", COUNT),
        ("p", AINT),
        ("N P", UNSIGNED_LONG),
        ("c a S S1 s 1s", CHAR),
        ("U U1 w 1w", WCHAR),
        ("u 1u", UINT16_T),
        ("M M8 m m8", INT64_T),
    ]
    for code in codes.split()
}
_typedict_f = {
    **_by_code(INTEGER1, INTEGER2, INTEGER4, INTEGER8, COMPLEX8, COMPLEX16, COMPLEX32),
    "l": LOGICAL,
    "i": INTEGER,
    "r": REAL,
    "s": REAL,
    "d": DOUBLE_PRECISION,
    "c": COMPLEX,
    "z": DOUBLE_COMPLEX,
    "r4": REAL4,
    "r8": REAL8,
    "r16": REAL16,
}

if not TYPE_CHECKING:  # a checker cannot compute this, and without it sees every public name
    __all__ = [name for name, value in list(vars().items()) if isinstance(value, Datatype)]
    __all__ += ["Datatype", "_datatype_create", "_typealign", "_typecode"]
    __all__ += ["_typedict", "_typedict_c", "_typedict_f"]
