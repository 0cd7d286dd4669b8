"""Communicators: what they are, and how one is made from another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

from distops import job
from distops._core import InnerCalls
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.MPI import attributes, constants, environment, errors, splitting, world
from distops.MPI.collectives import Collectives
from distops.MPI.constants import UNDEFINED
from distops.MPI.context import Context, ErrorRule, abort
from distops.MPI.errors import ERRORS_RETURN, Errhandler, Exception, not_freeable
from distops.MPI.groups import Group, members
from distops.MPI.handles import Handle, as_int, as_text, expect, predefine
from distops.MPI.info import INFO_NULL, Info
from distops.MPI.objects import Objects
from distops.MPI.refused import refuser
from distops.MPI.requests import Request

if TYPE_CHECKING:
    from distops.MPI.topologies import Cartcomm

__all__ = ["COMM_NULL", "COMM_SELF", "COMM_WORLD", "Comm", "Intercomm", "Intracomm"]

C = TypeVar("C", bound="Comm")


def refused(what: str) -> Any:
    return staticmethod(refuser(what))


class Comm(Objects, Collectives, Handle):
    __slots__ = ("__weakref__",)
    _fields = ("_mpi_context", "_mpi_native")
    _kind: ClassVar[str] = ""  # which a handle of this class must be, unless it is null

    def __new__(cls, comm: "Comm | None" = None) -> Self:
        self = super().__new__(cls, comm)
        if self and cls._kind and not (cls._kind == "Cartesian" and self.is_topo):
            raise TypeError(f"{cls.__name__}: {comm!r} is no {cls._kind} communicator.")
        return self

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}" if self else "null"
        return f"<distops.MPI.{type(self).__name__} {self.name or 'object'}, {place}>"

    def Get_rank(self) -> int:
        return (self._mpi_context or self._live("Get_rank")).rank

    def Get_size(self) -> int:
        return len((self._mpi_context or self._live("Get_size")).ranks)

    def Get_group(self) -> Group:
        return Group._of(iter(self._live("Get_group").ranks))

    def Compare(self, comm: "Comm") -> int:
        if self._live("Compare") is expect(Comm, comm, "Compare")._live("Compare"):
            return constants.IDENT
        likeness = self.group.Compare(comm.group)
        return constants.CONGRUENT if likeness == constants.IDENT else likeness

    def Is_inter(self) -> bool:
        return not self._live("Is_inter")

    def Is_intra(self) -> bool:
        return not self.Is_inter()

    def Get_topology(self) -> int:
        return constants.CART if self._live("Get_topology").grid else UNDEFINED

    def _gather_members(self, call: str, choose: splitting.Choose) -> Communicator | None:
        parent = self._mpi_native or self._connect(call)
        found = extension.run(parent, call, splitting.split, choose, self._live(call).ranks)
        return extension.light_group(parent, found, call) if isinstance(found, list) else found

    def _wrap(self, cls: type[C], native: Communicator | None, call: str) -> C:
        comm = object.__new__(cls)
        comm._mpi_context, comm._mpi_native = None, native
        if native is not None:
            rule = ErrorRule(self._live(call).rule.handler)
            comm._mpi_context = Context(native.world_ranks, native.rank, rule)
            comm._mpi_context.adopt(native)
        return comm

    def _split(self, cls: type[C], call: str, choose: splitting.Choose) -> C:
        return self._wrap(cls, self._gather_members(call, choose), call)

    def _duplicate(self, call: str, info: Info | None) -> tuple[Self, Context]:
        old = self._live(call)
        comm = type(self).__new__(type(self))
        comm._mpi_context = context = Context(old.ranks, old.rank, ErrorRule(old.rule.handler))
        context.grid = old.grid
        if "attributes" in vars(old):
            context.attributes = old.attributes.copy(self)
        if info:
            context.hints.update(expect(Info, info, call))
        return comm, context

    def _congruent(self, call: str) -> Communicator:
        native = self._gather_members(call, lambda _: (0, 0))
        assert native is not None
        return native

    def Dup(self, info: Info | None = None) -> Self:
        native = self._congruent("Dup")
        comm, context = self._duplicate("Dup", info)
        context.adopt(native)
        return comm

    def Clone(self) -> Self:
        return self.Dup()

    def Idup(self, info: Info | None = None) -> tuple[Self, Request]:
        comm, context = self._duplicate("Idup", info)
        parent: Any = self._copy()
        future = self._connect("Idup").submit(parent._congruent, "Idup")
        context.pending = lambda call: future.result()
        return comm, Request._of(future)

    Dup_with_info, Idup_with_info = Dup, Idup

    def Split(self, color: int = 0, key: int = 0) -> "Intracomm":
        return self._split(Intracomm, "Split", lambda _: (color, key))

    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> "Intracomm":
        """The only hardware that it tells apart is a host's memory."""

        def choose(_: InnerCalls) -> tuple[int, int]:
            guided = constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED
            resource = info.get("mpi_hw_resource_type") if info else None
            if split_type == constants.COMM_TYPE_SHARED or (
                split_type in guided and resource == "mpi_shared_memory"
            ):
                return extension.first_on_host(self._connect("Split_type")), key
            if split_type not in (*guided, constants.COMM_TYPE_HW_UNGUIDED, UNDEFINED):
                words = f"split_type is {split_type!r}. Pass MPI.COMM_TYPE_SHARED or MPI.UNDEFINED."
                raise Exception(errors.ERR_ARG, words)
            return UNDEFINED, key

        return self._split(Intracomm, "Split_type", choose)

    def _numbers(self, group: Group, call: str) -> list[int] | None:
        """Return the members as ranks of this communicator, or None if this rank is not one."""
        own = self._live(call)
        numbers = {member: number for number, member in enumerate(own.ranks)}
        if strangers := [each for each in members(group, call) if each not in numbers]:
            words = f"the group has rank {strangers[0]} of the job, and the communicator has not."
            raise Exception(errors.ERR_GROUP, f"{words} Pass a part of its own group.")
        ranks = [numbers[each] for each in members(group, call)]
        return ranks if own.rank in ranks else None

    def Create(self, group: Group) -> "Intracomm":
        def choose(_: InnerCalls) -> tuple[int, int]:
            ranks = self._numbers(group, "Create")
            return (ranks[0], ranks.index(self.rank)) if ranks else (UNDEFINED, 0)

        return self._split(Intracomm, "Create", choose)

    def Free(self) -> None:
        context = self._mpi_context
        if context is None or context in _PREDEFINED:
            raise not_freeable(errors.ERR_COMM, self)
        if "attributes" in vars(context):
            context.attributes.clear(self)
        native = self._connect("Free")
        self._mpi_context = self._mpi_native = None
        splitting.retire(native)

    Disconnect = Free

    def Abort(self, errorcode: int = 0) -> NoReturn:
        abort(as_int(errorcode))

    def Get_name(self) -> str:
        return self._mpi_context.name if self._mpi_context else "MPI_COMM_NULL"

    def Set_name(self, name: str) -> None:
        self._live("Set_name").name = as_text(name, "Set_name")[: constants.MAX_OBJECT_NAME - 1]

    def Get_info(self) -> Info:
        return Info.Create(self._live("Get_info").hints)

    def Set_info(self, info: Info) -> None:
        self._live("Set_info").hints.update(expect(Info, info, "Set_info") or {})

    def Get_attr(self, keyval: int) -> Any:
        return self._live("Get_attr").attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self._live("Set_attr").attributes.set(self, keyval, attrval)

    def Delete_attr(self, keyval: int) -> None:
        self._live("Delete_attr").attributes.delete(self, keyval)

    Create_keyval = staticmethod(attributes.create_keyval)
    Free_keyval = staticmethod(attributes.free_keyval)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._live("Get_errhandler").rule.handler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        if not expect(Errhandler, errhandler, "Set_errhandler"):
            raise errors.null_handle(errors.ERR_ERRHANDLER, "Set_errhandler", errhandler)
        self._live("Set_errhandler").rule.handler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._live("Call_errhandler").rule(Exception(errorcode))

    @classmethod
    def Get_parent(cls) -> "Intercomm":
        """No job is spawned by another, so it is null."""
        return Intercomm()

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra, topology = property(Is_inter), property(Is_intra), property(Get_topology)
    is_topo = property(lambda self: self.topology != UNDEFINED)
    name, info = property(Get_name, Set_name), property(Get_info, Set_info)

    Join = refused("intercommunicators, which Join makes")
    Create_errhandler = refused("error handlers of the program's own")
    Revoke = Is_revoked = Get_failed = Ack_failed = refused("MPI's calls for fault tolerance")
    Agree = Iagree = Shrink = Ishrink = Revoke


class Intracomm(Comm):
    __slots__ = ()

    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        return self._of_group("Create_group", group, as_int(tag))

    def _of_group(self, call: str, group: Group, tag: int | str) -> "Intracomm":
        ranks, label = self._numbers(group, call), f" with tag {tag!r}"
        native = extension.light_group(self._connect(call), ranks, call, label) if ranks else None
        return self._wrap(Intracomm, native, call)

    @classmethod
    def Create_from_group(
        cls,
        group: Group,
        stringtag: str = "org.mpi4py",
        info: Info = INFO_NULL,
        errhandler: Errhandler | None = None,
    ) -> "Intracomm":
        if comm := COMM_WORLD._of_group("Create_from_group", group, stringtag):
            comm.Set_info(info)
            comm.Set_errhandler(errhandler or ERRORS_RETURN)
        return comm

    def Create_cart(
        self, dims: Sequence[int], periods: Any = None, reorder: bool = False
    ) -> "Cartcomm":
        from distops.MPI.topologies import create_cart

        return create_cart(self, dims, periods)

    def Cart_map(self, dims: Sequence[int], periods: Any = None) -> int:
        from distops.MPI.topologies import cart_map

        return cart_map(self, dims, periods)

    Create_graph = Create_dist_graph = Create_dist_graph_adjacent = refused("graph topologies")
    Graph_map = Create_graph
    Create_intercomm = Accept = Connect = refused("intercommunicators")
    Spawn = Spawn_multiple = refused("Spawn, which starts further processes")


class Intercomm(Comm):
    __slots__ = ()
    _kind = "inter"

    Get_remote_group = Get_remote_size = Merge = refused("intercommunicators")
    Create_from_groups = Merge


def _predefined(
    name: str, ranks: Sequence[int], rank: int, connect: Callable[[str], Communicator]
) -> Intracomm:
    comm = predefine(Intracomm(), name)
    comm._mpi_context = context = Context(ranks, rank, ErrorRule(ERRORS_RETURN))
    context.name, context.pending = f"MPI_{name}", connect
    return comm


_rank, _size = job.current()[1:3]
COMM_NULL = predefine(Comm(), "COMM_NULL")
COMM_WORLD = _predefined("COMM_WORLD", range(_size), _rank, world.everyone)
COMM_SELF = _predefined("COMM_SELF", (_rank,), 0, lambda call: world.alone(_rank))
_PREDEFINED = COMM_WORLD._mpi_context, COMM_SELF._mpi_context
environment.before_finalize += (
    partial(comm._live("Finalize").attributes.clear, comm) for comm in (COMM_WORLD, COMM_SELF)
)
