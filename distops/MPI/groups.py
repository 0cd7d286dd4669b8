"""Ordered sets of processes."""

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NoReturn, Self

from distops.MPI import place
from distops.MPI.constants import IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from distops.MPI.errors import (
    ERR_ARG,
    ERR_GROUP,
    ERR_RANK,
    Exception,
    not_freeable,
    null_handle,
    refusal,
)
from distops.MPI.handles import Handle, expect, predefine

__all__ = ["GROUP_EMPTY", "GROUP_NULL", "Group"]

_Ranges = Sequence[tuple[int, int, int]]


class Group(Handle):
    """Processes in an order, which gives each its rank."""

    _fields = ("_ranks",)
    _ranks: tuple[int, ...] | None  # in COMM_WORLD. There is one empty tuple, so one empty group.

    @classmethod
    def _of(cls, ranks: Iterable[int]) -> Self:
        self = cls.__new__(cls)
        self._ranks = tuple(ranks)
        return self

    def Get_size(self) -> int:
        return len(members(self, "Group.Get_size"))

    def Get_rank(self) -> int:
        ranks, own = members(self, "Group.Get_rank"), place.rank()
        return ranks.index(own) if own in ranks else UNDEFINED

    size = property(Get_size)
    rank = property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        """Return the numbers of `ranks`, by default all, in `group`, by default COMM_WORLD's."""
        call = "Group.Translate_ranks"
        own = members(self, call)
        # COMM_WORLD's numbers are the members themselves.
        pairs = zip(own, own, strict=True) if group is None else enumerate(members(group, call))
        numbers = {member: number for number, member in pairs}
        return [
            PROC_NULL if rank == PROC_NULL else numbers.get(own[_rank(rank, own, call)], UNDEFINED)
            for rank in (range(len(own)) if ranks is None else ranks)
        ]

    def Compare(self, group: "Group") -> int:
        own, other = members(self, "Group.Compare"), members(group, "Group.Compare")
        return IDENT if own == other else SIMILAR if set(own) == set(other) else UNEQUAL

    def Dup(self) -> Self:
        return self._of(iter(members(self, "Group.Dup")))

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        both = members(group1, "Group.Union") + members(group2, "Group.Union")
        return cls._of(dict.fromkeys(both))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        kept = set(members(group2, "Group.Intersection"))
        return cls._of(rank for rank in members(group1, "Group.Intersection") if rank in kept)

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        dropped = set(members(group2, "Group.Difference"))
        return cls._of(rank for rank in members(group1, "Group.Difference") if rank not in dropped)

    def Incl(self, ranks: Sequence[int]) -> Self:
        return self._chosen(ranks, "Group.Incl", ERR_RANK)

    def Excl(self, ranks: Sequence[int]) -> Self:
        return self.Difference(self, self._chosen(ranks, "Group.Excl", ERR_RANK))

    def Range_incl(self, ranks: _Ranges) -> Self:
        return self._ranged(ranks, "Group.Range_incl")

    def Range_excl(self, ranks: _Ranges) -> Self:
        return self.Difference(self, self._ranged(ranks, "Group.Range_excl"))

    def _chosen(self, ranks: Iterable[int], call: str, code: int) -> Self:
        own = members(self, call)
        counts = Counter(_rank(rank, own, call, code) for rank in ranks)
        for rank, count in counts.items():
            if count > 1:
                raise Exception(code, f"{call}: rank {rank} is named {count} times. Name it once.")
        return self._of(own[rank] for rank in counts)

    def _ranged(self, ranges: _Ranges, call: str) -> Self:
        spans = []
        for first, last, stride in ranges:
            if stride == 0 or (last - first) * stride < 0:
                raise Exception(
                    ERR_ARG,
                    f"{call}: steps of {stride} never lead from {first} to {last}. Pass triples "
                    "of the first rank, the last and the stride.",
                )
            spans.append(range(first, last + (1 if stride > 0 else -1), stride))
        return self._chosen((rank for span in spans for rank in span), call, ERR_ARG)

    @classmethod
    def Create_from_session_pset(cls, session: object, pset_name: str) -> NoReturn:
        raise refusal("sessions")

    def Free(self) -> None:
        if not self:
            raise not_freeable(ERR_GROUP, self)
        if not self._is_constant():
            self._become(None)


def members(group: Group, call: str) -> tuple[int, ...]:
    """Return the ranks in COMM_WORLD of a group that was passed to `call`."""
    if (ranks := expect(Group, group, call)._ranks) is None:
        raise null_handle(ERR_GROUP, call, group)
    return ranks


def _rank(rank: int, own: tuple[int, ...], call: str, code: int = ERR_RANK) -> int:
    if not 0 <= (rank := operator.index(rank)) < len(own):
        raise Exception(
            code, f"{call}: a group of {len(own)} has no rank {rank}. Pass ranks of the group."
        )
    return rank


GROUP_NULL = predefine(Group(), "GROUP_NULL")
GROUP_EMPTY = predefine(Group._of(()), "GROUP_EMPTY")
