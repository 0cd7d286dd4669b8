"""The local kernels. Each tries its native entry; if that declines, it checks and converts."""

import math
import os

from distops import _core
from distops.system.cores import cpu_quota

_MAX_THREADS = 1024


def _threads() -> int:
    text = os.environ.get("DISTOPS_NUM_THREADS", "").strip()
    if not text:
        return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise ValueError(
            f"DISTOPS_NUM_THREADS is {text!r}. Set it to a whole number from 1 to {_MAX_THREADS}."
        )
    return int(text)


_core.set_threads(_threads())
