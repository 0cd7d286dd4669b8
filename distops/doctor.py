"""`distops doctor`: whether jobs can run here, and if not, the cure."""

import argparse
import math
import os
import platform
import sys
import time
from collections.abc import Iterator
from importlib import import_module, metadata
from typing import NamedTuple

import distops
from distops import job
from distops.cores import cpu_quota

_REQUIRED = ("numpy", "ml_dtypes", "cloudpickle")
_OPTIONAL = {"pytest": "the test harness", "torch": "tensors", "matplotlib": "bench --plot"}
_TRIAL_SECONDS = 30
_TRIAL_LENGTHS = (1, 1_000, 1_000_003)  # small, middle and large calls take different routes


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
    for check in (_installation, _host, _trial):  # each needs those before it to be well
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
            yield Finding("setting", f"{name}={os.environ[name]}")
    try:
        job.current()
    except distops.BackendUnavailable as error:
        yield Finding("launcher", f"{error} If no launcher set that, unset it.", ok=False)


def _trial() -> Iterator[Finding]:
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
        reason = "DISTOPS_TRANSPORT asks for it" if asked else "it is the only one that distops has"
        yield Finding("transport", f"{transport} (shared memory, on one host), because {reason}")
        seconds = time.monotonic() - start
        yield Finding("trial", f"2 ranks started, got the right sums and ended in {seconds:.2f} s")


def _try_collectives(comm: "distops.Communicator") -> str:
    import numpy as np  # not at the top, since NumPy may be what is broken

    for length in _TRIAL_LENGTHS:
        first, second = inputs = np.random.default_rng(0).random((2, length))
        if not np.array_equal(comm.allreduce(inputs[comm.rank]), first + second):
            raise distops.DistopsError(
                f"an allreduce of {length} floats gave a wrong sum. Do not use this build: install "
                "distops again, without compiler flags of your own."
            )
    return comm.transport
