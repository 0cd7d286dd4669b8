"""Every test that takes `comm` runs on shared memory, over MPI, and on two placements of hosts.

Ids say which: `-k shm`, `-k mpi-2ranks`, `-k hosts-abab`. The letters are each rank's host.

MPI polls, so more ranks than cores are slow, and those passes choose among the sizes in a test's
`ranks` mark. Several sizes mean that the test holds for any, and it gets 4 ranks on hosts.
"""

from typing import NamedTuple

import pytest

import distops

MARKS = (
    "any_order: the test holds without exact_order, so on hosts it runs as jobs usually do",
    "only_on(*passes): run in only these of shm, mpi and hosts",
    "only_these_sizes: run at each size of the ranks mark in every pass, and at no other",
    "hosts(*placements): run on these placements, such as 'abab', in place of the usual passes",
)
MOST_MPI_RANKS = 4
PLACEMENTS = {2: ["ab"], 3: ["aba"], 4: ["abab", "aaab"]}


class Site(NamedTuple):
    """Where a test runs."""

    kind: str  # shm, mpi or hosts
    size: int
    hosts: str = ""

    def __str__(self):
        return f"{self.kind}-{self.hosts or f'{self.size}ranks'}"

    @property
    def under_mpi(self):
        return self.kind != "shm"

    @property
    def transport(self):
        """What `comm.transport` says without exact_order."""
        if self.kind != "hosts":
            return self.kind
        return {1: "shm", self.size: "mpi"}.get(len(set(self.hosts)), "shm+mpi")


def on_hosts(placements):
    return [Site("hosts", len(hosts), hosts) for hosts in placements]


def sites_of(test):
    if mark := test.get_closest_marker("hosts"):
        return on_hosts(mark.args)
    ranks = test.get_closest_marker("ranks")
    sizes = over_mpi = across_hosts = (ranks and ranks.args) or (2,)
    if len(sizes) > 1 and not test.get_closest_marker("only_these_sizes"):
        over_mpi = [size for size in sizes if size <= 3] or [MOST_MPI_RANKS]
        across_hosts = [MOST_MPI_RANKS]
    sites = [Site("shm", size) for size in sizes]
    sites += [Site("mpi", size) for size in over_mpi if size <= MOST_MPI_RANKS]
    sites += on_hosts(hosts for size in across_hosts for hosts in PLACEMENTS.get(size, ()))
    only = test.get_closest_marker("only_on")
    return [site for site in sites if only is None or site.kind in only.args]


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        sites = [
            pytest.param(site, id=str(site), marks=[pytest.mark.mpi] * site.under_mpi)
            for site in sites_of(metafunc.definition)
        ]
        metafunc.parametrize("site", sites)
        # Or the plugin would repeat each of them for every size.
        metafunc.definition.add_marker(pytest.mark.ranks(), append=False)


def pytest_itemcollected(item):
    if "site" in item.fixturenames:
        site, ranks = item.callspec.params["site"], item.get_closest_marker("ranks")
        options = dict(ranks.kwargs if ranks else {}, transport="mpi" if site.under_mpi else "shm")
        item.add_marker(pytest.mark.ranks(site.size, **options), append=False)


@pytest.fixture
def comm(comm, site, request, monkeypatch):
    if not site.hosts:
        return comm
    monkeypatch.setenv("DISTOPS_HOST_ID", site.hosts[comm.rank])
    comm.close()
    exact_order = request.node.get_closest_marker("any_order") is None
    return distops.init(timeout=comm.timeout, exact_order=exact_order)
