"""PyTorch's default rendezvous, env://, in jobs of our launcher and of MPI's.

PyTorch makes a store before it asks the backend, so the backend cannot choose one by itself.
"""

import itertools
import os
import socket
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlparse

import torch.distributed as dist

from distops import job
from distops.comm import world
from distops.errors import in_call
from distops.origin import Origin
from distops.torch import stores
from distops.torch.errors import for_torch

_stores: dict[int, Any] = {}  # by process, since a forked child is no part of its parent's
_uses = itertools.count()


def extend_env_rendezvous() -> None:
    """Complete env:// from the job, and open no port that the user has not asked for."""
    # register_rendezvous_handler takes only new schemes, which every script would have to name.
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    standard = handlers["env"]

    def from_job(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        if place := job.launched():
            query, stated = dict(parse_qsl(urlparse(url).query)), Origin().torch_variables()
            rank = int(query.get("rank") or stated.get("RANK") or place.rank)
            size = int(query.get("world_size") or stated.get("WORLD_SIZE") or place.size)
            if size == place.size:  # or else a rank has started processes of its own
                can_join = size == 1 or Origin().rank_pid() == os.getpid()
                if can_join and not _has_users_address():
                    timeout = options.get("timeout", dist.default_pg_timeout).total_seconds()
                    yield _empty_store(place, rank, timeout), rank, size
                    return
                url = "env://?" + urlencode(query | {"rank": rank, "world_size": size})
        yield from standard(url, **options)

    handlers["env"] = from_job


def is_the_jobs(store: Any) -> bool:
    """Tell whether `store` came from the job, all of whose ranks then share it."""
    return store._underlying_non_prefix_store is _stores.get(os.getpid())


def _has_users_address() -> bool:
    """The port decides, since nobody outside the job knows one that the launcher chose."""
    address, port, ours = map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT", job.OWN_PORT))
    return bool(address and port) and port != ours


def _empty_store(place: job.Job, rank: int, timeout: float) -> Any:
    if os.getpid() not in _stores:
        # Under a bare mpiexec, MASTER_ADDR may be that of a job around this one.
        address = os.environ.get("MASTER_ADDR") if place.has_liveness_sockets else None
        try:
            with world.join_apart(timeout) as comm:
                _stores[os.getpid()] = stores.create(comm, address or socket.gethostname())
        except Exception as error:
            raise for_torch(in_call(error, "init_process_group", rank)) from None
    # After a destroy, PyTorch names groups as before, and Gloo would read its old addresses.
    return dist.PrefixStore(str(next(_uses)), _stores[os.getpid()])
