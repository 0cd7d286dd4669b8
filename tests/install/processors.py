"""`make test-cpus`: distops on other processors, which qemu-user emulates on an x86-64 host."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from support.installs import CHECKOUT, new_environment, run, run_job

AARCH64 = CHECKOUT / "build" / "aarch64"  # the Makefile puts a Python there
QEMU_AARCH64 = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
CROSS_TOOLS = {
    "CXX": "aarch64-linux-gnu-g++",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
# Tests of the vector loops' results that need neither PyTorch nor gigabytes.
KERNELS = ("elementwise_values", "extreme", "reduce", "reduce_exact")
KERNEL_TESTS = [
    *(f"tests/kernels/test_{name}.py" for name in KERNELS),
    *("-k", "not two_to_the_31 and not beyond_32_bits and not containers"),
]


def emulate(python, qemu):
    """Return a Python that runs under `qemu`, as do the Pythons that it starts."""
    path = python.with_name("emulated")
    # -0 makes this script the interpreter's sys.executable.
    path.write_text(f'#!/bin/sh\nexec {shlex.join([*qemu, "-0", str(path), str(python)])} "$@"\n')
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def nehalem(wheel, tmp_path_factory):
    """No AVX of any kind, and the oldest processor that NumPy's wheels run on."""
    python = new_environment(tmp_path_factory.mktemp("nehalem"), wheel, "pytest")
    return emulate(python, ["qemu-x86_64", "-cpu", "Nehalem"])


@pytest.fixture(scope="module")
def aarch64(tmp_path_factory):
    """The emulated Python builds its own wheel; CMake and the cross-compiler run natively."""
    home = tmp_path_factory.mktemp("aarch64")
    base = emulate(AARCH64 / "bin" / "python3.11", QEMU_AARCH64)
    run(base, "-m", "venv", "--without-pip", home, cwd=home)
    (home / "bin" / "emulated").unlink()
    (home / "bin" / "native").symlink_to(AARCH64 / "bin" / "python3.11")
    python = emulate(home / "bin" / "native", QEMU_AARCH64)

    def install(*requirements):
        target = ["--target", home / "lib" / "python3.11" / "site-packages", "--no-compile"]
        tags = ["manylinux_2_28_aarch64", "manylinux2014_aarch64", "linux_aarch64"]
        kind = ["--only-binary=:all:", "--python-version=3.11", *(f"--platform={t}" for t in tags)]
        run(sys.executable, "-m", "pip", "install", *target, *kind, *requirements, cwd=home)

    install("scikit-build-core", "nanobind", "numpy", "pytest")
    build = "import sys, scikit_build_core.build as backend; backend.build_wheel(sys.argv[1])"
    run(python, "-c", build, home, cwd=CHECKOUT, **CROSS_TOOLS)
    install(*home.glob("*.whl"))
    return python


@pytest.mark.parametrize(("processor", "machine"), [("nehalem", "x86_64"), ("aarch64", "aarch64")])
def test_a_job_runs(request, processor, machine, tmp_path):
    python = request.getfixturevalue(processor)
    # Only the ranks are emulated, since qemu lacks the launcher's PR_SET_CHILD_SUBREAPER.
    become = tmp_path / "become.py"
    become.write_text("import os, sys; os.execv(sys.argv[1], sys.argv[1:])")
    launch = [sys.executable, "-m", "distops", "run", "-n", "2", become, python]
    assert run_job(*launch, home=python.parents[1]) == (machine, "baseline")


@pytest.mark.parametrize("processor", ["nehalem", "aarch64"])
def test_the_kernels_pass_their_tests(request, processor):
    python = request.getfixturevalue(processor)
    # Neither setting may put the checkout's own package on the path.
    settings = ["-o", "addopts=--import-mode=importlib", "-o", "pythonpath=tests"]
    print(run(python, "-P", "-m", "pytest", "-q", *settings, *KERNEL_TESTS, cwd=CHECKOUT))


def test_the_protocol_on_aarch64():
    folder = CHECKOUT / "build" / "aarch64-protocol"
    # ThreadSanitizer cannot start under qemu.
    configure = ["-S", "tests/native", "-B", folder, "-G", "Ninja", "-DSANITIZE=undefined"]
    run("cmake", *configure, cwd=CHECKOUT, **CROSS_TOOLS)
    run("cmake", "--build", folder, cwd=CHECKOUT, **CROSS_TOOLS)
    for subject in ("collectives", "failures", "groups", "messages", "pieces"):
        assert "results were right" in run(*QEMU_AARCH64, folder / "protocol", subject, cwd=folder)
