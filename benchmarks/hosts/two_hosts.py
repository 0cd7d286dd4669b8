"""The names that `cluster` had, until the tests of MPI and the launchers use its own."""

from benchmarks.hosts.cluster import HostsUnavailable, address
from benchmarks.hosts.cluster import cluster as two_hosts

__all__ = ["ADDRESSES", "HostsUnavailable", "two_hosts"]

ADDRESSES = address(0), address(1)
