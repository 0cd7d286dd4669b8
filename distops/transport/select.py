"""Finding where the ranks of an MPI job are, and giving them the transport that suits."""

import marshal
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from distops import job
from distops._core import Presence, digest, unlink_mpi_files
from distops.errors import BackendUnavailable, CollectiveTimeout, MismatchError, PeerLostError
from distops.system import host
from distops.transport import failures, hierarchical
from distops.transport.contract import Transport, share
from distops.transport.mpi import contexts
from distops.transport.mpi.channel import Channel
from distops.transport.mpi.control import ControlChannel
from distops.transport.mpi.monitor import Monitor
from distops.transport.mpi.transport import Hosts, Mpi, Setting
from distops.transport.shm.bootstrap import Bootstrap, agree_on_settings
from distops.transport.shm.transport import SharedMemory
from distops.waits import watch


def join(comm: Any, transport: str, timeout: float, exact_order: bool) -> Transport:
    """Return the transport for an mpi4py communicator. All its ranks call this."""
    contexts.advance()
    control = ControlChannel.of(comm, timeout)
    control.joins += 1
    monitor = Monitor(control, f"#{control.joins}", range(comm.size), timeout)
    monitor.enter()
    monitor.exchanges += 1
    # Not of the control's: a rank that never comes may have begun to give that back.
    private, request = comm.Idup()
    with _joining(Channel(private, monitor)) as channel:
        channel.finish(request)
        watch.note_all_have_come()
        return _choose(channel, transport, exact_order)


@contextmanager
def _joining(channel: Channel) -> Iterator[Channel]:
    """A join that a rank has left half-way has a collective pending, which cannot be cancelled."""
    try:
        yield channel
    except BaseException:
        channel.monitor.close()
        if channel.comm:
            contexts.keep(channel.context)
        raise


def _release(channel: Channel) -> None:
    """Give back a channel that the ranks have no use for, and on which nothing is under way."""
    channel.monitor.close()
    channel.comm.Free()


def _choose(channel: Channel, transport: str, exact_order: bool) -> Transport:
    machine, place = (f"{digest(name.encode()):x}" for name in (host.boot_id(), host.identity()))
    own = marshal.dumps((job.new_nonce(), machine, place, watch.address()), 2)
    try:
        notes = agree_on_settings(partial(share, channel), transport, exact_order, own)
        nonces, machines, places, addresses = zip(*map(marshal.loads, notes), strict=True)
        channel.monitor.control.meet(addresses, [each != place for each in places])
        ranks_by_host = Counter(places)
        job.check_ranks_on_host(max(ranks_by_host.values()))
        if (count := len(ranks_by_host)) > 1 and transport == "shm":
            raise BackendUnavailable(
                f"transport is 'shm', but the job has {count} hosts. Use 'auto'."
            )
    except (MismatchError, BackendUnavailable):
        _release(channel)
        raise
    contexts.advance()  # all have come here, so they have closed what they closed before
    if channel.size == channel.monitor.control.mpi.COMM_WORLD.size:  # so all have opened them
        unlink_mpi_files()
    oversubscribed = machines.count(machine) > (os.cpu_count() or 1)
    return _Choice(nonces[0], transport == "mpi", exact_order, oversubscribed).make(channel, places)


class _Choice(NamedTuple):
    """What holds for a job's transport, and for those of all its groups."""

    nonce: str
    mpi_only: bool
    exact_order: bool
    oversubscribed: bool

    def make(self, channel: Channel, places: Hosts) -> Transport:
        monitor, count = channel.monitor, len(set(places))
        key = f"{self.nonce}/{monitor.key}"
        if count == 1 and not self.mpi_only:
            _release(channel)
            return self._join_host(key, channel.rank, channel.size, monitor.timeout)
        between = Mpi(channel, Setting(key, places, self.form_group))
        # Between a few lone ranks the flat algorithms move no more bytes than the hierarchical.
        if self.mpi_only or self.exact_order or count == channel.size <= hierarchical.FEW_HOSTS:
            return between
        key = f"{key}/host{between.neighbours[0]}"
        local = self._join_host(key, between.local_rank, between.local_size, monitor.timeout)
        return hierarchical.Hierarchical(local, between, places)

    def _join_host(self, key: str, rank: int, size: int, timeout: float) -> SharedMemory:
        bootstrap = Bootstrap(key, rank, size, timeout, lambda rank: False)
        return SharedMemory.join(bootstrap, oversubscribed=self.oversubscribed)

    def form_group(
        self, parent: Monitor, members: Sequence[int], key: str, places: Hosts
    ) -> Transport:
        with watch.joining_group(key, parent.owner, members, parent.timeout):
            return self._form_group(parent, members, key, places)

    def _form_group(
        self, parent: Monitor, members: Sequence[int], key: str, places: Hosts
    ) -> Transport:
        control = parent.control
        monitor = Monitor(control, key, [parent.members[rank] for rank in members], parent.timeout)
        monitor.enter()
        try:
            _wait_for_members(monitor, parent, members)
        except BaseException as error:
            monitor.close()
            if not isinstance(error, PeerLostError | CollectiveTimeout):
                raise
            parent.check()
            raise failures.no_group(error, members, monitor.timeout) from None
        watch.note_all_have_come()
        contexts.advance()
        # This call blocks, which is safe now that all are known to be making it.
        whole = control.comm.Get_group()
        group = whole.Incl(monitor.members)
        comm = control.comm.Create_group(group, 1 + digest(key.encode()) % 32767)
        group.Free()
        whole.Free()
        with _joining(Channel(comm, monitor)) as channel:
            return self.make(channel, places)


def _wait_for_members(monitor: Monitor, parent: Monitor, members: Sequence[int]) -> None:
    """Each tells the first member that it is ready, and the first then tells them all."""
    awaited = set(range(1, monitor.size)) if monitor.rank == 0 else {0}

    def all_ready() -> bool:
        monitor.control.collect()
        monitor.check()
        if awaited <= monitor.ready:
            return True
        if gone := [rank for rank in awaited - monitor.ready if parent.has_left(members[rank])]:
            monitor.fail(failures.lost(dict.fromkeys(gone, Presence.CLOSED)))
        return False

    if monitor.rank != 0:
        monitor.tell(0, "ready")
    monitor.wait(all_ready)
    for rank in awaited if monitor.rank == 0 else ():
        monitor.tell(rank, "ready")
