import os
from pathlib import Path

import pytest

MPI_TESTS = Path(__file__).parent / "mpi"


def pytest_configure(config):
    config.addinivalue_line("markers", "mpi: starts mpiexec, as all of tests/mpi does")


def pytest_itemcollected(item):
    if item.path.is_relative_to(MPI_TESTS):
        item.add_marker("mpi")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    """CI is where MPI is meant to be covered, so there a skip would hide that it was not."""
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and "mpi" in report.keywords and os.environ.get("REQUIRE_MPI"):
        report.outcome = "failed"
        report.longrepr = f"An MPI test must run in CI. {report.longrepr[-1]}"
    return (yield)
