"""Streams and events.

Work that may have to wait, such as an NCCL call, runs in a thread behind its stream. Array
operations run at once on the caller's thread, after waiting for what is ahead of them there.
"""

import itertools
import threading
import time
import warnings
import weakref
from collections import defaultdict

from cupy import _devices
from cupy._devices import CUDARuntimeError

watches = []  # of rig.watch
operations_wait = True  # rig.never_wait
has_one_queue = False  # rig.one_queue

_lock = threading.RLock()
_pending = defaultdict(list)  # by (device, handle), flags that are set as each piece of work ends
_blocking = set()  # handles of the streams that take turns with the null stream
_owners = {}  # each handle's device
_handles = itertools.count(0x1000, 0x10)
_faults = []
_NULL_HANDLES = (0, 1)  # 1 is cudaStreamLegacy
PER_THREAD = 2  # a handle that means another stream in each thread
events = weakref.WeakValueDictionary()  # by handle
sticky_error = 0  # rig.fault


class _Thread(threading.local):
    def __init__(self):
        self.current = defaultdict(lambda: Stream.null)  # by device
        self.entered = defaultdict(lambda: [Stream.null])  # by device, those of `with` blocks
        self.own_handle = next(_handles)
        self.is_device = False


_thread = _Thread()


def key_of(handle):
    """Name a stream of the current device."""
    device = _devices.current()
    if _owners.get(handle, device) != device:
        raise CUDARuntimeError(400)
    if handle == PER_THREAD:
        return device, _thread.own_handle
    return device, 0 if handle in _NULL_HANDLES else handle


def unfinished(is_wanted):
    with _lock:
        for key, flags in list(_pending.items()):
            _pending[key] = [flag for flag in flags if not flag.is_set()]
            if not _pending[key]:
                del _pending[key]
        return [flag for key, flags in _pending.items() if is_wanted(*key) for flag in flags]


def ahead_of(key):
    """The work that must end before more can begin on a stream."""
    device, handle = key
    if has_one_queue:
        return unfinished(lambda on, _: on == device)
    shared = _blocking if handle == 0 else {0} if handle in _blocking else ()
    return unfinished(lambda on, other: on == device and (other == handle or other in shared))


def enqueue(work, *keys):
    """Run `work` in its turn on these streams. The next to wait for the device gets its error."""

    def run():
        _thread.is_device = True
        _devices._thread.device = keys[0][0]
        for flag in earlier:
            flag.wait()
        try:
            work()
        except Exception as error:
            _faults.append(error)
        finally:
            ended.set()

    ended = threading.Event()
    with _lock:
        earlier = [flag for key in keys for flag in ahead_of(key)]
        for key in keys:
            _pending[key].append(ended)
    threading.Thread(target=run, name="device", daemon=True).start()


def wait(flags):
    if not _thread.is_device:
        for flag in flags:
            flag.wait()
        if _faults:
            raise _faults.pop(0)


def synchronize(cause, flags):
    """Make the host wait, as CuPy itself would."""
    if not _thread.is_device:
        for watch in watches:
            watch.syncs.append(cause)
    wait(flags)


def launch(*arrays):
    """Make ready for an operation on `arrays` on the current stream."""
    for array in arrays:
        if array.data.device_id != _devices.current():
            raise ValueError(
                f"The device where the array resides ({array.data.device_id}) is different from "
                f"the current device ({_devices.current()})."
            )
    if operations_wait:
        wait(get_current_stream()._ahead())


def get_current_stream(device_id=-1):
    return _thread.current[_devices.current() if device_id == -1 else device_id]


class _BaseStream:
    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return isinstance(other, _BaseStream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        _thread.entered[_devices.current()].append(self.use())
        return self

    def __exit__(self, *error):
        """As in CuPy, this goes back to the enclosing `with`, and forgets any `use()`."""
        entered = _thread.entered[_devices.current()]
        entered.pop()
        entered[-1].use()

    def use(self):
        if self.device_id not in (-1, _devices.current()):
            raise RuntimeError(
                f"This stream was not created on device {_devices.current()}, the current one"
            )
        _thread.current[_devices.current()] = self
        return self

    def _key(self):
        return (_owners[self.ptr], self.ptr) if self.ptr in _owners else key_of(self.ptr)

    def _ahead(self):
        return ahead_of(self._key())

    @property
    def done(self):
        return not self._ahead()

    def synchronize(self):
        synchronize("Stream.synchronize", self._ahead())

    def record(self, event=None):
        event = Event(disable_timing=True) if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        with _lock:
            _pending[self._key()] += event._flags

    def launch_host_func(self, callback, arg):
        enqueue(lambda: callback(arg), self._key())


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.device_id = PER_THREAD if ptds else 0, -1
        if not (null or ptds):
            self.ptr, self.device_id = next(_handles), _devices.current()
            _owners[self.ptr] = self.device_id
            if not non_blocking:
                _blocking.add(self.ptr)

    @classmethod
    def from_external(cls, obj):
        if not hasattr(obj, "__cuda_stream__"):
            raise TypeError(f"{type(obj).__name__} does not implement __cuda_stream__")
        stream = cls(null=True)
        _, stream.ptr = obj.__cuda_stream__()
        return stream


Stream.null = Stream(null=True)


class ExternalStream(_BaseStream):
    def __init__(self, ptr, device_id=-1):
        warnings.warn("use Stream.from_external", DeprecationWarning, stacklevel=2)
        self.ptr, self.device_id = ptr, device_id


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = _devices.current()
        self._is_timed = not disable_timing
        self._flags, self._times = [], []
        self.ptr = next(_handles)
        events[self.ptr] = self

    def record(self, stream=None):
        key = (get_current_stream() if stream is None else stream)._key()
        if key[0] != self._device:
            raise CUDARuntimeError(400)
        times = self._times = [time.perf_counter()]
        if self._is_timed and ahead_of(key):
            enqueue(lambda: times.append(time.perf_counter()), key)
        self._flags = ahead_of(key)

    @property
    def done(self):
        return self._status() == 0

    def _status(self):
        return sticky_error or (0 if all(flag.is_set() for flag in self._flags) else 600)

    def synchronize(self):
        synchronize("Event.synchronize", self._flags)


def get_elapsed_time(start_event, end_event):
    for event in start_event, end_event:
        if not (event._is_timed and event._times):
            raise CUDARuntimeError(400)
        if not event.done:
            raise CUDARuntimeError(600)
    return 1000 * (end_event._times[-1] - start_event._times[-1])
