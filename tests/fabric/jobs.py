"""Processes that `connect` on this machine, divided into hosts by their letters."""

import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager

from distops.launcher.rendezvous import free_port

PRELUDE = """
import os, sys, time
import numpy as np
import distops
address, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
say = lambda *words: print(*words, flush=True)
def join(**options):
    return distops.connect(address, rank, size, **{"timeout": 20} | options)
def failure(**options):
    try:
        join(**options)
    except distops.DistopsError as error:
        return f"{type(error).__name__}: {error}"
"""
TOKEN = "a secret of the tests' own"


@contextmanager
def started(source, port, rank, size, host, **variables):
    """A variable that is None is left out."""
    wanted = os.environ | {"DISTOPS_HOST_ID": host, "DISTOPS_TOKEN": TOKEN} | variables
    program = PRELUDE + textwrap.dedent(source)
    with subprocess.Popen(
        [sys.executable, "-c", program, f"127.0.0.1:{port}", str(rank), str(size)],
        env={name: os.fspath(value) for name, value in wanted.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output(process):
    return process.communicate(timeout=60)[0].strip()


def job(hosts, source, codes=None, **variables):
    """Return what each rank has printed."""
    with free_port() as port, ExitStack() as stack:
        ranks = [
            stack.enter_context(started(source, port, rank, len(hosts), host, **variables))
            for rank, host in enumerate(hosts)
        ]
        said = [output(each) for each in ranks]
    assert [each.returncode for each in ranks] == (codes or [0] * len(hosts)), said
    return said


def listening(pid):
    """Return the address and port of each TCP socket on which a process listens."""
    listing = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    ends = (line.split()[3].rpartition(":") for line in listing if f"pid={pid}," in line)
    return sorted((ip, int(port)) for ip, _, port in ends)
