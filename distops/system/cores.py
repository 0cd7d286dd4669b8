"""How much processor a process may use."""

import math
from functools import cache

from distops.system import cgroups

_QUOTA_FILES = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}


@cache
def cpu_quota(root: cgroups.Root = "/") -> float:
    """Return the cores' worth of time that the process's cgroups allow, or infinity."""
    limits = [math.inf]
    for version, folder in cgroups.levels("cpu", root):
        match " ".join(cgroups.read(folder, name) for name in _QUOTA_FILES[version]).split():
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) / int(period))
    return min(limits)
