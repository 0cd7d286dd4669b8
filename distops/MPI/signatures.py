"""A datatype's sequence of basic elements, which both sides of a message must agree on."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from distops.dtypes import ARITHMETIC
from distops.MPI.constants import UNDEFINED

# A kind's position is its signature. Bytes match anything.
_KINDS = ("bytes", *ARITHMETIC, "longdouble", "clongdouble", "wchar")
_MIXED = 128  # the least signature of several kinds
_PRIME, _BASE = 2**61 - 1, 0x1B873593CC9E2D51


def element_name(signature: int) -> str:
    """Return words for the elements that a signature stands for."""
    return _KINDS[signature] if signature < len(_KINDS) else f"mixed types (#{signature:08x})"


class _Digest(NamedTuple):
    """Of a sequence of elements: the same however the sequence was cut and nested."""

    length: int = 0
    hash: int = 0  # the polynomial in _BASE whose coefficients are the kinds

    def then(self, other: "_Digest") -> "_Digest":
        shifted = self.hash * pow(_BASE, other.length, _PRIME)
        return _Digest(self.length + other.length, (shifted + other.hash) % _PRIME)

    def times(self, count: int) -> "_Digest":
        if count == 1 or self.length == 0:
            return self
        ratio = pow(_BASE, self.length, _PRIME)
        series = (pow(ratio, count, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME)
        return _Digest(self.length * count, self.hash * series % _PRIME)


class Elements:
    """One basic element, or `parts`: other sequences in turn, each with a count."""

    def __init__(self, parts: Iterable[tuple["Elements", int]] = ()) -> None:
        self.parts = [(part, count) for part, count in parts if part.nbytes and count]
        self.nbytes: int = sum(part.nbytes * count for part, count in self.parts)
        self.kinds: frozenset[int] = frozenset().union(*(part.kinds for part, _ in self.parts))

    @classmethod
    def basic(cls, kind: str, nbytes: int) -> "Elements":
        self = cls()
        self.nbytes, self.kinds = nbytes, frozenset([_KINDS.index(kind)])
        return self

    def signature(self) -> int | Callable[[int], int]:
        """Return what the core compares: a kind, or a function of a message's length."""
        if len(self.kinds) <= 1 or 0 in self.kinds:
            return min(self.kinds, default=0)
        return lru_cache(maxsize=64)(self._signature_of)

    def count_in(self, nbytes: int) -> int:
        """Return how many elements `nbytes` hold, or UNDEFINED if they end inside one."""
        if self.nbytes == 0:
            return UNDEFINED if nbytes else 0
        digest, _, excess = self._prefix(nbytes)
        return UNDEFINED if excess else digest.length

    def _signature_of(self, nbytes: int) -> int:
        digest, kinds, _ = self._prefix(nbytes)
        if len(kinds) <= 1:
            return min(kinds, default=0)
        return _MIXED + digest.hash % (2**31 - _MIXED)

    def _prefix(self, nbytes: int) -> tuple[_Digest, frozenset[int], int]:
        """Describe the first `nbytes` of endless repeats, with the bytes of a last, cut element."""
        whole, rest = divmod(nbytes, self.nbytes)
        digest = self._digests[-1].times(whole)
        kinds = self.kinds if whole else frozenset()
        if rest == 0:
            return digest, kinds, 0
        if not self.parts:
            return digest.then(self._digests[-1]), self.kinds, rest
        at = bisect_right(self._starts, rest) - 1
        tail, tail_kinds, excess = self.parts[at][0]._prefix(rest - self._starts[at])
        kinds = kinds.union(tail_kinds, *(part.kinds for part, _ in self.parts[:at]))
        return digest.then(self._digests[at]).then(tail), kinds, excess

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(part.nbytes * count for part, count in self.parts)]

    @cached_property
    def _digests(self) -> list[_Digest]:
        """Of all that comes before each part, and lastly of the whole."""
        if not self.parts:
            return [_Digest(1, min(self.kinds))]
        repeats = (part._digests[-1].times(count) for part, count in self.parts)
        return [_Digest(), *accumulate(repeats, _Digest.then)]
