"""Finding where a job's ranks are, and giving them the transport that suits."""

import marshal
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from distops import job
from distops._core import digest
from distops.errors import BackendUnavailable, CollectiveTimeout, PeerLostError
from distops.system import host
from distops.transport import failures
from distops.transport.contract import LeftAmong, none_left
from distops.transport.hosts.control import Control
from distops.transport.hosts.monitor import Monitor
from distops.transport.hosts.transport import MultiHost, Places, neighbours_in, numbered
from distops.transport.shm.bootstrap import Bootstrap, agree_on_settings
from distops.transport.shm.transport import SharedMemory
from distops.waits import watch

# Up to here the hosts' first ranks exchange directly. Beyond, halving takes fewer messages.
FEW_HOSTS = 8


def join(
    control: Control,
    key: str,
    transport: str,
    timeout: float,
    exact_order: bool,
    left_among: LeftAmong = none_left,
) -> MultiHost | SharedMemory:
    """Return a transport of all the control's ranks. `key` is equal on them, and used once."""
    machine, place = (f"{digest(name.encode()):x}" for name in (host.boot_id(), host.identity()))
    own = marshal.dumps((job.new_nonce(), machine, place, watch.address()), 2)
    monitor = Monitor(control, key, range(control.size), timeout)
    try:
        gather = partial(monitor.gather, left_among=left_among)
        notes = agree_on_settings(gather, transport, exact_order, own)
        watch.note_all_have_come()
        nonces, machines, places, addresses = zip(*map(marshal.loads, notes), strict=True)
        control.meet(addresses, [each != place for each in places])
        ranks_by_host = Counter(places)
        job.check_ranks_on_host(max(ranks_by_host.values()))
        if (count := len(ranks_by_host)) > 1 and transport == "shm":
            raise BackendUnavailable(
                f"transport is 'shm', but the job has {count} hosts. Use 'auto'."
            )
        oversubscribed = machines.count(machine) > (os.cpu_count() or 1)
        choice = _Choice(nonces[0], transport == "mpi", exact_order, oversubscribed)
        return choice.make(monitor, places)
    except BaseException:
        monitor.close()
        raise


class _Choice(NamedTuple):
    """What holds for a job's transport, and for those of all its groups."""

    nonce: str
    is_always_flat: bool
    exact_order: bool
    oversubscribed: bool

    def make(self, monitor: Monitor, places: Places) -> MultiHost | SharedMemory:
        key, count = f"{self.nonce}/{monitor.key}", len(set(places))
        if count == 1 and not self.is_always_flat:
            shared = self._join_host(monitor, key, places)
            monitor.says_goodbye = False
            monitor.close()
            return shared
        monitor.choose_neighbours(numbered(places))
        # Between a few lone ranks the rank order costs nothing.
        is_flat = self.is_always_flat or self.exact_order or count == monitor.size <= FEW_HOSTS
        local = (
            None if is_flat else self._join_host(monitor, f"{key}/{places[monitor.rank]}", places)
        )
        return MultiHost(monitor, key, places, local, self, FEW_HOSTS)

    def _join_host(self, monitor: Monitor, key: str, places: Places) -> SharedMemory:
        ranks = neighbours_in(places, monitor.rank)

        def gone(asked: Iterable[int]) -> list[int]:
            return [rank for rank in asked if monitor.presence(ranks[rank]) is not None]

        bootstrap = Bootstrap(key, ranks.index(monitor.rank), len(ranks), monitor.timeout, gone)
        try:
            return SharedMemory.join(bootstrap, oversubscribed=self.oversubscribed)
        except (PeerLostError, CollectiveTimeout) as error:
            monitor.control.collect()
            monitor.check()  # some may have left only because of an earlier failure
            monitor.fail(cause := failures.no_group(error, ranks, monitor.timeout))
            raise cause from None
