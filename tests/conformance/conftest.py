"""Every test that takes `comm` runs on shared memory, over MPI, on two placements of hosts, and
with its arrays on GPUs: over NCCL, and staged through the host by ranks that share a GPU.

Ids say which: `-k shm`, `-k mpi-2ranks`, `-k hosts-abab`, `-k nccl`, `-k staged`. The letters are
each rank's host.

MPI polls, so more ranks than cores are slow, and those passes choose among the sizes in a test's
`ranks` mark. Several sizes mean that the test holds for any, and it gets 4 ranks on hosts.

The passes on hosts are there for the hierarchical transport, which sums within each host first. A
test gets placements on which that is the rank order too, unless it is marked `any_order`. Ranks
that each have a host to themselves use it only in large jobs, so there its limits are lowered.
"""

from typing import NamedTuple

import pytest
from support import gpu
from support.on_gpu import OnGpu

import distops
from benchmarks.gpu.sharing import nccl_settings

MARKS = (
    "any_order: the test holds for any order of float sums, so its hosts' ranks may be interleaved",
    "exact_order: the test reorders ranks, so on hosts its float sums need exact_order",
    "only_on(*passes): run in only these of shm, mpi, hosts, nccl and staged",
    "host_only(reason): leave the test out of the passes on GPU arrays",
    "long_on_gpus: run on GPU arrays only when DISTOPS_TEST_GPU is set, as CI has no time",
    "gpus_on(*placements): also run over NCCL under mpiexec, on these placements of hosts",
    "only_these_sizes: run at each size of the ranks mark in every pass, and at no other",
    "hosts(*placements): run on these placements, such as 'abab', in place of the usual passes",
)
MOST_MPI_RANKS = 4
IN_RANK_ORDER = {2: ["ab"], 3: ["aab"], 4: ["aaab", "aabc"]}
IN_ANY_ORDER = {2: ["ab"], 3: ["aba"], 4: ["abab", "aaab"]}
GPU_KINDS = ("nccl", "staged")
STAGED_IN_CI = ("test_gpu_passes", "test_transfers", "test_uneven")
STAGING_WARNING = "distops.*GPU arrays go through host memory"


class Site(NamedTuple):
    """Where a test runs."""

    kind: str  # shm, mpi, hosts, nccl or staged
    size: int
    hosts: str = ""

    def __str__(self):
        return f"{self.kind}-{self.hosts or f'{self.size}ranks'}"

    @property
    def under_mpi(self):
        return self.kind == "mpi" or bool(self.hosts)

    @property
    def on_gpu(self):
        return self.kind in GPU_KINDS

    @property
    def transport(self):
        """What `comm.transport` says without exact_order."""
        if not self.hosts:
            return "shm" if self.on_gpu else self.kind
        return "shm" if len(set(self.hosts)) == 1 else "shm+mpi"


def on_hosts(placements):
    return [Site("hosts", len(hosts), hosts) for hosts in placements]


def on_gpus(test, sizes):
    """CI has time for one size a test, and for staging in the files that try each way of moving."""
    is_too_long = test.get_closest_marker("long_on_gpus") and not gpu.IS_THOROUGH
    if is_too_long or test.get_closest_marker("host_only"):
        return []
    usual = next((size for size in sizes if size > 1), 1)
    if not test.get_closest_marker("only_these_sizes"):
        sizes = [size for size in sizes if size == usual or (gpu.IS_THOROUGH and size <= 3)]
    sites = [Site("nccl", size) for size in sizes]
    if usual > 1 and (gpu.IS_THOROUGH or test.path.stem in STAGED_IN_CI):
        sites.append(Site("staged", usual))
    mark = test.get_closest_marker("gpus_on")
    return sites + [Site("nccl", len(hosts), hosts) for hosts in (mark.args if mark else ())]


def sites_of(test):
    if mark := test.get_closest_marker("hosts"):
        return on_hosts(mark.args) + on_gpus(test, [3])
    ranks = test.get_closest_marker("ranks")
    sizes = over_mpi = across_hosts = (ranks and ranks.args) or (2,)
    if len(sizes) > 1 and not test.get_closest_marker("only_these_sizes"):
        over_mpi = [size for size in sizes if size <= 3] or [MOST_MPI_RANKS]
        across_hosts = [MOST_MPI_RANKS]
    sites = [Site("shm", size) for size in sizes]
    sites += [Site("mpi", size) for size in over_mpi if size <= MOST_MPI_RANKS]
    placements = IN_ANY_ORDER if test.get_closest_marker("any_order") else IN_RANK_ORDER
    sites += on_hosts(hosts for size in across_hosts for hosts in placements.get(size, ()))
    sites += on_gpus(test, sizes)
    only = test.get_closest_marker("only_on")
    return [site for site in sites if only is None or site.kind in only.args]


def marks_of(site):
    marks = [pytest.mark.mpi] * site.under_mpi
    if site.on_gpu:  # a pass over NCCL fails if it falls back to staging
        action = "error" if site.kind == "nccl" else "ignore"
        marks += [pytest.mark.gpu, pytest.mark.filterwarnings(f"{action}:{STAGING_WARNING}")]
    return marks


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        sites = [
            pytest.param(site, id=str(site), marks=marks_of(site))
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
    if site.hosts:
        monkeypatch.setenv("DISTOPS_HOST_ID", site.hosts[comm.rank])
    if len(set(site.hosts)) == site.size:
        monkeypatch.setattr("distops.transport.hosts.joining.FEW_HOSTS", 1)
    # Two terms have the same sum in either order.
    if site.hosts or (site.kind == "nccl" and site.size > 2):
        comm.close()
        marked = request.node.get_closest_marker
        exact_order = not marked("any_order") if site.on_gpu else bool(marked("exact_order"))
        comm = distops.init(timeout=comm.timeout, exact_order=exact_order)
        assert exact_order or comm.transport == site.transport
    if not site.on_gpu:
        return comm
    cupy = request.getfixturevalue("cupy")
    devices = cupy.cuda.runtime.getDeviceCount() if site.kind == "nccl" else 1
    if site.kind == "nccl" and devices < comm.size:
        for name, value in nccl_settings(comm.rank).items():
            monkeypatch.setenv(name, value)
    return OnGpu(comm, cupy, comm.rank % devices)
