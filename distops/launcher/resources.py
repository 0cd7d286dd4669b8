"""Each rank's share of the cores, and its number of threads and its place in the job."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

from distops import job
from distops.system.cores import cpu_quota

_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_THREAD_VARIABLES = (*_BLAS_VARIABLES, "DISTOPS_NUM_THREADS")


class Share(NamedTuple):
    cores: list[int]  # empty for a rank that is not pinned
    variables: dict[str, str]


class Place(NamedTuple):
    """What the subreaper needs to start a process."""

    address: str  # of its liveness socket
    variables: dict[str, str]
    cores: list[int]


def of_job(size: int, environment: Mapping[str, str] = {}) -> list[Place]:
    """Return the places of a new job on this host, whose ranks get `environment` added."""
    return of_host(job.Job(job.new_nonce(), 0, size), environment)


def of_host(member: job.Job, environment: Mapping[str, str]) -> list[Place]:
    """Return the places of all the ranks that one launcher starts along with `member`."""
    local = _local_shares(len(member.near), environment)
    return [_place(member._replace(rank=rank), n, local[n]) for n, rank in enumerate(member.near)]


def of_rank(member: job.Job, local_rank: int, local_size: int) -> Place:
    """Return the place of one rank of a job that may have other hosts."""
    return _place(member, local_rank, _local_shares(local_size, {})[local_rank])


def _local_shares(size: int, environment: Mapping[str, str]) -> list[Share]:
    return shares(size, usable_cores(), {**os.environ, **environment}, cpu_quota())


def _place(member: job.Job, local_rank: int, share: Share) -> Place:
    usual = {"RANK": member.rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": member.size}
    variables = member.environment() | share.variables | {k: str(n) for k, n in usual.items()}
    return Place(member.liveness_socket(member.rank), variables, share.cores)


def usable_cores() -> list[int]:
    """Return the cores that this process may use, with those of one physical core together."""
    return sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))


def _first_sibling(core: int) -> int:
    try:
        with open(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list") as siblings:
            return int(siblings.read().replace("-", ",").split(",")[0])
    except OSError:  # some containers hide the topology
        return core


def shares(
    size: int, cores: list[int], environment: Mapping[str, str], quota: float = math.inf
) -> list[Share]:
    """Divide `cores` equally, since a job runs at the pace of its slowest rank.

    `quota` is the cores' worth of time that the job may use. Threads beyond it would be throttled.
    """
    width = len(cores) // size
    chosen = {name: environment[name] for name in _THREAD_VARIABLES if environment.get(name)}
    # The BLAS libraries fall back on OMP_NUM_THREADS, so their own variables would override it.
    implied = _BLAS_VARIABLES if "OMP_NUM_THREADS" in chosen else ()
    unset = [name for name in _THREAD_VARIABLES if name not in chosen and name not in implied]
    variables = dict.fromkeys(unset, str(max(int(min(width, quota / size)), 1)))
    if any(count.isdecimal() and int(count) > width for count in chosen.values()):
        width = 0  # pinning would crowd the threads that the user asked for
    return [Share(cores[rank * width : (rank + 1) * width], variables) for rank in range(size)]
