"""What an MPI library assumes of its host, and what it leaves there if it is not finalised."""

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from distops import mpi_choice

# Or UCX, which MPICH loads, takes SIGHUP and the signals of faulthandler from the program.
_WITHOUT_HANDLERS = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": ""}
# Each turns off a library's copies between processes: MPICH's, Open MPI's and libfabric's.
_WITHOUT_READS = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "OMPI_MCA_smsc": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "FI_SHM_DISABLE_CMA": "1",
}
# Slurm's pmi2 may reject the address that MPICH has from UCX, and takes the one from libfabric.
_WITHOUT_UCX = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
_INTEL_FILE = re.compile(
    rb"value=(%s(?:[0-9A-F]{2})+)" % b"/dev/shm/Intel_MPI_".hex().upper().encode()
)


def needed_variables() -> dict[str, str]:
    """Return the variables to add before MPI is loaded. Those that the user has set are kept."""
    needed = _WITHOUT_HANDLERS | ({} if _may_read_processes() else _WITHOUT_READS)
    if another := mpi_choice.variables():
        needed |= another
    elif _spans_nodes_by_pmi2() and _has_mpich_wheel():
        needed |= _WITHOUT_UCX
    return {name: value for name, value in needed.items() if name not in os.environ}


def _spans_nodes_by_pmi2() -> bool:
    return "PMI_JOBID" in os.environ and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"


def _has_mpich_wheel() -> bool:
    """Tell whether mpi4py will load it. A site's MPICH may have been built without libfabric."""
    files = (os.path.join(sys.prefix, "lib", name) for name in ("libmpi.so.12", "mpich/libfabric"))
    return "MPI4PY_LIBMPI" not in os.environ and all(map(os.path.exists, files))


def _may_read_processes() -> bool:
    """Containers refuse process_vm_readv, which MPICH learns only from its first large message."""
    byte = ctypes.create_string_buffer(1)
    span = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(ctypes.CDLL(None).process_vm_readv(os.getpid(), span, one, span, one, flags) == 1)


def files_named_in(pmi: bytes) -> set[str]:
    """Return patterns for the job's files in /dev/shm that a message to or from Hydra gives away.

    Intel MPI sends their names. MPICH makes its own from the FNV-1a hash of the job's name.
    """
    intel = (os.fsdecode(bytes.fromhex(name.decode())) for name in _INTEL_FILE.findall(pmi))
    patterns = {glob.escape(name) for name in intel if name.count("/") == 3}
    if match := re.match(rb"cmd=my_kvsname .*kvsname=(\S+)", pmi):
        digest = 0x811C9DC5
        for byte in match[1]:
            digest = (digest ^ byte) * 0x01000193 % 2**32
        patterns.add(f"/dev/shm/mpich_*_{digest:x}_*")
    return patterns


def remove(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in glob.glob(pattern):
            with suppress(OSError):  # the host's other ranks do the same
                os.unlink(path)
