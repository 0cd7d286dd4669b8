"""Devices. Each thread has a current one, which begins as 0."""

import functools
import os
import threading

_USUAL_DEVICES = "0,1,2,3,4,5,6,7"
_ERRORS = {
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    400: "cudaErrorInvalidResourceHandle: invalid resource handle",
    600: "cudaErrorNotReady: device not ready",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    900: "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing",
}
_thread = threading.local()
contexts = set()  # the devices that were ever selected, since selecting one makes its context


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(_ERRORS[status])
        self.status = status


def visible():
    """The machine's numbers for this process's devices. Unlike CUDA, this looks every time."""
    return _numbers(os.environ.get("CUDA_VISIBLE_DEVICES", _USUAL_DEVICES))


@functools.cache
def _numbers(names):
    if numbers := [int(name) for name in names.split(",") if name.isdigit()]:
        return numbers
    raise CUDARuntimeError(100)


def number_on_machine(device):
    if not 0 <= device < len(visible()):
        raise CUDARuntimeError(101)
    return visible()[device]


def current():
    return getattr(_thread, "device", 0)


def select(device):
    if device != current():
        number_on_machine(device)
    _thread.device = device
    contexts.add(device)


class Device:
    def __init__(self, device=None):
        self.id = current() if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._outer.append(current())
        return self.use()

    def __exit__(self, *error):
        select(self._outer.pop())

    def use(self):
        select(self.id)
        return self

    def synchronize(self):
        from cupy.cuda import runtime

        with self:
            runtime.deviceSynchronize()

    @property
    def pci_bus_id(self):
        return f"0000:{number_on_machine(self.id) + 1:02X}:00.0"

    @property
    def compute_capability(self):
        return "80"

    @property
    def attributes(self):
        return {"MultiProcessorCount": 2, "MaxThreadsPerBlock": 1024, "WarpSize": 32}
