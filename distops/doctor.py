"""`distops doctor`: whether jobs can run here, and if not, the cure."""

import argparse
import math
import os
import platform
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module, metadata
from typing import Any, NamedTuple

import distops
from distops import cuda, job
from distops.launcher import mpiexec
from distops.system.cores import cpu_quota

_REQUIRED = ("numpy", "ml_dtypes", "cloudpickle")
_OPTIONAL = {
    "mpi4py": "jobs under mpiexec",
    "pytest": "the test harness",
    "torch": "tensors and the PyTorch backend",
    "onnx": "Network.from_onnx",
    "matplotlib": "bench --plot",
}
_TRIAL_SECONDS = 30
_GPU_TRIAL_SECONDS = 120  # the first use of a GPU compiles kernels
_QUOTED_LINES = 8
_TRIAL_LENGTHS = (1, 1_000, 1_000_003)  # small, middle and large calls take different routes

_Move = Callable[[Any], Any]


class Finding(NamedTuple):
    subject: str
    text: str
    ok: bool = True


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="distops doctor",
        description="Show what is installed and which transport a job would use, and try a job of "
        "two ranks. If something is wrong, give the cure and exit with 1.",
    ).parse_args(argv)
    healthy = True
    for check in (
        _installation,
        _host,
        _trial,
        _fabric,
        _mpi,
        _gpus,
    ):  # each needs the earlier to be well
        for subject, text, ok in check():
            print(f"{subject:12} {'' if ok else 'PROBLEM: '}{text}", flush=True)
            healthy &= ok
        if not healthy:
            print("Mend what is marked PROBLEM, and run `distops doctor` again.")
            return 1
    print("No problems found.")
    return 0


def _installation() -> Iterator[Finding]:
    yield Finding("distops", f"{distops.__version__} in {os.path.dirname(distops.__file__)}")
    yield Finding("python", f"{platform.python_version()} at {sys.executable}")
    for name in _REQUIRED:
        try:
            yield Finding(name, import_module(name).__version__)
        except Exception as error:  # a broken package can raise anything
            cure = f"{sys.executable} -m pip install --force-reinstall {name}"
            yield Finding(name, f"it does not load ({error}). Run `{cure}`.", ok=False)
            return  # what depends on it would only echo the fault
    try:
        from distops import _core
    except ImportError as error:
        cure = "Install distops again with this Python; in a checkout, run `make clean build`."
        yield Finding("core", f"it does not load ({error}). {cure}", ok=False)
    else:
        yield Finding("core", f"{platform.machine()}, using its {_core.instruction_set()} loops")
    for name, purpose in _OPTIONAL.items():
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            version = "not installed"
        yield Finding(name, f"{version} (optional, for {purpose})")


def _host() -> Iterator[Finding]:
    quota = "" if cpu_quota() == math.inf else f", with a cgroup quota of {cpu_quota():g}"
    yield Finding("cores", f"{len(os.sched_getaffinity(0))} usable{quota}")
    for name in sorted(os.environ):
        if name.startswith("DISTOPS_"):
            value = "(a secret)" if name == "DISTOPS_TOKEN" else os.environ[name]
            yield Finding("setting", f"{name}={value}")
    try:
        job.joinable()
    except (distops.BackendUnavailable, ValueError) as error:
        yield Finding("launcher", f"{error} If no launcher set that, unset it.", ok=False)
    else:
        if text := job.made_by_variables():
            yield Finding("launcher", text)


def _is_mpi_asked_for() -> bool:
    return os.environ.get("DISTOPS_TRANSPORT") == "mpi"


def _trial() -> Iterator[Finding]:
    if _is_mpi_asked_for():
        reason = "DISTOPS_TRANSPORT asks for it. Start jobs with `distops run --mpi`"
        yield Finding("transport", f"mpi, because {reason}")
        return
    start = time.monotonic()
    try:
        transport, _ = distops.spawn(_try_collectives, 2, timeout=_TRIAL_SECONDS)
    except TimeoutError as error:
        cure = "Look for other processes that use up this host's cores or memory."
        yield Finding("trial", f"{error}. {cure}", ok=False)
    except (distops.DistopsError, OSError) as error:
        # A traceback ends with the rank's own error, and ours carry their cures.
        yield Finding("trial", str(error).splitlines()[-1], ok=False)
    else:
        asked = os.environ.get("DISTOPS_TRANSPORT") == transport
        reason = "DISTOPS_TRANSPORT asks for it" if asked else "it is the fastest there"
        yield Finding("transport", f"{transport} (shared memory, on one host), because {reason}")
        seconds = time.monotonic() - start
        yield Finding("trial", f"2 ranks started, got the right sums and ended in {seconds:.2f} s")


def _fabric() -> Iterator[Finding]:
    """Only a job of several hosts needs it, so lacking it is no problem."""
    from distops.transport.fabric import library

    try:
        yield Finding("fabric", f"hosts can join without mpiexec, through {library.path()}")
    except distops.BackendUnavailable as error:
        yield Finding("fabric", f"unavailable: {error}")


def _mpi() -> Iterator[Finding]:
    """Lacking MPI is a problem only if it is asked for. Having two that do not match always is."""
    from distops.transport.mpi import library  # imports NumPy

    try:
        vendor = library.vendor()
        yield Finding("mpi", f"mpi4py loads {vendor}")
        launcher = mpiexec.find()
    except distops.BackendUnavailable as error:
        yield Finding("mpi", f"unavailable: {error}", ok=not _is_mpi_asked_for())
        return
    found = f"{launcher.vendor} {launcher.version} at {launcher.path}"
    # The others speak one protocol, so Hydra starts them all.
    if (vendor == mpiexec.OPEN_MPI) != (launcher.vendor == mpiexec.OPEN_MPI):
        cure = (
            f"Keep one MPI in this environment and first on PATH, or set MPI4PY_LIBMPI to the "
            f"libmpi.so of {launcher.vendor}."
        )
        yield Finding("mpiexec", f"{found}, which cannot start {vendor}. {cure}", ok=False)
        return
    yield Finding("mpiexec", f"{found}, which matches the library")
    yield _mpi_trial()


def _mpi_trial() -> Finding:
    launch = [sys.executable, "-m", "distops", "run", "--mpi", "-n", "2"]
    done = subprocess.run(
        [*launch, "--timeout", str(_TRIAL_SECONDS), "-m", __name__],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        last = "".join(f"\n    {line}" for line in done.stderr.splitlines()[-_QUOTED_LINES:])
        return Finding("mpi trial", f"`distops run --mpi` failed. It ended with:{last}", ok=False)
    chosen = done.stdout.split()[-1]
    across = {"shm": "are refused", "mpi": "use mpi"}.get(
        os.environ.get("DISTOPS_TRANSPORT", ""), "use mpi or shm+mpi"
    )
    return Finding(
        "mpi trial",
        f"2 ranks got the right sums over MPI. Under mpiexec one host uses {chosen}; "
        f"several {across}",
    )


def _gpus() -> Iterator[Finding]:
    """Lacking a GPU or NCCL is no problem. Having a GPU on which a job fails is."""
    try:
        cupy = cuda.load("using GPUs")
    except distops.BackendUnavailable as error:
        yield Finding("gpu", f"unavailable: {error}")
        return
    runtime = cupy.cuda.runtime
    built, driver = map(
        cuda.version_text, (runtime.runtimeGetVersion(), runtime.driverGetVersion())
    )
    yield Finding("cupy", f"{cupy.__version__} for CUDA {built}; the driver takes CUDA {driver}")
    for index in range(cuda.device_count()):
        gpu = runtime.getDeviceProperties(index)
        model = f"{gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}"
        yield Finding(f"gpu {index}", f"{model}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB")
    if nccl := cuda.load_nccl():
        major, rest = divmod(nccl.get_version(), 10_000)
        yield Finding("nccl", f"{major}.{rest // 100}.{rest % 100}")
    else:
        yield Finding("nccl", f"unavailable: its library does not load. {cuda.INSTALL}")
    yield from _gpu_trial()


def _gpu_trial() -> Iterator[Finding]:
    try:
        by_rank = distops.spawn(_try_gpu_collectives, 2, timeout=_GPU_TRIAL_SECONDS)
    except distops.DistopsError as error:
        last = "".join(f"\n    {line}" for line in str(error).splitlines()[-_QUOTED_LINES:])
        cure = "NCCL_DEBUG=WARN makes NCCL give its reasons."
        yield Finding("gpu trial", f"2 ranks failed. {cure} It ended with:{last}", ok=False)
        return
    reasons = [reason for reasons in by_rank for reason in reasons]
    route = f"staged: {reasons[0]}" if reasons else "nccl, because it loads and takes both ranks"
    yield Finding("gpu route", route)
    yield Finding("gpu trial", "2 ranks got the right sums and maxima of GPU arrays")


def _try_gpu_collectives(comm: "distops.Communicator") -> list[str]:
    """Return the reasons that the communicator gave for not using NCCL."""
    cupy = cuda.load()
    cupy.cuda.Device(comm.device_index).use()
    with warnings.catch_warnings(record=True, action="always") as caught:
        _try_collectives(comm, cupy.asarray, cuda.to_host)
    texts = (str(warning.message) for warning in caught)
    return [text.removeprefix("distops: ") for text in texts if text.startswith("distops: ")]


def _be_a_rank_of_the_mpi_trial() -> None:
    for transport in ("mpi", "auto"):
        with distops.init(transport) as comm:
            chosen = _try_collectives(comm)
    print(chosen)


def _try_collectives(
    comm: "distops.Communicator", put: _Move = lambda x: x, get: _Move = lambda x: x
) -> str:
    import numpy as np  # not at the top, since NumPy may be what is broken

    for length in _TRIAL_LENGTHS:
        inputs = np.random.default_rng(0).random((2, length))
        # On a GPU a sum is NCCL's, and a maximum needs a kernel of ours to compile.
        for op, expected in (("sum", inputs.sum(axis=0)), ("max", inputs.max(axis=0))):
            if not np.array_equal(get(comm.allreduce(put(inputs[comm.rank]), op)), expected):
                raise distops.DistopsError(
                    f"an allreduce of {length} floats gave a wrong {op}. Do not use this build: "
                    "install distops again, without compiler flags of your own."
                )
    return comm.transport


if __name__ == "__main__":
    _be_a_rank_of_the_mpi_trial()
