"""The device source, compiled by NVIDIA's own compiler. No GPU is needed."""

import contextlib
import json
import re
import struct
import subprocess
import sys

import numpy as np
import pytest
from support import gpu, kernel_inputs, oracle

from distops import BackendUnavailable, ElementWiseOperation
from distops.kernels.cuda import catalog, compiler, layout
from distops.kernels.elementwise import result_dtype

# In a process of its own, because this one's `cupy` may be the double.
SCRIPT = """
import json, sys
from cupy.cuda import nvrtc
from distops.kernels.cuda import catalog, compiler

results = []
for unit in json.loads(sys.argv[2]):
    ptx, binary = compiler.translate(nvrtc, catalog.sources()[tuple(unit)], sys.argv[1])
    results.append((ptx.decode(), binary.decode("latin-1")))
json.dump(results, sys.stdout)
"""

ARCHITECTURES = ["sm_80", "sm_90"]
# Were these missing, the searches for inexact instructions would prove nothing.
ROUNDED = {
    catalog.reducer("float32", "SUM").rows: "add.rn.f32",
    catalog.combiner("complex64", "PROD"): "mul.rn.f32",
    catalog.combiner("float32", "DIV"): "div.rn.f32",
}

# CUDA's math functions and 128-bit division refine an approximate first step.
# An exact sum has that division, no float arithmetic, and its digits in memory.
LIBRARY_CALLERS = ("_Pow_", "_FloorDiv_", "_Fmod_", "_Remainder_", "_Unary_", "_i128", "_exact_")


def elf_length(binary):
    """Where the file ends by its own header: after the later of its two tables."""
    segments_at, sections_at = struct.unpack_from("<2Q", binary, 32)
    segment_size, segments, section_size, sections = struct.unpack_from("<4H", binary, 54)
    return max(segments_at + segment_size * segments, sections_at + section_size * sections)


@pytest.mark.parametrize("dtype", kernel_inputs.DTYPES)
def test_every_call_that_is_taken_has_a_kernel_among_those_compiled(dtype):
    reducers = {catalog.reducer(dtype, op.upper()) for op in oracle.operations(dtype)}
    if dtype in kernel_inputs.ORDERED_DTYPES:
        reducers |= {catalog.searcher(dtype, largest) for largest in (False, True)}
    needed = {kernel for walks in reducers for kernel in walks if kernel}
    for op in set(ElementWiseOperation) - {ElementWiseOperation.LESS}:  # LESS is GREATER, swapped
        with contextlib.suppress(TypeError):
            result_dtype(np.dtype(dtype), np.dtype(dtype), op)
            needed.add(catalog.combiner(dtype, op.name))
    assert {kernel.family for kernel in needed} == {"reduce", "elementwise"}
    assert needed <= catalog.every_kernel()


def test_a_gpu_gets_its_own_architecture_or_the_nearest_older():
    chosen = [compiler.architecture_for(gpu, (60, 70, 80, 90)) for gpu in (70, 86, 90, 120)]
    assert chosen == ["sm_70", "compute_80", "sm_90", "compute_90"]


def test_a_gpu_that_is_too_old_gets_the_cure():
    with pytest.raises(BackendUnavailable, match=r"sm_70.*need sm_75 or later.*cuda12 extra"):
        compiler.architecture_for(70, (75, 80))
    with pytest.raises(BackendUnavailable, match=r"sm_61.*need sm_70 or later.*a newer GPU"):
        compiler.architecture_for(61, (50, 61, 70))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_to_exact_arithmetic(architecture, monkeypatch):
    units = sorted(catalog.sources())
    if not gpu.IS_THOROUGH:  # CI has time to compile each for one architecture
        units = units[ARCHITECTURES.index(architecture) :: len(ARCHITECTURES)]
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [sys.executable, "-c", SCRIPT, architecture, json.dumps(units)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    bodies = {}
    for ptx, binary in json.loads(done.stdout):
        assert f".target {architecture}" in ptx
        assert binary.startswith("\x7fELF")
        assert len(binary) == elf_length(binary.encode("latin-1"))
        for name, body in re.findall(r"\.entry (\w+)\((.*?)\n\}", ptx, re.DOTALL):
            assert f".text.{name}\0" in binary
            bodies[name] = body
    kernels = {kernel for kernel in catalog.every_kernel() if kernel.unit in units}
    assert sorted(bodies) == sorted(kernel.name for kernel in kernels)

    for name, body in bodies.items():
        assert not re.search(r"\b(atom|red)\.", body), f"{name}'s order would depend on timing"
        assert not re.search(r"(?<!\.approx)\.ftz", body), f"{name} flushes denormals"
        if not any(caller in name for caller in LIBRARY_CALLERS):
            assert not re.search(r"\.ftz|\.approx|div\.full|fma\.", body), f"{name} is inexact"
            # The assembler may fuse those that name no rounding.
            assert not re.search(r"\b(add|sub|mul)\.f(32|64)", body), f"{name} may be fused"
            assert ".local" not in body, f"{name} keeps variables in memory"
    for kernel in kernels:
        if kernel in ROUNDED:
            assert ROUNDED[kernel] in bodies[kernel.name]
        if kernel.lanes > 1:
            wide = re.search(r"ld\.global(\.nc)?\.v[24]", bodies[kernel.name])
            assert wide, f"{kernel.name} has no vector load"


def test_a_reciprocal_divides_the_largest_item_numbers_exactly():
    for length in (1, 2, 3, 7, 2049, 2**32 - 1, 2**32, 2**32 + 1, 2**39 - 1):
        *_, reciprocal, shift = layout._words_of(layout.Dim(length, (0, 0, 0)))
        last = 2**62 // length * length
        for number in (0, length - 1, length, last - 1, last):
            assert 2 * number * (reciprocal % 2**64) >> 64 >> shift == number // length
