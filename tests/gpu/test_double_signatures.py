"""Every public name in the double is CuPy's too, with parameters that CuPy's takes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import gpu

SURFACE = Path(__file__).with_name("surface.py")

pytestmark = pytest.mark.double_only


def surface(*arguments, environment, text=None):
    command = [sys.executable, SURFACE, *arguments]
    done = subprocess.run(
        command, input=text, env=os.environ | environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory):
    """The double's names, and what the real package has under each."""
    double = surface("list", environment=gpu.environment())
    # CuPy's NCCL module needs the library to load, but none of its code to be described.
    library = tmp_path_factory.mktemp("nccl") / "libnccl.so.2"
    compiler = [os.environ.get("CXX", "c++"), "-shared", "-nostdlib", f"-Wl,-soname,{library.name}"]
    subprocess.run([*compiler, "-x", "c++", os.devnull, "-o", library], check=True)
    real = surface("describe", library, environment={}, text=json.dumps(list(double)).encode())
    return double, real


def accepts(real, double):
    """Whether every call that fits the double's parameters means the same to the real ones."""
    if "*" in real["positional"] + double["positional"]:
        is_in_order = "*" in real["positional"]
    else:
        is_in_order = real["positional"][: len(double["positional"])] == double["positional"]
    return is_in_order and set(double["keyword"]) <= {*real["keyword"], *real["positional"]}


def test_every_name_is_cupys(surfaces):
    double, real = surfaces
    assert {"cupy.sum", "cupy.ndarray.get", "cupy.cuda.nccl.NcclCommunicator.send"} <= set(double)
    assert sorted(double.keys() - real.keys()) == []


def test_every_constant_has_cupys_value(surfaces):
    double, real = surfaces
    constants = {name: value for name, value in double.items() if isinstance(value, int)}
    assert "cupy.cuda.nccl.NCCL_FLOAT32" in constants
    assert constants == {name: real[name] for name in constants}


def test_every_signature_fits_cupys(surfaces):
    double, real = surfaces
    functions = [name for name in double if isinstance(double[name], dict)]
    assert [name for name in functions if not isinstance(real[name], dict)] == []
    misfits = {name: real[name] for name in functions if not accepts(real[name], double[name])}
    assert misfits == {}


def test_nccls_signatures_are_exactly_cupys(surfaces):
    double, real = surfaces
    ours = {name: entry for name, entry in double.items() if name.startswith("cupy.cuda.nccl.")}
    assert ours == {name: real[name] for name in ours}
