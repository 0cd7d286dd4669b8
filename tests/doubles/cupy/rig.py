"""What tests can see and do in the double, and could not on a GPU. CuPy has no such module."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from cupy import _devices, _driver, _streams
from cupy.cuda import nccl


@dataclass(eq=False)
class Watch:
    syncs: list = field(default_factory=list)  # what made the host wait, such as "ndarray.get"
    nccl_calls: list = field(default_factory=list)  # each has a name, a stream, a count, a dtype
    launches: list = field(default_factory=list)  # for each group, the names of its calls
    endings: list = field(default_factory=list)  # of communicators: "abort" or "destroy"


@contextmanager
def _listed(entry, entries):
    entries.append(entry)
    try:
        yield entry
    finally:
        entries.remove(entry)


def watch():
    """Record host synchronisations and NCCL calls, by any thread, within a `with` block."""
    return _listed(Watch(), _streams.watches)


def before_nccl(hook):
    """Within a `with` block, call `hook(name)` as each NCCL call begins, to stall or die there.

    The names are those of the communicator's methods, and "init" for its constructor.
    """
    return _listed(hook, nccl._hooks)


def before_query(hook):
    """Within a `with` block, call `hook()` as each query of an event begins, to stall there."""
    return _listed(hook, _driver.hooks)


def capturing():
    """Capture a graph in the global mode. What the `with` block gives says if it `is_spoilt`."""
    return _listed(SimpleNamespace(is_spoilt=False), _driver.captures)


@contextmanager
def never_wait():
    """Let array operations return although their stream is stuck, as they do on a GPU.

    They then run out of turn, so their results mean nothing.
    """
    _streams.operations_wait = False
    try:
        yield
    finally:
        _streams.operations_wait = True


@contextmanager
def one_queue():
    """Run a device's work in launch order, as CUDA_DEVICE_MAX_CONNECTIONS=1 may."""
    _streams.has_one_queue = True
    try:
        yield
    finally:
        _streams.has_one_queue = False


def later(work, stream=None):
    """Run `work()` like a slow kernel: in its turn on the stream, while the host goes on."""
    _streams.enqueue(work, (stream or _streams.get_current_stream())._key())


@contextmanager
def fault():
    """Within a `with` block, events never pass, as after a kernel that read a bad address."""
    _streams.sticky_error = 700
    try:
        yield
    finally:
        _streams.sticky_error = 0


def contexts():
    """The devices on which this process holds a context, each of which costs device memory."""
    return sorted(_devices.contexts)


def communicators():
    """This process's NCCL communicators that are neither destroyed nor aborted."""
    return [communicator for communicator in nccl._communicators if communicator.comm]


def fail_async(status=6):
    """Make check_async_error raise, by default as if the network had lost a peer."""
    for communicator in communicators():
        communicator._async_error = status
