"""Finding the mpiexec at hand, and saying the same thing in each MPI's dialect."""

import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from distops import mpi4py_alias, mpi_choice
from distops.errors import BackendUnavailable

OPEN_MPI, INTEL_MPI, MPICH = "Open MPI", "Intel MPI", "MPICH"

_VERSION_SECONDS = 20
# Each host's ranks have their own of these.
_OF_A_LOGIN = ("HOSTNAME", "DISPLAY", "PWD", "SSH_")
_OF_A_SLURM_NODE = ("SLURM", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# What `mpiexec --version` prints. MVAPICH and others that ship Hydra pass for MPICH.
_BANNERS = {
    OPEN_MPI: r"\((?:Open MPI|OpenRTE)\) (\d\S*)",
    INTEL_MPI: r"Intel\(R\) MPI.*?Version (\d\S*)",
    MPICH: r"HYDRA.*?Version:\s*(\d\S*)",
}


class Mpiexec(NamedTuple):
    path: str
    vendor: str
    version: str

    def command(
        self, size: int, hosts: Mapping[str, int] | None = None
    ) -> tuple[list[str], dict[str, str]]:
        words, variables = [self.path, "-n", str(size)], {}
        if self.vendor == OPEN_MPI:
            words += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        elif self.vendor == INTEL_MPI:
            path = [os.path.dirname(self.path), os.environ.get("PATH", os.defpath)]
            variables = {"I_MPI_PIN": "0", "PATH": os.pathsep.join(path)}  # to find its proxies
        if hosts and self.vendor == INTEL_MPI:  # its list takes no counts, but may repeat a name
            each = math.gcd(*hosts.values())
            names = [name for name, count in hosts.items() for _ in range(count // each)]
            words += ["-ppn", str(each), "-hosts", ",".join(names)]
        elif hosts:
            slots = ",".join(f"{name}:{count}" for name, count in hosts.items())
            words += ["--host" if self.vendor == OPEN_MPI else "-hosts", slots]
        return words, variables

    def exporting(self, added: Iterable[str]) -> list[str]:
        """Return the options that carry this process's variables, and `added`, to other hosts."""
        local = _OF_A_LOGIN + _OF_A_SLURM_NODE * ("SLURM_JOB_ID" in os.environ)
        own = mpi4py_alias.environment_for(os.environ, with_alias=False)
        names = sorted({*added, *(name for name in own if not name.startswith(local))})
        if self.vendor != OPEN_MPI:
            return ["-genvlist", ",".join(names)]
        wanted = [n for n in names if n.isidentifier() and not n.startswith(("OMPI_", "PMIX_"))]
        return [word for name in wanted for word in ("-x", name)]


def command(size: int, hosts: Mapping[str, int] | None = None) -> tuple[list[str], dict[str, str]]:
    """Return the words that start `size` unpinned ranks of a program, and variables to add.

    `hosts` gives each host's number of ranks. Root may run them, and they may outnumber the cores.
    """
    return find().command(size, hosts)


def find() -> Mpiexec:
    if (path := mpi_choice.mpiexec()) is None:
        raise BackendUnavailable(
            f"there is no mpiexec beside {sys.executable} or on PATH. Put your MPI's on PATH, or "
            f"run `{sys.executable} -m pip install 'distops[mpich]'`."
        )
    return _identify(os.path.abspath(path))


def _identify(path: str) -> Mpiexec:
    cure = "Put the mpiexec of MPICH, Open MPI or Intel MPI first on PATH"
    try:
        asked = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_VERSION_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailable(f"{path} does not run ({error}). {cure}.") from None
    for vendor, banner in _BANNERS.items():
        if match := re.search(banner, asked.stdout, re.DOTALL):
            return Mpiexec(path, vendor, match[1])
    said = asked.stdout.strip().partition("\n")[0]
    raise BackendUnavailable(
        f"{path} is of no MPI that distops knows: its version is {said!r}. {cure}, or start the "
        "job with this one yourself."
    )
