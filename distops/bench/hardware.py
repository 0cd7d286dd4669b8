"""The machine that figures come from."""

import os
import platform
import re
from pathlib import Path


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def describe(ranks: int, cores: int) -> str:
    """Return one line about a job's hardware, which says so if ranks must share cores."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)  # ARM has no such line
    processor = f"{model[1]} ({platform.machine()})" if model else platform.machine()
    crowding = ", more ranks than cores" if ranks > cores else ""
    return f"ranks: {ranks}, cores: {cores}{crowding}, processor: {processor}"
