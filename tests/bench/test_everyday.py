"""The benchmark of everyday calls runs, and its check can fail."""

import sys
from collections import OrderedDict

import numpy as np
import pytest

from benchmarks.everyday.cases import GROUPS, RANKS
from benchmarks.everyday.trial import count_differences
from benchmarks.harness.contestant import Entry, start
from benchmarks.harness.entries import under_distops_run
from benchmarks.harness.libraries import AS_MPI4PY
from benchmarks.harness.peers import peer_at_hand
from benchmarks.harness.race import race
from distops.launcher import mpiexec

# PyTorch would take longer to import than all the others take to run.
CASES = [case for group in GROUPS.values() for case in group.cases if not case.needs_torch]
SMALLEST = {case.name: case for case in sorted(CASES, reverse=True)}.values()


def plain_mpi4py():
    peer, launcher = peer_at_hand(), [mpiexec.find().path, "-n", str(RANKS), sys.executable]
    return Entry("mpi4py", "default", peer.wheel, launcher, peer.settings | peer.crowded)


def distops_itself():
    return under_distops_run("distops", "distops", RANKS)


def distops_as_mpi4py():
    return under_distops_run(AS_MPI4PY, AS_MPI4PY, RANKS)


@pytest.mark.alone
@pytest.mark.parametrize(
    "enter", [distops_itself, distops_as_mpi4py, pytest.param(plain_mpi4py, marks=pytest.mark.mpi)]
)
def test_every_case_gets_its_result(enter):
    with start(enter(), RANKS, crowded=True) as contestant:
        for case in SMALLEST:
            assert race([contestant], case.task(), batches=1, batch_seconds=0)[contestant.name] > 0


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"a": [np.array([1.0, 2.0])]}, {"a": [np.array([1.0, 3.0])]}),
        ({"a": 1}, {"b": 1}),
        ({"a": 1}, OrderedDict(a=1)),
        ([1], [1, 1]),
        (np.zeros(2, "float32"), np.zeros(2, "int32")),
        (np.zeros(1), np.zeros(2)),
        (1.0, 2.0),
    ],
)
def test_a_difference_is_counted(result, expected):
    assert count_differences(result, expected) == 1
    assert count_differences(expected, expected) == 0
