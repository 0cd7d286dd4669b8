"""How much processor a process may use."""

import math
import os
from functools import cache


@cache
def cpu_quota(root: str | os.PathLike[str] = "/") -> float:
    """Return the cores' worth of time that the process's cgroups allow, or infinity."""
    limits = [math.inf]
    for line in _read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # cgroup v2
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = controllers, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        levels = path.split("/")
        for depth in range(len(levels)):
            folder = os.path.join(root, "sys/fs/cgroup", mount, *levels[: depth + 1])
            match " ".join(_read(folder, name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    limits.append(int(quota) / int(period))
    return min(limits)


def _read(folder: str | os.PathLike[str], name: str) -> str:
    """A level of the hierarchy that sets no limit has no file."""
    try:
        with open(os.path.join(folder, name)) as file:
            return file.read()
    except OSError:
        return ""
