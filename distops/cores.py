"""How much processor a process may use."""

import math
from functools import cache
from pathlib import Path


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """Return the cores' worth of time that the process's cgroups allow, or infinity."""
    limits = [math.inf]
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # cgroup v2
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = controllers, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / ancestor
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    limits.append(int(quota) / int(period))
    return min(limits)


def _read(path: Path) -> str:
    """A level of the hierarchy that sets no limit has no file."""
    return path.read_text() if path.exists() else ""
