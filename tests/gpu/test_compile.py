"""The device source, compiled by NVIDIA's own compiler. No GPU is needed."""

import json
import re
import subprocess
import sys

import pytest

from distops.kernels.cuda import catalog

# In a process of its own, because this one's `cupy` may be the double.
SCRIPT = """
import json, sys
from cupy.cuda import nvrtc
from distops.kernels.cuda import catalog, compiler

results = []
for source in catalog.sources().values():
    ptx, binary = compiler.translate(nvrtc, source, sys.argv[1])
    results.append((ptx.decode(), binary.decode("latin-1")))
json.dump(results, sys.stdout)
"""

# CUDA's pow, fmod and 128-bit division refine an approximate first step.
LIBRARY_CALLERS = ("_Pow_", "_FloorDiv_", "_i128")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_to_exact_arithmetic(architecture, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [sys.executable, "-c", SCRIPT, architecture]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    bodies = {}
    for ptx, binary in json.loads(done.stdout):
        assert f".target {architecture}" in ptx
        assert binary.startswith("\x7fELF")
        for name, body in re.findall(r"\.entry (\w+)\((.*?)\n\}", ptx, re.DOTALL):
            assert f".text.{name}\0" in binary
            bodies[name] = body
    kernels = catalog.every_kernel()
    assert sorted(bodies) == sorted(kernel.name for kernel in kernels)

    for name, body in bodies.items():
        assert not re.search(r"\b(atom|red)\.", body), f"{name}'s order would depend on timing"
        assert not re.search(r"(?<!\.approx)\.ftz", body), f"{name} flushes denormals"
        if not any(caller in name for caller in LIBRARY_CALLERS):
            assert not re.search(r"\.ftz|\.approx|div\.full|fma\.", body), f"{name} is inexact"
            # The assembler may fuse those that name no rounding.
            assert not re.search(r"\b(add|sub|mul)\.f(32|64)", body), f"{name} may be fused"
            assert ".local" not in body, f"{name} keeps variables in memory"
    assert "add.rn.f32" in bodies[catalog.reducer("float32", "SUM").name]
    assert "mul.rn.f32" in bodies[catalog.combiner("complex64", "PROD").name]
    assert "div.rn.f32" in bodies[catalog.combiner("float32", "DIV").name]
    for kernel in kernels:
        if kernel.family == "reduce" and kernel.lanes > 1:
            wide = re.search(r"ld\.global(\.nc)?\.v[24]", bodies[kernel.name])
            assert wide, f"{kernel.name} has no vector load"
