"""Where a rank's GPU is, and whether NCCL can join a set of them."""

import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

from distops import cuda
from distops.errors import name_ranks
from distops.system.host import boot_id

_SHARING_SINCE = 23003  # the first NCCL that reads NCCL_MULTI_RANK_GPU_ENABLE


class Site(NamedTuple):
    device: int  # as this rank numbers it
    bus: str
    host: str  # as NCCL tells hosts apart
    has_nccl: bool
    may_share: bool

    @classmethod
    def of(cls, device: int) -> "Site":
        nccl = cuda.load_nccl()
        return cls(
            device,
            cuda.load().cuda.Device(device).pci_bus_id,
            os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot_id()}",
            nccl is not None,
            nccl is not None
            and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
            and nccl.get_version() >= _SHARING_SINCE,
        )


def obstacle(sites: Mapping[int, Site]) -> str | None:
    """Return why NCCL cannot join these ranks, and the cure, or None if it can."""
    if lacking := [rank for rank, site in sites.items() if not site.has_nccl]:
        return (
            f"NCCL is missing on {name_ranks(lacking)}, so GPU arrays go through host memory, "
            f"which is slower and waits for the stream. {cuda.INSTALL}"
        )
    ranks_by_gpu: dict[tuple[str, str], list[int]] = {}
    for rank, site in sorted(sites.items()):
        ranks_by_gpu.setdefault((site.host, site.bus), []).append(rank)
    for ranks in ranks_by_gpu.values():
        if len(ranks) > 1 and not all(site.may_share for site in sites.values()):
            site = sites[ranks[0]]
            return (
                f"{name_ranks(ranks)} share GPU {site.device} (PCI {site.bus}), which NCCL "
                "refuses, so GPU arrays go through host memory, which is slower and waits for the "
                "stream. Give each rank its own: cupy.cuda.Device(comm.device_index).use(), or "
                "torch.cuda.set_device(comm.device_index)."
            )
    return None
