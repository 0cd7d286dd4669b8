"""`make test-install`: each way of installing gives a distops that works, far from the checkout."""

import platform
import re
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.installs import CHECKOUT, attempt, new_environment, pip, run, run_job

import distops

TYPED_SCRIPT = """
import distops

comm = distops.init()
name: str = comm.rank
comm.allreduse(1)
distops.reduse
words: list[str] = distops.spawn(lambda comm: 1.5, 2)
"""

COMPILE_KERNELS = """
from cupy.cuda import nvrtc
from distops.kernels.cuda import catalog, compiler

for family, dtype in ("elementwise", "bool"), ("reduce", "bool"), ("exact", "any"):
    ptx, binary = compiler.translate(nvrtc, catalog.sources()[family, dtype], "sm_80")
    assert binary.startswith(b"\\x7fELF") and f".entry distops_{family}_".encode() in ptx
"""


@pytest.fixture(scope="module")
def sdist(dist):
    (path,) = dist.glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return new_environment(tmp_path_factory.mktemp("installed"), wheel)


@pytest.fixture
def git():
    """The last commit."""
    return f"git+{CHECKOUT.as_uri()}"


def files_of_the_checkout():
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    return set(listing.splitlines())


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_a_job_runs(request, source, tmp_path):
    command = new_environment(tmp_path, request.getfixturevalue(source)).with_name("distops")
    assert run_job(command, "run", "-n", "2", home=tmp_path)[0] == platform.machine()
    run(command, "doctor", cwd=tmp_path)


def test_the_sdist_holds_the_checkout_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == files_of_the_checkout() | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_only_the_source_for_gpus(wheel):
    from distops.kernels.cuda.compiler import _HEADERS

    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not re.search(r"/$|\.dist-info/", name)}
    (core,) = (name for name in names if re.fullmatch(r"distops/_core\..*\.so", name))
    is_shipped = re.compile("distops/(?!csrc/)|_distops_autoload/").match
    package = set(filter(is_shipped, files_of_the_checkout()))
    assert names == package | {core} | {f"distops/csrc/{name}" for name in _HEADERS}


def test_mypy_knows_every_public_name_and_finds_mistakes(installed, tmp_path):
    reveals = "".join(f"reveal_type(distops.{name})\n" for name in distops.__all__)
    Path(tmp_path, "user.py").write_text(TYPED_SCRIPT + reveals)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", installed]
    report = attempt(*mypy, "user.py", cwd=tmp_path).stdout
    assert set(re.findall(r"user.py:(\d+): error", report)) == {"5", "6", "7", "8"}, report
    types = re.findall(r'Revealed type is "(.*)"', report)
    assert len(types) == len(distops.__all__)
    values = [each for each in types if not each.startswith(("def ", "Overload("))]
    assert values == ["distops.enums.Wildcard"] * 2


def test_gpu_kernels_compile_from_the_wheel(installed, tmp_path):
    pip(installed, "install", "--no-compile", "cupy-cuda12x>=14", "nvidia-cuda-nvrtc-cu12")
    run(installed, "-c", COMPILE_KERNELS, cwd=tmp_path)
