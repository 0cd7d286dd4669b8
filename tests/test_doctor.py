import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import gpu

from distops.launcher import mpiexec


def doctor(**variables):
    command = [sys.executable, "-m", "distops", "doctor"]
    env = os.environ | gpu.environment() | {"CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode, done.stdout


def test_a_healthy_installation():
    code, report = doctor()
    assert code == 0, report
    assert re.search(rf"^numpy +{re.escape(np.__version__)}$", report, re.M)
    assert re.search(r"^transport +shm .*because it is the fastest", report, re.M)
    assert re.search(r"^trial +2 ranks", report, re.M)
    assert re.search(r"^mpiexec .*matches the library", report, re.M)
    assert re.search(r"^mpi trial +2 ranks .* one host uses shm;", report, re.M)
    assert re.search(r"^gpu +unavailable: .*needs a GPU.*nvidia-smi", report, re.M)


@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_a_chosen_transport_is_given_as_the_reason(transport):
    code, report = doctor(DISTOPS_TRANSPORT=transport)
    assert code == 0, report
    assert "because DISTOPS_TRANSPORT asks for it" in report
    assert f"one host uses {transport};" in report


@pytest.mark.parametrize(("transport", "expected"), [("auto", 0), ("mpi", 1)])
def test_lacking_mpi_is_a_problem_only_if_it_is_asked_for(transport, expected, tmp_path):
    code, report = doctor(DISTOPS_TRANSPORT=transport, MPI4PY_LIBMPI=str(tmp_path / "libmpi.so"))
    assert code == expected
    assert re.search(r"^mpi .*no MPI library.*pip install", report, re.M), report


def test_a_library_that_is_not_that_of_mpiexec(tmp_path):
    other = "MPICH" if mpiexec.find().vendor == "Open MPI" else "Open MPI"
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").write_text("class rc: pass")
    (tmp_path / "mpi4py/MPI.py").write_text(f"get_vendor = lambda: ({other!r}, (5, 0, 0))")
    code, report = doctor(PYTHONPATH=str(tmp_path))
    assert code == 1
    assert re.search(f"^mpiexec +PROBLEM: .*cannot start {other}.*MPI4PY_LIBMPI", report, re.M)


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("DISTOPS_TRANSPORT", "tcp", "Use one of"),
        ("DISTOPS_TIMEOUT", "soon", "seconds above 0"),
        ("WORLD_SIZE", "4", "unset it"),
    ],
)
def test_a_bad_setting_is_named_with_its_cure(name, value, cure):
    code, report = doctor(**{name: value})
    assert code == 1
    assert re.search(f"PROBLEM: .*{name}.*{value}.*{cure}", report), report


@pytest.mark.parametrize("package", ["numpy", "cloudpickle"])
def test_a_broken_package_is_named_with_its_cure(package, tmp_path):
    (tmp_path / f"{package}.py").write_text("raise ImportError('built for another Python')")
    code, report = doctor(PYTHONPATH=str(tmp_path))
    assert code == 1
    assert re.search(f"{package} +PROBLEM: .*another Python.*pip install .*{package}", report)
