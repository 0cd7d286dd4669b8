import os
import re

import pytest
from support import gpu

from distops import cuda, doctor


@pytest.fixture
def findings(cupy, monkeypatch):
    def check(**variables):
        for name, value in (gpu.environment() | variables).items():
            monkeypatch.setenv(name, value)
        found = list(doctor._gpus())
        assert all(finding.ok for finding in found), found
        return {finding.subject: finding.text for finding in found}

    return check


@pytest.mark.double_only
def test_it_lists_the_gpus_and_finds_that_nccl_serves_them(findings, cupy):
    found = findings(CUDA_VISIBLE_DEVICES="3,5")
    assert found["cupy"].startswith(cupy.__version__)
    assert [subject for subject in found if subject[-1].isdigit()] == ["gpu 0", "gpu 1"]
    major, minor, patch = map(int, found["nccl"].split("."))
    assert major * 10_000 + minor * 100 + patch == cuda.load_nccl().get_version()
    assert found["gpu route"].startswith("nccl")


def test_it_says_why_ranks_on_one_gpu_are_staged(findings):
    found = findings(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    assert found["gpu route"].startswith("staged")
    assert "ranks 0 and 1" in found["gpu route"]


@pytest.mark.double_only
@pytest.mark.parametrize(
    ("driver", "built", "cure"),
    [
        (12080, 13000, r"takes CUDA 12\.8.*for CUDA 13\.0.*uninstall cupy-cuda13x.*\[cuda12\]"),
        (11080, 12090, r"takes CUDA 11\.8.*for CUDA 12\.9\. Update NVIDIA's driver\.$"),
        (0, 13000, "needs a GPU, and CUDA finds none"),
    ],
    ids=["other extra", "too old for any", "no driver"],
)
def test_an_old_driver_gets_its_own_cure(cupy, monkeypatch, driver, built, cure):
    runtime = cupy.cuda.runtime

    def count():
        error = runtime.CUDARuntimeError(100)
        error.status = 35  # cudaErrorInsufficientDriver
        raise error

    monkeypatch.setattr(runtime, "getDeviceCount", count)
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    monkeypatch.setattr(runtime, "runtimeGetVersion", lambda: built)
    monkeypatch.setattr(cuda, "_working_cupy", cuda._working_cupy.__wrapped__)
    (finding,) = doctor._gpus()
    assert re.search(cure, finding.text), finding.text
