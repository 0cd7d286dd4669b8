"""MPICH's wheel, when it has come only for its libfabric, leaves a job the MPI that it had."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.mpi

ASK = """
from distops import mpi_choice, mpi_host
print(mpi_choice.mpiexec(), mpi_host.needed_variables().get("MPI4PY_LIBMPI"))
"""
WHEELS = os.path.join(os.path.dirname(sys.executable), "mpiexec")


@pytest.mark.parametrize(
    ("is_requested", "has_other", "start", "takes_other", "loads_other"),
    [
        (False, True, [], True, True),
        (False, True, [WHEELS, "-n", "1"], True, False),
        (False, False, [], False, False),
        (True, True, [], False, False),
    ],
    ids=["beside another", "under its own mpiexec", "alone", "asked for"],
)
def test_which_is_chosen(tmp_path, is_requested, has_other, start, takes_other, loads_other):
    (record := tmp_path / "mpich-5.0.2.dist-info").mkdir()  # found before the environment's own
    (record / "METADATA").write_text("Name: mpich\nVersion: 5.0.2\n")
    if is_requested:
        (record / "REQUESTED").touch()
    if has_other:
        (tmp_path / "mpiexec").touch(0o700)
    path = os.pathsep.join([os.path.dirname(WHEELS), str(tmp_path)])  # as once it is activated
    said = subprocess.check_output(
        [*start, sys.executable, "-c", ASK],
        env=os.environ | {"PATH": path, "PYTHONPATH": str(tmp_path)},
        text=True,
        timeout=60,
    )
    mpiexec, library = said.split()
    assert mpiexec == (str(tmp_path / "mpiexec") if takes_other else WHEELS)
    assert library == ("libmpi.so:libmpi.so.12:libmpi.so.40" if loads_other else "None")
