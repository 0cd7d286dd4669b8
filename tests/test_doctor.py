import os
import re
import subprocess
import sys

import numpy as np
import pytest


def doctor(**variables):
    command = [sys.executable, "-m", "distops", "doctor"]
    env = os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stdout + done.stderr
    return done.returncode, done.stdout


def test_a_healthy_installation():
    code, report = doctor()
    assert code == 0, report
    assert re.search(rf"^numpy +{re.escape(np.__version__)}$", report, re.M)
    assert re.search(r"^transport +shm .*because it is the only one", report, re.M)
    assert re.search(r"^trial +2 ranks", report, re.M)


def test_a_chosen_transport_is_given_as_the_reason():
    code, report = doctor(DISTOPS_TRANSPORT="shm")
    assert code == 0, report
    assert "because DISTOPS_TRANSPORT asks for it" in report


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("DISTOPS_TRANSPORT", "mpi", "Use 'shm'"),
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
