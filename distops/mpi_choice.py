"""Which MPI a job uses. The extra `fabric` brings MPICH's wheel, which is not to displace another.

The wheel lies beside Python, where mpi4py and our launcher look first. So unless it was asked for
by name, it gives way to an mpiexec on PATH, and to the library that mpi4py would find without it.
"""

import os
import shutil
import sys
from contextlib import suppress

from distops import ancestors

_ON_THE_SYSTEMS_PATH = "libmpi.so:libmpi.so.12:libmpi.so.40"


def mpiexec() -> str | None:
    beside = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    return _preferred_to_wheel() or beside or shutil.which("mpiexec")


def variables() -> dict[str, str]:
    """Return what makes mpi4py load the library that goes with this process's launcher."""
    if not _preferred_to_wheel() or any(map(_is_the_wheels, ancestors.lineage()[1:])):
        return {}
    return {"MPI4PY_LIBMPI": _ON_THE_SYSTEMS_PATH}


def _preferred_to_wheel() -> str | None:
    folders = [each for each in os.get_exec_path() if os.path.realpath(each) != _own_folder()]
    if (other := shutil.which("mpiexec", path=os.pathsep.join(folders))) is None:
        return None
    from importlib import metadata  # slow to import

    with suppress(metadata.PackageNotFoundError):
        if metadata.distribution("mpich").read_text("REQUESTED") is None:
            return other
    return None


def _is_the_wheels(process: ancestors.Process) -> bool:
    with suppress(OSError):
        folder, name = os.path.split(os.readlink(f"/proc/{process.pid}/exe"))
        return folder == _own_folder() and name.startswith(("hydra", "mpiexec", "mpirun"))
    return False


def _own_folder() -> str:
    return os.path.realpath(os.path.join(sys.prefix, "bin"))
