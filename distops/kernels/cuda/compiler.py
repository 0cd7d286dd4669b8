"""Turns the catalog's source into kernels, with NVRTC.

CuPy's own compiler appends -ftz=true to any options, which would flush denormals. So NVRTC is
called directly, and CuPy is only given the binary to load.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from distops import cuda
from distops.errors import BackendUnavailable
from distops.kernels.cuda import catalog
from distops.kernels.cuda.catalog import Kernel

_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--device-int128",
    "--ftz=false",
    "--fmad=false",
    "--prec-div=true",
    "-DDISTOPS_ISA=gpu",
)
_OLDEST_CAPABILITY = 70  # the first with __grid_constant__
_HEADERS = (
    "ops.h",
    "digits.h",
    "elementwise_ops.h",
    *(
        f"cuda/{name}.h"
        for name in ("layout", "elementwise", "unary", "reducers", "reduce", "exact")
    ),
)


@cache
def function(kernel: Kernel, device: int) -> Any:
    """Return the `RawKernel`. `device` must be the current one."""
    return _module(kernel.unit, device).get_function(kernel.name)


def architecture_for(capability: int, supported: Sequence[int]) -> str:
    """Return what to compile for. The driver finishes the work for a GPU that NVRTC predates."""
    oldest = max(min(supported), _OLDEST_CAPABILITY)
    if capability < oldest:
        cure = "the cuda12 extra" if capability >= _OLDEST_CAPABILITY else "a newer GPU"
        raise BackendUnavailable(
            f"the GPU is sm_{capability}, but with this CUDA the kernels need sm_{oldest} or "
            f"later. Use {cure}, or host arrays."
        )
    known = max(each for each in supported if each <= capability)
    return f"sm_{known}" if known == capability else f"compute_{known}"


def translate(nvrtc: Any, source: str, architecture: str) -> tuple[bytes, bytes]:
    """Return PTX, and for an architecture named sm_*, the binary that was made from it."""
    names = tuple(name.encode() for name in _HEADERS)
    program = nvrtc.createProgram(source, "distops.cu", _header_texts(), names)
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={architecture}"))
        # CuPy drops the binary's last byte, a zero, which a file must have to be whole.
        binary = nvrtc.getCUBIN(program) + b"\0" if architecture.startswith("sm_") else b""
        return nvrtc.getPTX(program), binary
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


@cache
def _module(unit: tuple[str, str], device: int) -> Any:
    cupy = cuda.load()
    nvrtc, source = cupy.cuda.nvrtc, catalog.sources()[unit]
    capability = int(cupy.cuda.Device(device).compute_capability)
    architecture = architecture_for(capability, nvrtc.getSupportedArchs())
    inputs = repr((source, _header_texts(), _OPTIONS, architecture, nvrtc.getVersion()))
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    path = folder / f"distops-{hashlib.sha256(inputs.encode()).hexdigest()}"
    if not path.exists():
        ptx, binary = translate(nvrtc, source, architecture)
        folder.mkdir(parents=True, exist_ok=True)
        # Renamed once whole, since other ranks may be looking for it.
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(binary or ptx)
        Path(file.name).replace(path)
    return cupy.RawModule(path=str(path))


@cache
def _header_texts() -> tuple[bytes, ...]:
    return tuple((Path(__file__).parents[2] / "csrc" / name).read_bytes() for name in _HEADERS)
