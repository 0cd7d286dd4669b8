"""How much more memory a process may use."""

import re

from distops.system import cgroups

# By cgroup version: the limit, the use, and the lines of memory.stat for file cache that can go.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
    2: ("memory.max", "memory.current", "(?:in)?active_file"),
}


def available_bytes(root: cgroups.Root = "/") -> int:
    """Return what the host and the process's cgroups can still give, without swapping."""
    rooms = [1024 * _total(cgroups.read(root, "proc/meminfo"), "MemAvailable:")]
    for version, folder in cgroups.levels("memory", root):
        limit_file, use_file, cache_lines = _NAMES[version]
        if (limit := cgroups.read(folder, limit_file).strip()).isdigit():
            cache = _total(cgroups.read(folder, "memory.stat"), cache_lines)
            rooms.append(int(limit) - int(cgroups.read(folder, use_file)) + cache)
    return max(min(rooms), 0)


def _total(text: str, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", text, re.MULTILINE)))
