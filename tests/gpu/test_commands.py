"""`distops bench`, the jobs in launch/ and the GPU benchmark, given GPUs or none."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpu

ROOT = Path(__file__).parents[2]
TRAIN = "launch/train_digits.py --epochs 1"
BENCH = "distops bench allreduce --device cuda -e 4K -f 512 -n 1 -w 0"
ALLREDUCE_JOB = "distops run -n 2 launch/allreduce_gpus.py --elements 1001"
BENCHMARK = "benchmarks.gpu --elements 32768 --dtypes float32 --cases sum-rows --sizes 1K --calls 1"
TORCH_WITHOUT_CUDA = """
__version__ = "2"
class Tensor: pass
class cuda: is_available = lambda: False
"""


def run(command, code=0, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *command.split()],
        cwd=ROOT,
        env=os.environ | gpu.environment() | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=180,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


@pytest.mark.parametrize("command", [BENCH, ALLREDUCE_JOB, BENCHMARK], ids=["bench", "job", "gpu"])
def test_no_gpu_is_said_once_with_the_cure(cupy, command):
    output = run(command, code=1, CUDA_VISIBLE_DEVICES="")
    assert len(re.findall("needs a GPU.*nvidia-smi", output)) == 1, output


def test_no_cupy_is_said_once_with_the_cure(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('not installed')")
    output = run(BENCH, code=1, PYTHONPATH=str(tmp_path))
    assert len(re.findall("needs CuPy.*pip install.*cuda12", output)) == 1, output


def test_bench_names_the_gpus_and_checks_the_results(cupy):
    output = run(BENCH)
    assert f"GPUs: {min(2, cupy.cuda.runtime.getDeviceCount())} of " in output
    assert re.findall(r"^ +(\d+) +\d+ +float", output, re.M) == ["8", "4096"]
    assert "Out of bounds values : 0 OK" in output


def test_training_learns_what_it_does_on_the_host(cupy):
    outputs = (
        run(f"distops run -n 1 {TRAIN}"),
        run(f"distops run -n 2 {TRAIN} --device cuda --overlap"),
    )
    on_host, on_gpus = (list(map(float, re.findall(r"loss (\S+)", text))) for text in outputs)
    assert len(on_host) == 1
    assert on_gpus == pytest.approx(on_host, abs=2e-3)
    assert "enqueuing collectives" in outputs[1]
    assert "All ranks hold the same bits." in outputs[1]


def test_exact_training_gives_the_same_weights_on_one_gpu_rank_and_two(cupy):
    outputs = [run(f"distops run -n {n} {TRAIN} --device cuda --exact") for n in (1, 2)]
    first, *others = re.findall(r"sha256 (\S+)", "".join(outputs))
    assert others == [first] * 2


def test_the_allreduce_job_gives_each_rank_its_gpu(cupy):
    output = run(ALLREDUCE_JOB)
    assert f"rank 1: GPU {1 % cupy.cuda.runtime.getDeviceCount()} of" in output
    assert "Every rank holds the right sum." in output


def test_the_benchmark_runs_on_one_gpu(cupy, tmp_path, monkeypatch):
    if not gpu.IS_REAL:  # PyTorch would take seconds to import, only to say the same
        (tmp_path / "torch.py").write_text(TORCH_WITHOUT_CUDA)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    output = run(BENCHMARK, CUDA_VISIBLE_DEVICES=first)
    assert re.search(r"^float32 sum-rows( +[\d.]+){3} .*%$", output, re.M), output
    assert re.search(r"^1 KiB( +-?[\d.]+){6}$", output, re.M), output
    assert len(re.findall(r"^b?float16 1 KiB( +[\d.]+){4}$", output, re.M)) == 2, output
    assert "more ranks than GPUs" in output
    assert gpu.IS_REAL or "is left out: it has no CUDA" in output
