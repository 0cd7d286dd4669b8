"""Finding where the ranks of an MPI job are, and giving them the transport that suits."""

import marshal
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from distops import job
from distops._core import Presence, digest, unlink_mpi_files
from distops.errors import BackendUnavailable, CollectiveTimeout, MismatchError, PeerLostError
from distops.transport import failures, hosts, mpi_context
from distops.transport.contract import Transport
from distops.transport.machine import boot_id
from distops.transport.mpi import Hosts, Mpi, Setting
from distops.transport.mpi_post import Post
from distops.transport.mpi_watch import Watch
from distops.transport.mpi_wire import Wire
from distops.transport.rendezvous import Meeting, agree_on_settings
from distops.transport.shm import SharedMemory


def join(comm: Any, transport: str, timeout: float, exact_order: bool) -> Transport:
    """Return the transport for an mpi4py communicator. All its ranks call this."""
    mpi_context.advance()
    post = Post.of(comm, timeout)
    post.joins += 1
    watch = Watch(post, f"#{post.joins}", range(comm.size), timeout)
    watch.enter("init")
    watch.exchanges += 1
    # Not of the post's: a rank that never comes may have begun to give that back.
    private, request = comm.Idup()
    with _joining(Wire(private, watch)) as wire:
        wire.finish(request)
        return _choose(wire, transport, exact_order)


@contextmanager
def _joining(wire: Wire) -> Iterator[Wire]:
    """A join that a rank has left half-way has a collective pending, which cannot be cancelled."""
    try:
        yield wire
    except BaseException:
        wire.watch.close()
        if wire.comm:
            mpi_context.keep(wire.context)
        raise


def _release(wire: Wire) -> None:
    """Give back a wire that the ranks have no use for, and on which nothing is under way."""
    wire.watch.close()
    wire.comm.Free()


def _choose(wire: Wire, transport: str, exact_order: bool) -> Transport:
    machine, host = _whereabouts()
    own = marshal.dumps((job.new_nonce(), machine, host), 2)
    try:
        notes = agree_on_settings(wire.agree, transport, exact_order, own)
        nonces, machines, places = zip(*map(marshal.loads, notes), strict=True)
        ranks_by_host = Counter(places)
        job.check_ranks_on_host(max(ranks_by_host.values()))
        if (count := len(ranks_by_host)) > 1 and transport == "shm":
            raise BackendUnavailable(
                f"transport is 'shm', but the job has {count} hosts. Use 'auto'."
            )
    except (MismatchError, BackendUnavailable):
        _release(wire)
        raise
    mpi_context.advance()  # all have come here, so they have closed what they closed before
    if wire.size == wire.watch.post.mpi.COMM_WORLD.size:  # so all have opened them
        unlink_mpi_files()
    crowded = machines.count(machine) > (os.cpu_count() or 1)
    return _Choice(nonces[0], transport == "mpi", exact_order, crowded).make(wire, places)


def _whereabouts() -> tuple[str, str]:
    """Ranks share a host if they can reach one abstract socket as one user, whatever its name."""
    machine = boot_id()
    network, label = os.readlink("/proc/self/ns/net"), os.environ.get("DISTOPS_HOST_ID", "")
    host = f"{machine} {network} {os.geteuid()} {label}"
    return f"{digest(machine.encode()):x}", f"{digest(host.encode()):x}"


class _Choice(NamedTuple):
    """What holds for a job's transport, and for those of all its groups."""

    nonce: str
    mpi_only: bool
    exact_order: bool
    crowded: bool

    def make(self, wire: Wire, places: Hosts) -> Transport:
        watch, count = wire.watch, len(set(places))
        key = f"{self.nonce}/{watch.key}"
        if count == 1 and not self.mpi_only:
            _release(wire)
            meeting = Meeting(key, wire.rank, wire.size, watch.timeout, lambda rank: False)
            return SharedMemory(meeting, crowded=self.crowded)
        setting = Setting(key, places, self.form_group)
        # Between a few lone ranks the general route moves no more bytes than the fast one.
        if self.mpi_only or self.exact_order or count == wire.size <= hosts.FEW_HOSTS:
            return Mpi(wire, setting)
        return hosts.Hosts(wire, setting, crowded=self.crowded)

    def form_group(
        self, parent: Watch, members: Sequence[int], key: str, places: Hosts
    ) -> Transport:
        post = parent.post
        watch = Watch(post, key, [parent.members[rank] for rank in members], parent.timeout)
        watch.enter("group")
        try:
            _wait_for_members(watch, parent, members)
        except BaseException as error:
            watch.close()
            if not isinstance(error, PeerLostError | CollectiveTimeout):
                raise
            parent.check()
            raise failures.no_group(error, members, watch.timeout) from None
        mpi_context.advance()
        # This call blocks, which is safe now that all are known to be making it.
        whole = post.comm.Get_group()
        group = whole.Incl(watch.members)
        comm = post.comm.Create_group(group, 1 + digest(key.encode()) % 32767)
        group.Free()
        whole.Free()
        with _joining(Wire(comm, watch)) as wire:
            return self.make(wire, places)


def _wait_for_members(watch: Watch, parent: Watch, members: Sequence[int]) -> None:
    """Each tells the first member that it is ready, and the first then tells them all."""
    awaited = set(range(1, watch.size)) if watch.rank == 0 else {0}

    def all_ready() -> bool:
        watch.post.collect()
        watch.check()
        if awaited <= watch.ready:
            return True
        if gone := [rank for rank in awaited - watch.ready if parent.has_left(members[rank])]:
            watch.fail(failures.lost(dict.fromkeys(gone, Presence.CLOSED)))
        return False

    if watch.rank != 0:
        watch.tell(0, "ready")
    watch.wait(all_ready)
    for rank in awaited if watch.rank == 0 else ():
        watch.tell(rank, "ready")
