"""The dist_collective layer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from distops.arguments import as_int
from distops.arrays import Array, Shape
from distops.dtypes import check_reducible
from distops.enums import CollectiveOperation as Collective
from distops.enums import ReduceOperation, as_member, as_reduction
from distops.kernels.shapes import DYNAMIC
from distops.network.ops.base import Converter, Group, Kernel, Op, Setting
from distops.network.ops.copy import Copy
from distops.network.spec import Spec, as_ints

_REDUCING = {Collective.ALL_REDUCE, Collective.REDUCE, Collective.REDUCE_SCATTER}
_ROOTED = {Collective.BROADCAST, Collective.REDUCE, Collective.GATHER, Collective.SCATTER}
_JOINING = {Collective.ALL_GATHER, Collective.GATHER}
_CUTTING = {Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL, Collective.SCATTER}


def _as_num_ranks(value: Any, argument: str) -> int | None:
    return None if value is None else as_int(value, argument)


@dataclass(frozen=True)
class DistCollective(Op):
    """A collective along axis 0, on an input that has one shape and dtype across the group."""

    operation: Collective
    reduce_op: ReduceOperation
    root: int | None  # a rank of the communicator, not a position in the group
    groups: Group  # empty for all ranks, until placed
    num_ranks: int | None = None
    is_placed: bool = False

    kind = "dist_collective"
    attributes: ClassVar[Mapping[str, Converter]] = {"num_ranks": _as_num_ranks}

    @classmethod
    def from_arguments(
        cls, operation: Any, reduce_op: Any, root: Any, groups: Any, group_size: Any
    ) -> "DistCollective":
        operation = as_member(Collective, operation, "dist_collective_op")
        reduce_op = _as_reduce_op(reduce_op, operation)
        members = _as_group(groups, group_size)
        return cls(operation, reduce_op, _as_root(root, operation, members), members)

    @property
    def members(self) -> Group:
        return self.groups

    @property
    def is_local(self) -> bool:
        return False

    @property
    def cuts(self) -> bool:
        """Whether each member is sent its own part of axis 0."""
        return self.operation in _CUTTING

    def placed(self, rank: int, size: int) -> Op:
        members = self.groups or tuple(range(size))
        known = f"the communicator has size {size}. Use ranks from 0 to {size - 1}."
        if max(members) >= size:
            raise ValueError(f"groups is {list(members)}, but {known}")
        if self.root is not None and self.root >= size:
            raise ValueError(f"root is {self.root}, but {known}")
        if self.num_ranks not in (None, len(members)):
            raise ValueError(
                f"num_ranks is {self.num_ranks}, but the group {list(members)} has size "
                f"{len(members)}. Set it to {len(members)}, or leave it unset."
            )
        if rank not in members:
            return Copy()
        return replace(self, groups=members, num_ranks=len(members), is_placed=True)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        if self.num_ranks is not None and self.num_ranks < 1:
            raise ValueError(f"num_ranks is {self.num_ranks}. Set it to the group's size.")
        if self.operation in _REDUCING:
            check_reducible(dtype, self.reduce_op)
        if self.cuts:
            self._check_divides(shape)
        return (Spec(dtype, self._output_shape(shape)),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        # Every call gets `out`, and the gathers stack, so that the communicator's own agreement
        # catches dynamic lengths that differ between the ranks.
        comm, op = setting.comm, self.reduce_op
        root = 0 if self.root is None else self.groups.index(self.root)
        stacked = (comm.size, *inputs[0].shape)
        kernels: dict[Collective, Kernel] = {
            Collective.ALL_REDUCE: lambda x, out: comm.allreduce(x, op, out=out),
            Collective.ALL_GATHER: lambda x, out: comm.allgather(
                x, stack=True, out=out.reshape(stacked)
            ),
            Collective.BROADCAST: lambda x, out: comm.broadcast(x, root=root, out=out),
            Collective.REDUCE: lambda x, out: comm.reduce(x, op, root=root, out=out),
            Collective.REDUCE_SCATTER: lambda x, out: comm.reduce_scatter(x, op, out=out),
            Collective.ALL_TO_ALL: lambda x, out: comm.alltoall(x, out=out),
            Collective.GATHER: lambda x, out: comm.gather(
                x, root=root, stack=True, out=out.reshape(stacked)
            ),
            Collective.SCATTER: lambda x, out: comm.scatter(x, root=root, out=out),
        }
        kernel = kernels[self.operation]
        if comm.rank == root or self.operation not in (Collective.REDUCE, Collective.GATHER):
            return kernel
        zero = setting.arrays.zeros((), inputs[0].dtype)

        def give_zeros(x: Array, out: Array) -> None:
            kernel(x, out)
            out[...] = zero

        return give_zeros

    def __str__(self) -> str:
        words = [self.operation.name]
        if self.operation in _REDUCING:
            words.append(self.reduce_op.name)
        if self.root is not None:
            words.append(f"root={self.root}")
        if self.groups:
            words.append(f"groups={list(self.groups)}")
        return " ".join(words)

    def _check_divides(self, shape: Shape) -> None:
        name = self.operation.name
        if not shape:
            raise ValueError(f"{name} cuts axis 0, but the input has shape (). Give it an axis.")
        count = len(self.groups) or self.num_ranks
        if count and shape[0] != DYNAMIC and shape[0] % count:
            raise ValueError(
                f"{name} needs axis 0 to divide evenly among {count} ranks, but the input has "
                f"shape {shape}. Pad axis 0 to a multiple of {count}."
            )

    def _output_shape(self, shape: Shape) -> Shape:
        if self.operation not in (*_JOINING, Collective.REDUCE_SCATTER, Collective.SCATTER):
            return shape
        length, *rest = shape or (1,)
        # Until it is placed, the rank may turn out to be outside `groups`.
        may_pass_through = self.groups and not self.is_placed
        if length == DYNAMIC or self.num_ranks is None or may_pass_through:
            return (DYNAMIC, *rest)
        joins = self.operation in _JOINING
        return (length * self.num_ranks if joins else length // self.num_ranks, *rest)


@dataclass(frozen=True, eq=False)
class AroundCollective(Op):
    """A step that a pass has made, whose exchange is that of `collective`."""

    collective: Op

    @property
    def members(self) -> Group:
        return self.collective.members

    @property
    def is_local(self) -> bool:
        return False


def _as_reduce_op(value: Any, operation: Collective) -> ReduceOperation:
    if operation in _REDUCING:
        return as_reduction(value, f"reduce_op of {operation.name}")
    op = as_member(ReduceOperation, value, "reduce_op")
    if op is not ReduceOperation.NONE:
        raise ValueError(
            f"reduce_op is {op.name}, but {operation.name} does not reduce. "
            "Pass ReduceOperation.NONE, which leaves data unmodified."
        )
    return op


def _as_group(groups: Any, group_size: Any) -> Group:
    members = () if groups is None else as_ints(groups, "groups")
    if group_size is not None:
        if as_int(group_size, "groupSize") == 0:
            return ()
        if group_size != len(members):
            raise ValueError(
                f"groupSize is {group_size}, but groups is {list(members)}. "
                "Pass the length of groups, or 0 for all ranks."
            )
    if len(set(members)) != len(members) or any(rank < 0 for rank in members):
        raise ValueError(
            f"groups is {list(members)}. List ranks of the communicator, from 0 and each once."
        )
    return members


def _as_root(value: Any, operation: Collective, members: Group) -> int | None:
    root = as_int(value, "root")
    if operation not in _ROOTED:
        return None
    if root < 0:
        raise ValueError(f"root is {root}, but {operation.name} needs a root. Pass a rank.")
    if members and root not in members:
        raise ValueError(
            f"root is {root}, which is not in groups {list(members)}. Pass one of those: root is a "
            "rank of the communicator, not a position in the group."
        )
    return root
