"""Tests on the network namespaces of `benchmarks.hosts.cluster`."""

import os
import shlex
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.hosts.cluster import LINK, HostsUnavailable, cluster
from distops import job, origin

_REASON = "NO_TEST_HOSTS"
# Those by which a rank would know of the plugin's launcher, which has only one host.
_LAUNCHERS_VARIABLES = (
    *job.Job("", 0, 1).environment(),
    *(origin.HYDRA.rank, origin.HYDRA.size),
    *(job.OWN_PORT, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"),
)


def do_without_hosts(reason):
    """CI is where hosts are meant to be covered, as MPI is, so there a skip would hide a gap."""
    (pytest.fail if os.environ.get("REQUIRE_MPI") else pytest.skip)(str(reason))


class OnHosts(NamedTuple):
    """The pytest plugin's wrapper that starts each rank on the host with its letter."""

    letters: str

    @contextmanager
    def __call__(self):
        names = list(dict.fromkeys(self.letters))  # rank 0 is on the first host
        with ExitStack() as stack:
            try:
                hosts = stack.enter_context(cluster(len(names)))
            except HostsUnavailable as reason:
                words = ["/usr/bin/env", f"{_REASON}={reason}"]
            else:
                starts = enumerate(hosts.placed([names.index(each) for each in self.letters]))
                cases = "".join(f'{n}) set -- {shlex.join(it)} "$@";;\n' for n, it in starts)
                forget = f"unset {' '.join(_LAUNCHERS_VARIABLES)}"
                words = ["/bin/sh", "-c", f'case $RANK in\n{cases}esac\n{forget}\nexec "$@"', "sh"]
            yield words


def check_on_hosts():
    """In a rank that `OnHosts` was to start, end the test if there were no hosts to be had."""
    if _REASON in os.environ:
        do_without_hosts(os.environ[_REASON])


def bytes_received():
    """Return what has come to this process's host over its link, by the kernel's count."""
    return int(Path(f"/sys/class/net/{LINK}/statistics/rx_bytes").read_text())
