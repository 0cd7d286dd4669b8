"""mpi4py's constants, with MPICH's values."""

from typing import TYPE_CHECKING, ClassVar, Self, final

VERSION, SUBVERSION = 3, 1

UNDEFINED = -32766
ANY_SOURCE, PROC_NULL, ROOT = -2, -1, -3
ANY_TAG = -1

IDENT, CONGRUENT, SIMILAR, UNEQUAL = range(4)
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)
COMM_TYPE_SHARED, COMM_TYPE_HW_GUIDED, COMM_TYPE_HW_UNGUIDED = 1, 2, 3
COMM_TYPE_RESOURCE_GUIDED = 4
GRAPH, CART, DIST_GRAPH = 1, 2, 3
UNWEIGHTED, WEIGHTS_EMPTY = -10, -11  # MPICH's are addresses

ORDER_C, ORDER_F, ORDER_FORTRAN = 56, 57, 57
DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC, DISTRIBUTE_NONE = 121, 122, 123
DISTRIBUTE_DFLT_DARG = -49767
TYPECLASS_REAL, TYPECLASS_INTEGER, TYPECLASS_COMPLEX, TYPECLASS_LOGICAL = 1, 2, 3, 4
COMBINER_NAMED, COMBINER_DUP, COMBINER_CONTIGUOUS = 1, 2, 3
COMBINER_VECTOR, COMBINER_HVECTOR = 4, 6
COMBINER_INDEXED, COMBINER_HINDEXED = 7, 9
COMBINER_INDEXED_BLOCK, COMBINER_HINDEXED_BLOCK = 10, 19
COMBINER_STRUCT, COMBINER_SUBARRAY, COMBINER_DARRAY = 12, 13, 14
COMBINER_F90_REAL, COMBINER_F90_COMPLEX, COMBINER_F90_INTEGER = 15, 16, 17
COMBINER_RESIZED, COMBINER_VALUE_INDEX = 18, 20

KEYVAL_INVALID = 0x24000000
TAG_UB, HOST, IO, WTIME_IS_GLOBAL = 0x64400001, 0x64400003, 0x64400005, 0x64400007
UNIVERSE_SIZE, LASTUSEDCODE, APPNUM = 0x64400009, 0x6440000B, 0x6440000D

BSEND_OVERHEAD = 96
MAX_DATAREP_STRING = MAX_OBJECT_NAME = MAX_PROCESSOR_NAME = 128
MAX_PSET_NAME_LEN = MAX_STRINGTAG_LEN = 256
MAX_ERROR_STRING, MAX_LIBRARY_VERSION_STRING, MAX_PORT_NAME = 512, 8192, 1024
MAX_INFO_KEY, MAX_INFO_VAL = 255, 1024
F_SOURCE, F_TAG, F_ERROR, F_STATUS_SIZE = 2, 3, 4, 5

# Files and windows are refused, but programs name these as the defaults of arguments.
MODE_CREATE, MODE_RDONLY, MODE_WRONLY, MODE_RDWR, MODE_DELETE_ON_CLOSE = 1, 2, 4, 8, 16
MODE_UNIQUE_OPEN, MODE_EXCL, MODE_APPEND, MODE_SEQUENTIAL = 32, 64, 128, 256
MODE_NOCHECK, MODE_NOSTORE, MODE_NOPUT = 1024, 2048, 4096
MODE_NOPRECEDE, MODE_NOSUCCEED = 8192, 16384
SEEK_SET, SEEK_CUR, SEEK_END = 600, 602, 604
DISPLACEMENT_CURRENT = DISP_CUR = -54278278
LOCK_EXCLUSIVE, LOCK_SHARED = 234, 235
WIN_BASE, WIN_SIZE, WIN_DISP_UNIT, WIN_MODEL = 0x66000001, 0x66000003, 0x66000005, 0x66000009
WIN_CREATE_FLAVOR = WIN_FLAVOR = 0x66000007
WIN_FLAVOR_CREATE, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED = 1, 2, 3, 4
WIN_SEPARATE, WIN_UNIFIED = 1, 2


class _Address(int):
    """A special address. Each class has one instance, so `is` recognises it."""

    _name: ClassVar[str]
    _value: ClassVar[int]

    def __new__(cls) -> Self:
        made: Self | None = globals().get(cls._name)
        return super().__new__(cls, cls._value) if made is None else made

    def __repr__(self) -> str:
        return self._name

    def __reduce__(self) -> str:
        return self._name


@final
class BottomType(_Address):
    """The type of `BOTTOM`, the buffer whose datatype holds absolute addresses."""

    _name, _value = "BOTTOM", 0


@final
class InPlaceType(_Address):
    """The type of `IN_PLACE`, by which a collective takes its input from its output."""

    _name, _value = "IN_PLACE", -1


@final
class BufferAutomaticType(_Address):
    """The type of `BUFFER_AUTOMATIC`, which leaves the memory of buffered sends to the library."""

    _name, _value = "BUFFER_AUTOMATIC", -2


BOTTOM, IN_PLACE, BUFFER_AUTOMATIC = BottomType(), InPlaceType(), BufferAutomaticType()

if not TYPE_CHECKING:  # a checker cannot compute this, and without it sees every public name
    __all__ = [name for name in dir() if name.isupper() and name != "TYPE_CHECKING"]
    __all__ += ["BottomType", "BufferAutomaticType", "InPlaceType"]
