"""NVRTC and RawModule for the double: g++ compiles the same source, and the CPU runs its grid.

A load from an address that a GPU would refuse as misaligned ends the process.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cupy import _streams

_HERE = Path(__file__).parent
_SHIM, _GRID = _HERE / "_rawkernel_shim.h", _HERE / "_rawkernel_grid.cpp"
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-pipe", "-w", "-ffp-contract=off", f"-I{_HERE}")
_CHECKED = ("-O0", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-nostdlib")


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


_BUILT = (
    _HERE.parents[2] / "build" / "double-kernels" / _digest(_SHIM.read_text(), _FLAGS, _CHECKED)
)
os.environ["CUPY_CACHE_DIR"] = str(_BUILT)  # these binaries must stay out of the real cache


class NVRTCError(RuntimeError):
    pass


def _build(source, headers, flags):
    """Return the path of a shared library. Of the ranks that ask at once, one compiles it."""
    _BUILT.mkdir(parents=True, exist_ok=True)
    library = _BUILT / f"{_digest(source, headers, flags)}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return library
        with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
            for name, text in headers.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(text)
            command = ["g++", *_FLAGS, *flags, "-I.", "-xc++", "-", "-lm", "-lgcc", "-o", "built"]
            done = subprocess.run(
                command, input=source, cwd=folder, capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise NVRTCError(done.stderr)
            Path(folder, "built").replace(library)
    return library


def _create_program(src, name, headers, include_names):
    named = zip(include_names, headers, strict=True)
    return SimpleNamespace(source=src, headers={name.decode(): text for name, text in named})


def _compile_program(prog, options):
    kernels = re.findall(r"__global__ void (?:__launch_bounds__\(\w+\))?\s*(\w+)\(", prog.source)
    exports = "".join(f"EXPORT({kernel})\n" for kernel in kernels)
    source = f'#include "{_SHIM.name}"\n{prog.source}\n{exports}'
    defines = [option for option in options if option.startswith("-D")]
    prog.binary = _build(source, prog.headers, (*_CHECKED, *defines)).read_bytes()


nvrtc = SimpleNamespace(
    NVRTCError=NVRTCError,
    getVersion=lambda: (12, 9),
    getSupportedArchs=lambda: (75, 80, 86, 89, 90),
    createProgram=_create_program,
    compileProgram=_compile_program,
    getProgramLog=lambda prog: "",
    getPTX=lambda prog: prog.binary,
    getCUBIN=lambda prog: prog.binary[:-1],  # as CuPy's, which takes the last byte for a terminator
    destroyProgram=lambda prog: None,
)


@cache
def _run_grid():
    # PyDLL keeps the GIL, so only one grid runs at a time.
    run = ctypes.PyDLL(_build(_GRID.read_text(), {}, ("-O1",))).run_grid
    run.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    run.restype = ctypes.c_bool
    return run


class RawModule:
    def __init__(self, *, path=None):
        self._library = ctypes.PyDLL(path)

    def get_function(self, name):
        return RawKernel(self._library, name)


class RawKernel:
    def __init__(self, library, name):
        self.name = name
        self._thread = library[f"{name}_thread"]
        self._plan_size = ctypes.c_long.in_dll(library, f"{name}_plan_size").value

    def __call__(self, grid, block, args):
        (blocks,), (threads,), (*arrays, plan) = grid, block, args
        if not (0 < blocks < 2**31 and 0 < threads <= 1024):
            raise RuntimeError(f"CUDA_ERROR_INVALID_VALUE: a grid of {grid} blocks of {block}")
        if not isinstance(plan, np.ndarray) or (plan.size, plan.nbytes) != (1, self._plan_size):
            raise TypeError(f"{self.name} takes one NumPy record of {self._plan_size} bytes")
        _streams.launch(*(array for array in arrays if array is not None))
        pointers = [None if array is None else array.data.ptr for array in arrays]
        arguments = (ctypes.c_void_p * 4)(*pointers, plan.ctypes.data)
        if not _run_grid()(self._thread, arguments, blocks, threads):
            raise RuntimeError(f"in {self.name}, only some threads of a block reached a barrier")
