"""Where tests get a GPU: from the double of CuPy, unless `make test-gpu` asks for real ones."""

import os
import subprocess
import sys
from pathlib import Path

IS_REAL = os.environ.get("DISTOPS_TEST_GPU") == "1"
# DISTOPS_TEST_GPU=double runs on the double what CI has no time for, as real GPUs always do.
IS_THOROUGH = "DISTOPS_TEST_GPU" in os.environ
DOUBLES = Path(__file__).parents[1] / "doubles"


def environment():
    """The variables that give a subprocess the CuPy that the `cupy` fixture gives."""
    if IS_REAL:
        return {}
    paths = [str(DOUBLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


JOB = f"""
import os, sys, threading, time, cupy, distops
sys.path += {[str(DOUBLES.parents[1]), str(DOUBLES.parent)]}
from benchmarks.gpu.sharing import nccl_settings
comm = distops.init(timeout=30)
if cupy.cuda.runtime.getDeviceCount() < comm.size:
    os.environ.update(nccl_settings(comm.rank))
cupy.cuda.Device(comm.device_index).use()
x = cupy.asarray([1.0 + comm.rank, 10.0])
"""


def finished_job(tmp_path, body, option="--keep-going"):
    """Run two ranks. The survivors of a death go on."""
    script = tmp_path / "job.py"
    script.write_text(JOB + body)
    command = [sys.executable, "-m", "distops", "run", "-n", "2", option, script]
    return subprocess.run(
        command, env=os.environ | environment(), capture_output=True, text=True, timeout=60
    )


def run_job(tmp_path, body, option="--keep-going"):
    """Return what they print."""
    job = finished_job(tmp_path, body, option)
    assert job.returncode == 0, job.stderr
    assert "Exception ignored" not in job.stderr
    return job.stdout
