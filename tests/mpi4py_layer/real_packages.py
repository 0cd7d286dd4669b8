"""Packages from PyPI pass their own MPI tests, unchanged, with neither MPI nor mpi4py installed.

The file's name lacks the usual prefix, since it needs what `make test-mpi4py-packages` installs.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HOME = Path(__file__).parents[2] / "build" / "mpi4py-packages"
PYTHON = HOME / "env" / "bin" / "python"
PYLOPS_TESTS = "blockdiag derivative distributedarray fredholm halo linearop solver stack"

# Its sdist has none, though its tests need one `tmpdir` for all ranks.
COBAYA_CONFTEST = """
import pytest
from cobaya import mpi

@pytest.fixture(autouse=True)
def tmpdir(tmp_path):
    assert mpi.allgather(mpi.rank()) == [0, 1]
    return mpi.share(str(tmp_path))
"""


def sdist(package):
    (folder,) = HOME.glob(f"sdists/{package}-*/")
    return folder


def run(package, *words):
    # -P, so that the installed package is tested. PATH has no mpiexec.
    done = subprocess.run(
        [PYTHON, "-P", *words],
        cwd=sdist(package),
        env={"PATH": str(PYTHON.parent), "HOME": str(HOME)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def run_as_one_job(tmp_path, package, ranks, *words):
    """Return the job's output. Its trace shows that all ranks took part in the same job."""
    trace = tmp_path / "trace.json"
    output = run(package, "-m", "distops", "run", "-n", str(ranks), "--trace", trace, *words)
    events = json.loads(trace.read_text())["traceEvents"]
    calls = [it for it in events if it.get("args", {}).get("ranks") == str([*range(ranks)])]
    assert len({it["pid"] for it in calls}) == ranks
    return output


def test_there_is_no_mpi():
    script = "import importlib.util as it; print(it.find_spec('mpi4py'))"
    assert run("cobaya", "-c", script) == "None\n"
    assert not [*(HOME / "env").rglob("libmpi*"), *(HOME / "env").rglob("mpiexec*")]


@pytest.mark.parametrize("script", ["test_mpi.py", "test_mpi_with_dill.py"])
def test_schwimmbads_tests(tmp_path, script):
    run_as_one_job(tmp_path, "schwimmbad", 3, f"tests/{script}")


def test_schwimmbads_example(tmp_path):
    output = run_as_one_job(tmp_path, "schwimmbad", 3, "docs/examples/files/mpi-demo.py")
    assert output.count("computed 10000 results") == 1


def test_cobaya(tmp_path):
    tests = tmp_path / "tests"
    shutil.copytree(sdist("cobaya") / "tests", tests)
    (tests / "conftest.py").write_text(COBAYA_CONFTEST)
    files = tests / "test_ref.py", tests / "test_post.py"
    output = run("cobaya", "-m", "pytest", "-q", "--with-mpi", "--ranks", "2", *files)
    assert re.search(r"^6 passed(, \d+ warnings?)? in", output, re.M), output


def test_pylops_mpi(tmp_path):
    files = [f"tests/test_{name}.py" for name in PYLOPS_TESTS.split()]
    words = "-m", "pytest", "-q", "--with-mpi", *files
    output = run_as_one_job(tmp_path, "pylops_mpi", 2, *words)
    assert len(re.findall(r"= 326 passed(, \d+ warnings?)? in", output)) == 2, output
