"""PyTorch's default rendezvous, env://, for launchers that do not set its variables.

PyTorch makes a store before it asks the backend, so the backend cannot do without one by itself.
"""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlencode, urlparse

import torch.distributed as dist

from distops import job
from distops.errors import BackendUnavailable
from distops.origin import Origin


class _NoStore(dist.Store):  # type: ignore[misc]
    """Stands in where the launcher brings the ranks together, so that no port is opened."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise BackendUnavailable(
            "this needs PyTorch's store, and the job has none, since the backend 'distops' meets "
            "through the launcher. Set MASTER_ADDR and MASTER_PORT to have one."
        )

    set = get = add = compare_set = delete_key = check = wait = num_keys = _refuse


NO_STORE = _NoStore()


def extend_env_rendezvous() -> None:
    """Complete env:// from the job. Whatever worked without this works as before."""
    # register_rendezvous_handler takes only new schemes, which every script would have to name.
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    standard = handlers["env"]

    def from_job(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        if place := job.launched():
            env, query = os.environ, dict(parse_qsl(urlparse(url).query))
            stated = Origin().torch_variables()
            rank = int(query.get("rank") or stated.get("RANK") or place.rank)
            size = int(query.get("world_size") or stated.get("WORLD_SIZE") or place.size)
            if size == place.size:  # or else a rank has started processes of its own
                if not (env.get("MASTER_ADDR") and env.get("MASTER_PORT")):
                    yield NO_STORE, rank, size
                    return
                url = "env://?" + urlencode(query | {"rank": rank, "world_size": size})
        yield from standard(url, **options)

    handlers["env"] = from_job
