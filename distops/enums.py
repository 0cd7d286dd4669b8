"""The operations and types, with the names and numbers of TensorRT and MIOpen."""

from enum import Enum, IntEnum
from functools import cache
from typing import TypeVar


class ReduceOperation(IntEnum):
    """How values are combined. NONE is for collectives that only move data."""

    SUM = kSUM = 0
    PROD = kPROD = 1
    MAX = kMAX = 2
    MIN = kMIN = 3
    AVG = kAVG = MEAN = 4
    NONE = kNONE = 5


class ElementWiseOperation(IntEnum):
    """An operation on two broadcast operands."""

    SUM = kSUM = 0
    PROD = kPROD = 1
    MAX = kMAX = 2
    MIN = kMIN = 3
    SUB = kSUB = 4
    DIV = kDIV = 5
    POW = kPOW = 6
    FLOOR_DIV = kFLOOR_DIV = 7
    AND = kAND = 8
    OR = kOR = 9
    XOR = kXOR = 10
    EQUAL = kEQUAL = 11
    GREATER = kGREATER = 12
    LESS = kLESS = 13


class MatrixOperation(IntEnum):
    """How an operand of a matrix product is read."""

    NONE = kNONE = 0
    TRANSPOSE = kTRANSPOSE = 1
    VECTOR = kVECTOR = 2


class CollectiveOperation(IntEnum):
    """The collectives that a network can hold."""

    ALL_REDUCE = kALL_REDUCE = 0
    ALL_GATHER = kALL_GATHER = 1
    BROADCAST = kBROADCAST = 2
    REDUCE = kREDUCE = 3
    REDUCE_SCATTER = kREDUCE_SCATTER = 4
    ALL_TO_ALL = kALL_TO_ALL = 5
    GATHER = kGATHER = 6
    SCATTER = kSCATTER = 7


class ReduceExtremeOperation(IntEnum):
    """Which extreme is sought, and whether its values come with its indices."""

    ARGMIN = kARGMIN = 1
    ARGMAX = kARGMAX = 2
    MIN = kMIN = 3
    MAX = kMAX = 4


class DataType(IntEnum):
    """TensorRT's element types."""

    FLOAT = kFLOAT = 0
    HALF = kHALF = 1
    INT8 = kINT8 = 2
    INT32 = kINT32 = 3
    BOOL = kBOOL = 4
    UINT8 = kUINT8 = 5
    FP8 = kFP8 = 6
    BF16 = kBF16 = 7
    INT64 = kINT64 = 8


class UnaryOperation(IntEnum):
    """An operation on one operand."""

    EXP = kEXP = 0
    LOG = kLOG = 1
    SQRT = kSQRT = 2
    RECIP = kRECIP = 3
    ABS = kABS = 4
    NEG = kNEG = 5
    SIN = kSIN = 6
    COS = kCOS = 7
    TAN = kTAN = 8
    SINH = kSINH = 9
    COSH = kCOSH = 10
    ASIN = kASIN = 11
    ACOS = kACOS = 12
    ATAN = kATAN = 13
    ASINH = kASINH = 14
    ACOSH = kACOSH = 15
    ATANH = kATANH = 16
    CEIL = kCEIL = 17
    FLOOR = kFLOOR = 18
    ERF = kERF = 19
    NOT = kNOT = 20
    SIGN = kSIGN = 21
    ROUND = kROUND = 22
    ISINF = kISINF = 23
    ISNAN = kISNAN = 24


class ActivationType(IntEnum):
    """An activation function."""

    RELU = kRELU = 0
    SIGMOID = kSIGMOID = 1
    TANH = kTANH = 2
    LEAKY_RELU = kLEAKY_RELU = 3
    ELU = kELU = 4
    SELU = kSELU = 5
    SOFTSIGN = kSOFTSIGN = 6
    SOFTPLUS = kSOFTPLUS = 7
    CLIP = kCLIP = 8
    HARD_SIGMOID = kHARD_SIGMOID = 9
    SCALED_TANH = kSCALED_TANH = 10
    THRESHOLDED_RELU = kTHRESHOLDED_RELU = 11
    GELU_ERF = kGELU_ERF = 12
    GELU_TANH = kGELU_TANH = 13


class TopKOperation(IntEnum):
    """Whether the largest or the smallest elements are sought."""

    MAX = kMAX = 0
    MIN = kMIN = 1


class SampleMode(IntEnum):
    """What a slice reads outside its input."""

    STRICT_BOUNDS = kSTRICT_BOUNDS = 0
    WRAP = kWRAP = 1
    CLAMP = kCLAMP = 2
    FILL = kFILL = 3
    REFLECT = kREFLECT = 4


class GatherMode(IntEnum):
    """Whether an index picks a slice along an axis, an element, or a slice by its coordinates."""

    DEFAULT = kDEFAULT = 0
    ELEMENT = kELEMENT = 1
    ND = kND = 2


class BitwiseOperation(IntEnum):
    """Collectives take these by name. They are not TensorRT's, so not in `ReduceOperation`."""

    BAND = 6
    BOR = 7
    BXOR = 8


Reduction = ReduceOperation | BitwiseOperation
REDUCTIONS = (*ReduceOperation, *BitwiseOperation)  # by number


class Wildcard(Enum):
    """For the `src` and the `tag` of a receive."""

    ANY_SOURCE = "src"
    ANY_TAG = "tag"

    def __repr__(self) -> str:
        return self.name


ANY_SOURCE, ANY_TAG = Wildcard.ANY_SOURCE, Wildcard.ANY_TAG

Member = TypeVar("Member", bound=IntEnum)


@cache
def members_by_name(enum: type[Member]) -> dict[str, Member]:
    """Return the members under every lower-case name that they answer to."""
    return {name.lower(): member for name, member in enum.__members__.items()}


def spellings(enum: type[Member], but: Member | None = None) -> dict[object, int]:
    """Return the numbers of the members and their usual names, for the core to read arguments."""
    return {
        spelling: int(member)
        for name, member in members_by_name(enum).items()
        for spelling in (member, name, name.upper())
        if member is not but
    }


def as_member(enum: type[Member], value: object, argument: str) -> Member:
    """Return the member of `enum` that `value` is, names or numbers."""
    if isinstance(value, enum):
        return value
    if isinstance(value, str):
        member: Member | None = members_by_name(enum).get(value.lower())
    elif type(value) is int:  # not isinstance: other enums' numbers overlap with these
        member = next((member for member in enum if member == value), None)
    else:
        raise TypeError(
            f"{argument} is {value!r}, which is not a member of {enum.__name__}. {_choices(enum)}"
        )
    if member is None:
        raise ValueError(f"{argument} is {value!r}, an unknown {enum.__name__}. {_choices(enum)}")
    return member


def as_reduction(value: object, argument: str = "op") -> ReduceOperation:
    """Return the operation of a call that reduces."""
    op = as_member(ReduceOperation, value, argument)
    if op is ReduceOperation.NONE:
        raise ValueError(
            f"{argument} is NONE, which leaves data unmodified and is only for collectives that do "
            "not reduce. Use SUM, PROD, MAX, MIN or AVG."
        )
    return op


def as_collective_reduction(value: object) -> Reduction:
    if isinstance(value, str) and value.upper() in BitwiseOperation.__members__:
        return BitwiseOperation[value.upper()]
    try:
        return as_reduction(value)
    except (TypeError, ValueError) as error:
        error.args = (f"{error} Collectives also take band, bor, bxor and functions.",)
        raise


def _choices(enum: type[IntEnum]) -> str:
    return f"Use one of: {', '.join(member.name.lower() for member in enum)}."
