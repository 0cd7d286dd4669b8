"""Which of PyTorch's backend names mean distops, and making a group when one is asked for."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from distops.torch import joining
from distops.torch.errors import for_torch
from distops.torch.group import NAME, ProcessGroup

_GLOO = "gloo"
_names = {NAME}


def replace_gloo() -> None:
    """From now on "gloo", and no backend at all on a CPU, mean distops.

    Such groups still report the name that the program gave, since libraries choose by it.
    """
    _names.add(_GLOO)


def register() -> None:
    # Libraries put their own tensors on any device that a backend claims.
    has_gpus = torch.cuda.device_count() and find_spec("cupy")
    devices = ["cpu", "cuda"] if has_gpus else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)


def is_ours(backend: str) -> bool:
    """Whether a group with this `backend` argument, such as "cpu:gloo", is made of distops."""
    return set(by_device(backend).values()) <= _names


def check_whole(backend: str) -> None:
    """PyTorch gives a backend that is written in Python the whole group, or none of it."""
    named = set(by_device(backend).values())
    if NAME in named:
        others = " or ".join(sorted(map(repr, named - _names)))
        raise ValueError(
            f"backend is {backend!r}, but distops cannot share a group with another backend. "
            f"Pass {NAME!r}, or make a second group with new_group(backend={others})."
        )
    if named & _names:
        warnings.warn(
            f"distops: replace_gloo() leaves the group {backend!r} to Gloo, since distops cannot "
            "share a group with another backend.",
            RuntimeWarning,
            stacklevel=2,
        )


def by_device(backend: str) -> dict[str, str]:
    if backend == dist.Backend.UNDEFINED and not torch.accelerator.is_available():
        return {"cpu": _GLOO}  # a PyTorch that was built for CUDA would say NCCL
    return dict(dist.BackendConfig(backend).get_device_backend_map())


def _create(group: Any, options: object) -> ProcessGroup:
    """Make the default group or a later one. Only its members call this."""
    members, everyone = list(group.global_ranks_in_group), range(group.group_size)
    default, timeout = dist.group.WORLD, group.timeout.total_seconds()
    try:
        if members and isinstance(default, ProcessGroup) and default._origin:
            default._origin.timeout = timeout
            return ProcessGroup(default._origin.group(members), group.store)
        comm = joining.join(group.store, group.group_rank, members or everyone, timeout)
        if members:
            return ProcessGroup(comm, group.store)
        return ProcessGroup(comm.group(everyone), group.store, origin=comm)
    except Exception as error:
        raise for_torch(error) from None
