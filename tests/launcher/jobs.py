"""Running the `distops` command, and watching its processes."""

import subprocess
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "distops"]


def distops(*args, **options):
    return subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=60, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_all_end(pids, seconds=10):
    deadline = time.monotonic() + seconds
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pids
    assert not list(filter(is_running, pids))
