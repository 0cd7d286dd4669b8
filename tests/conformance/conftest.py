"""Every test that takes `comm` runs on shared memory, over MPI, on hosts that libfabric or MPI
joins, and with its arrays on GPUs: over NCCL, and staged through the host by ranks that share one.

Ids say which: `-k shm`, `-k mpi-2ranks`, `-k fabric-aabb`, `-k hosts-abab`, `-k nccl`, `-k staged`.
The letters are each rank's host. The hosts of `fabric` are network namespaces, whose ranks join by
the four usual variables. Those of `hosts` are pretended, under mpiexec. The two run the same
algorithms, so most of `hosts` is left to `make test-slow`, as are the rarer placements of `fabric`.

MPI polls, so more ranks than cores are slow, and those passes choose among the sizes in a test's
`ranks` mark. Several sizes mean that the test holds for any, and it gets 4 ranks on hosts.

On hosts, floats are summed within each host first. So unless a test is marked `any_order`, it gets
placements on which that is the rank order too, or else `exact_order`. Only large jobs go by halving
between the hosts, so the limit is lowered where each rank has a host, other than on `fabric-ab`.
"""

from typing import NamedTuple

import pytest
from support import gpu
from support.hosts import OnHosts, check_on_hosts
from support.on_gpu import OnGpu

import distops
from benchmarks.gpu.sharing import nccl_settings
from distops.testing.marks import WRAPPER

MARKS = (
    "any_order: the test holds for any order of float sums, so its hosts' ranks may be interleaved",
    "exact_order: the test reorders ranks, so on hosts its float sums need exact_order",
    "only_on(*passes): run in only these of shm, mpi, fabric, hosts, nccl and staged",
    "host_only(reason): leave the test out of the passes on GPU arrays",
    "long_on_gpus: run on GPU arrays only when DISTOPS_TEST_GPU is set, as CI has no time",
    "gpus_on(*placements): also run over NCCL under mpiexec, on these placements of hosts",
    "only_these_sizes: run at each size of the ranks mark in every pass, and at no other",
    "hosts(*placements): run on these placements, such as 'abab', in place of the usual passes",
)
MOST_MPI_RANKS = 4
IN_RANK_ORDER = {2: ["ab"], 3: ["aab"], 4: ["aaab", "aabc"]}
IN_ANY_ORDER = {2: ["ab"], 3: ["aba"], 4: ["abab", "aaab"]}
FABRIC_IN_RANK_ORDER = IN_RANK_ORDER | {4: ["aaab", "aabb"]}  # the last by exact_order
FABRIC_IN_ANY_ORDER = {2: ["ab"], 3: ["aab", "aba"], 4: ["aaab", "aabb", "abab"]}
FABRIC_IN_CI = ("ab", "aab", "aaab", "aabb")  # each placement has ranks and hosts to start
# Between them, these make every kind of exchange that an engine carries between hosts.
MPI_HOSTS_IN_CI = (
    *("test_groups", "test_hosts", "test_hosts_passes", "test_lifecycle", "test_mismatch"),
    *("test_moves", "test_reductions", "test_uneven", "test_wildcards"),
)
GPU_KINDS = ("nccl", "staged")
STAGED_IN_CI = ("test_gpu_passes", "test_transfers", "test_uneven")
STAGING_WARNING = "distops.*GPU arrays go through host memory"


class Site(NamedTuple):
    """Where a test runs."""

    kind: str  # shm, mpi, fabric, hosts, nccl or staged
    size: int
    hosts: str = ""

    def __str__(self):
        return f"{self.kind}-{self.hosts or f'{self.size}ranks'}"

    @property
    def under_mpi(self):
        return self.kind == "mpi" or (bool(self.hosts) and self.kind != "fabric")

    @property
    def halves(self):
        """Whether the limit of a few hosts is lowered."""
        return len(set(self.hosts)) == self.size and str(self) != "fabric-ab"

    @property
    def on_gpu(self):
        return self.kind in GPU_KINDS

    @property
    def transport(self):
        """What `comm.transport` says without exact_order."""
        if not self.hosts:
            return "shm" if self.on_gpu else self.kind
        if len(set(self.hosts)) == 1:
            return "shm"
        is_flat = len(set(self.hosts)) == self.size and not self.halves
        return "shm+" * (not is_flat) + ("mpi" if self.under_mpi else "fabric")


def on_hosts(kind, placements):
    return [Site(kind, len(hosts), hosts) for hosts in placements]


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
        return on_hosts("fabric", mark.args) + on_hosts("hosts", mark.args) + on_gpus(test, [3])
    ranks = test.get_closest_marker("ranks")
    sizes = over_mpi = over_fabric = across_hosts = (ranks and ranks.args) or (2,)
    if len(sizes) > 1 and not test.get_closest_marker("only_these_sizes"):
        over_mpi = [size for size in sizes if size <= 3] or [MOST_MPI_RANKS]
        across_hosts = [MOST_MPI_RANKS]
        over_fabric = [2, MOST_MPI_RANKS]
    sites = [Site("shm", size) for size in sizes]
    sites += [Site("mpi", size) for size in over_mpi if size <= MOST_MPI_RANKS]
    any_order = test.get_closest_marker("any_order")
    for kind, chosen, placements in (
        ("fabric", over_fabric, FABRIC_IN_ANY_ORDER if any_order else FABRIC_IN_RANK_ORDER),
        ("hosts", across_hosts, IN_ANY_ORDER if any_order else IN_RANK_ORDER),
    ):
        sites += on_hosts(kind, (hosts for size in chosen for hosts in placements.get(size, ())))
    sites += on_gpus(test, sizes)
    only = test.get_closest_marker("only_on")
    return [site for site in sites if only is None or site.kind in only.args]


def marks_of(site, test):
    marks = [pytest.mark.mpi] * site.under_mpi
    if site.kind == "hosts" and test.path.stem not in MPI_HOSTS_IN_CI:
        marks.append(pytest.mark.slow)
    if site.kind == "fabric" and site.hosts not in FABRIC_IN_CI:
        marks.append(pytest.mark.slow)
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
            pytest.param(site, id=str(site), marks=marks_of(site, metafunc.definition))
            for site in sites_of(metafunc.definition)
        ]
        metafunc.parametrize("site", sites)
        # Or the plugin would repeat each of them for every size.
        metafunc.definition.add_marker(pytest.mark.ranks(), append=False)


def pytest_itemcollected(item):
    if "site" in item.fixturenames:
        site, ranks = item.callspec.params["site"], item.get_closest_marker("ranks")
        transport = "mpi" if site.under_mpi else "auto" if site.kind == "fabric" else "shm"
        options = dict(ranks.kwargs if ranks else {}, transport=transport)
        item.add_marker(pytest.mark.ranks(site.size, **options), append=False)
        if site.kind == "fabric":
            item.stash[WRAPPER] = OnHosts(site.hosts)


@pytest.fixture
def comm(comm, site, request, monkeypatch):
    if site.kind == "fabric":
        check_on_hosts()
    elif site.hosts:
        monkeypatch.setenv("DISTOPS_HOST_ID", site.hosts[comm.rank])
    if site.halves:
        monkeypatch.setattr("distops.transport.hosts.joining.FEW_HOSTS", 1)
    marked = request.node.get_closest_marker
    if site.on_gpu:
        exact_order = not marked("any_order")
    else:
        exact_order = bool(
            marked("exact_order") or (site.hosts == "aabb" and not marked("any_order"))
        )
    if site.kind == "fabric":
        joins_again = exact_order or site.halves
    else:  # two terms have the same sum in either order
        joins_again = site.hosts or (site.kind == "nccl" and site.size > 2)
    if joins_again:
        comm.close()
        comm = distops.init(timeout=comm.timeout, exact_order=exact_order)
    if site.hosts:
        assert comm.transport == (site.transport.removeprefix("shm+" * exact_order))
    if not site.on_gpu:
        return comm
    cupy = request.getfixturevalue("cupy")
    devices = cupy.cuda.runtime.getDeviceCount() if site.kind == "nccl" else 1
    if site.kind == "nccl" and devices < comm.size:
        for name, value in nccl_settings(comm.rank).items():
            monkeypatch.setenv(name, value)
    return OnGpu(comm, cupy, comm.rank % devices)
