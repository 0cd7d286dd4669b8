import importlib
import os
import sys
from pathlib import Path

import pytest
from support import gpu

import distops.kernels  # noqa: F401  (sets the threads once, which must not undo a fixture's choice)
from distops import BackendUnavailable, _core, cuda

MPI_TESTS = Path(__file__).parent / "mpi"


# For the whole session, so that no test's view of CuPy depends on the tests before it. Commands
# that tests start see the real package, unless they are given `gpu.environment()`.
if not gpu.IS_REAL:
    sys.path.insert(0, str(gpu.DOUBLES))

# These plugins come with other packages, and take a quarter of the start of every rank's pytest.
os.environ.setdefault("PYTEST_ADDOPTS", "-p no:anyio -p no:huggingface_hub -p no:platformdirs")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses the cupy fixture; `make test-gpu` runs these")
    config.addinivalue_line("markers", "double_only: cannot hold on a real GPU")
    config.addinivalue_line("markers", "mpi: starts mpiexec, as all of tests/mpi does")


def pytest_sessionstart():
    if gpu.IS_REAL:
        try:
            cuda.load("make test-gpu")
        except BackendUnavailable as error:
            raise pytest.UsageError(error) from None


def pytest_itemcollected(item):
    if item.path.is_relative_to(MPI_TESTS):
        item.add_marker("mpi")
    if "cupy" in getattr(item, "fixturenames", ()):
        item.add_marker("gpu")


@pytest.fixture
def cupy():
    """The double of CuPy, or with DISTOPS_TEST_GPU=1 the real one. The test starts on device 0."""
    module = importlib.import_module("cupy")
    with module.cuda.Device(0):
        yield module


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each device that a network can be built for."""
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture
def use_engine():
    """A function that selects an instruction set and a number of threads until the test ends."""
    usual_set, usual_threads = _core.instruction_set(), _core.threads()

    def use(instruction_set, threads):
        _core.use_instruction_set(instruction_set)
        _core.set_threads(threads)

    yield use
    use(usual_set, usual_threads)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_logreport(report):
    """CI is where MPI is meant to be covered, so there a skip would hide that it was not."""
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and "mpi" in report.keywords and os.environ.get("REQUIRE_MPI"):
        report.outcome = "failed"
        report.longrepr = f"An MPI test must run in CI. {report.longrepr[-1]}"
    return (yield)
