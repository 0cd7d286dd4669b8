"""Running a job and finding what it leaves behind."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

DISTOPS_RUN = (sys.executable, "-m", "distops", "run")

_ROOT = Path(__file__).resolve().parents[2]
_SHARED_MEMORY = Path("/dev/shm")
_OTHERS_FILES_SECONDS = 5  # other programs' files come and go; a job's leftovers stay


class Outcome(NamedTuple):
    code: int | None  # None if it hung
    stdout: str
    stderr: str
    orphans: list[int]
    files: list[str]


def execute(command: Sequence[str], limit: float) -> Outcome:
    """Run `command` for at most `limit` seconds, and kill what outlives it.

    An empty folder is its home, temporary and working directory. The last marks its processes.
    """
    # Files, not pipes, which an orphan would hold open.
    with TemporaryDirectory() as name, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        folder = Path(name).resolve()
        env = os.environ | {"PYTHONPATH": str(_ROOT), "TMPDIR": name, "HOME": name}
        shared_before = _shared_files()
        job = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                job.wait(limit)
        finally:
            code, left = job.poll(), _processes_in(folder)
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.wait()
        files = [*folder.iterdir(), *_lasting(_shared_files() - shared_before)]
        out.seek(0)
        err.seek(0)
        orphans = [] if code is None else left
        return Outcome(code, out.read(), err.read(), orphans, sorted(map(str, files)))


def _processes_in(folder: Path) -> list[int]:
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has ended, or is another user's
            if os.readlink(f"/proc/{pid}/cwd") == str(folder):
                found.append(int(pid))
    return found


def _shared_files() -> set[Path]:
    """These jobs use no MPI, so MPICH's files, which it leaves after an abort, are another's."""
    return {file for file in _SHARED_MEMORY.iterdir() if not file.name.startswith("mpich_")}


def _lasting(files: set[Path]) -> set[Path]:
    deadline = time.monotonic() + _OTHERS_FILES_SECONDS
    while (files := set(filter(Path.exists, files))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return files
