"""Finding CuPy, NCCL and the GPUs. Nothing is imported until a GPU is asked for."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

from distops.errors import BackendUnavailable

INSTALL = "Run pip install 'distops[cuda12]', or 'distops[cuda13]' for CUDA 13."
_INSUFFICIENT_DRIVER = 35  # also where there is no driver, whose version is then 0
_OLDEST_CUDA = 12
_NO_CHANGE = nullcontext()


def load(what: str = "a GPU array") -> Any:
    """Return the cupy module, once it is known to have a GPU. `what` is the thing that needs it."""
    try:
        return _working_cupy()
    except BackendUnavailable as problem:
        raise BackendUnavailable(f"{what} needs {problem}") from None


def device_count() -> int:
    try:
        return int(load().cuda.runtime.getDeviceCount())
    except BackendUnavailable:
        return 0


@cache
def load_nccl() -> Any:
    """Return cupy.cuda.nccl, or None if NCCL's library is missing."""
    with warnings.catch_warnings(action="ignore"):  # callers say it once, with our own cure
        nccl = importlib.import_module("cupy.cuda.nccl")
    return nccl if nccl.available else None


def beside(array: Any, kind: str) -> AbstractContextManager[Any]:
    """As `selected`, for the device of `array`, if it has one."""
    return selected(array.data.device_id, kind) if kind in ("cupy", "torch-cuda") else _NO_CHANGE


def selected(device: int, kind: str) -> AbstractContextManager[Any]:
    """Make `device`, and the current stream and allocator of the library of `kind`, CuPy's."""
    return _on_torch_stream(device) if kind == "torch-cuda" else on_device(device)


def on_device(device: int) -> AbstractContextManager[Any]:
    """Select `device` only if it is not current, since that makes a context and takes memory."""
    cuda = load().cuda
    return _NO_CHANGE if device == cuda.runtime.getDevice() else cuda.Device(device)


class on_stream:
    """CuPy's own `with stream` ends by forgetting a stream that the user chose with `use()`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._earlier = load().cuda.get_current_stream()
        self._stream.use()

    def __exit__(self, *error: object) -> None:
        self._earlier.use()


def to_host(array: Any, out: Any = None) -> Any:
    """Return a host array as it is, or a GPU array's copy, which waits for the current stream.

    Use this and not `get()`, which forgets the current stream if the array is strided.
    """
    if not hasattr(array, "get"):
        return array
    with on_device(array.device.id), on_stream(load().cuda.get_current_stream()):
        return array.get(out=out)


def version_text(code: int) -> str:
    return f"{code // 1000}.{code % 1000 // 10}"


@contextmanager
def _on_torch_stream(device: int) -> Iterator[None]:
    # PyTorch's compiled kernels ask in this way too. The public one takes microseconds.
    handle = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
    with on_device(device), on_stream(_stream_at(device, handle)), allocating_for("torch-cuda"):
        yield


@lru_cache(maxsize=256)
def _stream_at(device: int, handle: int) -> Any:
    """It does not own the stream, so it serves for any later one with that handle too."""
    return load().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def allocating_for(kind: str) -> AbstractContextManager[Any]:
    """Beside tensors, this thread's new CuPy arrays take PyTorch's memory, which it can reuse."""
    return load().cuda.using_allocator(_from_torch) if kind == "torch-cuda" else _NO_CHANGE


def tensor_under(array: Any) -> Any:
    """Return the tensor of bytes that `allocating_for` gave a CuPy array, or None."""
    memory = array.data.mem
    return memory.tensor if isinstance(memory, _tensor_memory()) else None


def _from_torch(nbytes: int) -> Any:
    torch, cuda = sys.modules["torch"], load().cuda
    device = cuda.runtime.getDevice()
    tensor = torch.empty(nbytes, dtype=torch.uint8, device=f"cuda:{device}")
    memory = _tensor_memory()(tensor.data_ptr(), nbytes, tensor, device)
    memory.tensor = tensor
    return cuda.MemoryPointer(memory, 0)


@cache
def _tensor_memory() -> Any:
    return type("TensorMemory", (load().cuda.UnownedMemory,), {})


@cache
def _working_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise BackendUnavailable(f"CuPy, which does not import ({error}). {INSTALL}") from None
    if int(cupy.__version__.partition(".")[0]) < 14:
        raise BackendUnavailable(f"CuPy 14 or later, and this is {cupy.__version__}. {INSTALL}")
    try:
        cupy.cuda.runtime.getDeviceCount()  # with no device, CUDA fails rather than counts 0
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER and cupy.cuda.runtime.driverGetVersion():
            raise BackendUnavailable(_newer_driver(cupy.cuda.runtime)) from None
        raise BackendUnavailable(
            f"a GPU, and CUDA finds none ({error}). Check that nvidia-smi lists one and that "
            "CUDA_VISIBLE_DEVICES does not hide it, or use the CPU."
        ) from None
    return cupy


def _newer_driver(runtime: Any) -> str:
    driver, built = runtime.driverGetVersion(), runtime.runtimeGetVersion()
    text = (
        f"a newer driver: this one takes CUDA {version_text(driver)}, and CuPy was built for CUDA "
        f"{version_text(built)}. Update NVIDIA's driver"
    )
    if not _OLDEST_CUDA <= driver // 1000 < built // 1000:
        return f"{text}."
    return (
        f"{text}, or run pip uninstall cupy-cuda{built // 1000}x nvidia-nccl-cu{built // 1000}, "
        f"and then pip install 'distops[cuda{driver // 1000}]'."
    )
