"""Random valid MPI programs give the same results on distops and on a real MPI."""

import pytest
from mpi4py_layer.differential import RANKS, compare, differences

PROGRAMS = 16  # on each number of ranks; `make test-mpi4py` runs many more


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", RANKS)
def test_buffers_and_statuses_are_those_of_mpi(ranks):
    reports = compare(ranks, range(ranks * PROGRAMS, (ranks + 1) * PROGRAMS))
    assert not reports, "\n".join(reports)


def test_a_changed_line_and_a_missing_step_are_reported():
    ours = {"a": ["Bcast", "holds 01", "holds 03"], "b": ["Barrier"]}
    theirs = {"a": ["Bcast", "holds 02", "holds 04"], "b": ["Barrier"], "c": ["Scan"]}
    assert differences(ours, theirs) == [
        "In a:\n  Bcast\n  distops: holds 01\n  MPI:     holds 02",
        "In c:\n  distops: None\n  MPI:     Scan",
    ]
