import pytest

from distops.launcher.resources import shares

CORES = [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.mark.parametrize(
    ("size", "cores", "threads"),
    [
        (1, [CORES], "8"),
        (2, [[0, 4, 1, 5], [2, 6, 3, 7]], "4"),
        (3, [[0, 4], [1, 5], [2, 6]], "2"),
        (9, [[]] * 9, "1"),
    ],
)
def test_equal_shares(size, cores, threads):
    result = shares(size, CORES, {})
    assert [share.cores for share in result] == cores
    assert {count for share in result for count in share.variables.values()} == {threads}


@pytest.mark.parametrize(("quota", "threads"), [(100, "4"), (5, "2"), (0.5, "1")])
def test_threads_stay_within_a_cgroup_quota(quota, threads):
    share = shares(2, CORES, {}, quota)[1]
    assert (share.cores, set(share.variables.values())) == ([2, 6, 3, 7], {threads})


@pytest.mark.parametrize(
    ("chosen", "set_by_the_launcher"),
    [
        ("OMP", ["DISTOPS"]),
        ("MKL", ["OMP", "OPENBLAS", "DISTOPS"]),
        ("DISTOPS", ["OMP", "OPENBLAS", "MKL"]),
    ],
)
def test_chosen_threads_are_kept(chosen, set_by_the_launcher):
    variables = {f"{library}_NUM_THREADS": "4" for library in set_by_the_launcher}
    assert shares(2, CORES, {f"{chosen}_NUM_THREADS": "3"})[1] == ([2, 6, 3, 7], variables)


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "DISTOPS_NUM_THREADS"])
def test_more_chosen_threads_than_the_share_means_no_pinning(name):
    assert [share.cores for share in shares(2, CORES, {name: "5"})] == [[], []]
