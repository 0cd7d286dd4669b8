"""Each rank's share of the cores, and its number of threads."""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_THREAD_VARIABLES = (*_BLAS_VARIABLES, "DISTOPS_NUM_THREADS")


class Share(NamedTuple):
    cores: list[int]  # empty for a rank that is not pinned
    variables: dict[str, str]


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
