"""A communicator that makes a test's calls on GPU arrays, while the test sees only NumPy's."""

import copy
import itertools
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from distops import Communicator

__name__ = "distops.on_gpu"  # so that a mismatch names the test's line, and not one of this file's

ARRAY_CALLS = (
    "allreduce", "reduce", "reduce_scatter", "scan", "reduce_exact", "reduce_extreme", "allgather",
    "gather", "broadcast", "scatter", "alltoall", "send", "recv", "sendrecv",
)  # fmt: skip
WIDEST_ITEM = 16


def replace_leaves(tree, replace):
    if isinstance(tree, dict):
        rebuilt = copy.copy(tree)
        rebuilt.update({key: replace_leaves(value, replace) for key, value in tree.items()})
        return rebuilt
    if isinstance(tree, list | tuple):
        items = [replace_leaves(item, replace) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return replace(tree)


def fits_a_gpu(value):
    return (
        isinstance(value, np.ndarray)
        and not hasattr(value, "mask")
        and (value.dtype.char in "?bhilqBHILQefdFD" or value.dtype.name == "bfloat16")
    )


def owner_of(array):
    return owner_of(array.base) if isinstance(array.base, np.ndarray) else array


@cache
def stream_of(cupy, device, thread):
    """A stream that the default one does not wait for, so that work put on the wrong one shows."""
    with cupy.cuda.Device(device):
        return cupy.cuda.Stream(non_blocking=True)


class Mirror:
    """One call's arrays on a device, with the strides and overlaps that they have on the host."""

    def __init__(self, cupy, device, trees):
        self._cupy, self._device = cupy, device
        self._stream = stream_of(cupy, device, threading.get_ident())
        self._twins = {}  # by the id of a host array
        self._copies = []  # a host array, its values before the call, and its copy
        self._originals = {}  # by the id of what stands for each in the call
        arrays, by_owner = {}, defaultdict(list)
        replace_leaves(trees, lambda leaf: fits_a_gpu(leaf) and arrays.setdefault(id(leaf), leaf))
        with self.current():
            for array in arrays.values():
                if array.size and array.dtype.isnative and array.flags.aligned:
                    by_owner[id(owner_of(array))].append(array)
                else:  # a GPU has no such layout
                    self._twins[id(array)] = self._upload(array)
            for views in by_owner.values():
                self._upload_together(views)

    @contextmanager
    def current(self):
        with self._cupy.cuda.Device(self._device), self._stream:
            yield

    def _upload(self, array):
        before = np.array(array, array.dtype.newbyteorder("="), order="C")
        self._copies.append((array, before, self._cupy.asarray(before)))
        return self._copies[-1][-1]

    def _upload_together(self, views):
        owner = owner_of(views[0]).ravel("K").view(np.uint8)
        lows, highs = zip(*map(byte_bounds, views), strict=True)
        # With a margin, in which a stray write shows.
        first = max(0, min(lows) - owner.ctypes.data - WIDEST_ITEM)
        span = owner[first : max(highs) - owner.ctypes.data + WIDEST_ITEM]
        start = self._upload(span).data
        for view in views:
            pointer = start + (view.ctypes.data - span.ctypes.data)
            twin = self._cupy.ndarray(view.shape, view.dtype, pointer, view.strides)
            self._twins[id(view)] = twin

    def to_device(self, tree):
        twin = replace_leaves(tree, lambda leaf: self._twins.get(id(leaf), leaf))
        self._remember(twin, tree)
        return twin

    def _remember(self, twin, tree):
        self._originals[id(twin)] = twin, tree
        if isinstance(tree, dict | list | tuple):
            for key in tree if isinstance(tree, dict) else range(len(tree)):
                self._remember(twin[key], tree[key])

    def run(self, method, /, *args, **options):
        with self.current():
            return method(*args, **options)

    def copy_back(self):
        for array, before, twin in self._copies:
            with self.current():
                after = twin.get()
            if after.tobytes() != before.tobytes():
                array[...] = after

    def to_host(self, result):
        """Where the call returns its `out`, return the test's."""
        _, original = self._originals.get(id(result), (None, None))
        if isinstance(result, dict | list) and original is not None:
            for key in result if isinstance(result, dict) else range(len(result)):
                original[key] = self.to_host(result[key])
        return replace_leaves(result, self._leaf_to_host) if original is None else original

    def _leaf_to_host(self, leaf):
        if id(leaf) in self._originals:
            return self._originals[id(leaf)][1]
        if not isinstance(leaf, self._cupy.ndarray):
            return leaf
        assert leaf.device.id == self._device or not self._twins, "a result changed device"
        with self.current():
            return leaf.get()


class Method(NamedTuple):
    comm: "OnGpu"
    name: str

    def mirror(self, args, options):
        """Put `x` and `out` on the device. Other arrays, such as counts, belong on the host."""
        takes_x = bool(args) and self.name != "recv"
        trees = {name: options[name] for name in ("x", "out") if name in options}
        mirror = Mirror(self.comm.cupy, self.comm.device, [args[:takes_x], trees])
        args = (*mirror.to_device(args[:takes_x]), *args[takes_x:])
        return mirror, args, options | mirror.to_device(trees)

    def __call__(self, *args, **options):
        __tracebackhide__ = True
        mirror, args, options = self.mirror(args, options)
        try:
            result = mirror.run(getattr(self.comm.inner, self.name), *args, **options)
        finally:
            mirror.copy_back()
        x = args[0] if args else options.get("x")
        if isinstance(x, self.comm.cupy.ndarray) and self.name not in ("recv", "sendrecv"):
            assert not isinstance(result, np.ndarray | np.generic), "a result left the GPU"
        result = mirror.to_host(result)
        if self.name == "reduce_extreme":  # whose 0-d results are scalars on the host
            return replace_leaves(result, lambda leaf: leaf[()])
        return result


class OnGpu:
    __class__ = Communicator  # for isinstance

    def __init__(self, inner, cupy, device):
        vars(self).update(inner=inner, cupy=cupy, device=device, turns=itertools.count())

    def __getattr__(self, name):
        return Method(self, name) if name in ARRAY_CALLS else getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.inner.__exit__(*error)

    def wrap(self, other):
        return OnGpu(other, self.cupy, self.device)

    def group(self, ranks):
        return self.wrap(self.inner.group(ranks))

    def split(self, *args):
        part = self.inner.split(*args)
        return part and self.wrap(part)

    def submit(self, method, /, *args, **options):
        if not isinstance(method, Method):
            return self.inner.submit(method, *args, **options)
        mirror, args, options = method.mirror(args, options)
        outcome = Future()
        outcome.set_running_or_notify_cancel()

        def finish(done):
            try:
                mirror.run(done.exception)  # which orders the mirror's stream after the call
                mirror.copy_back()
                outcome.set_result(mirror.to_host(done.result()))
            except Exception as error:
                outcome.set_exception(error)

        bound = getattr(method.comm.inner, method.name)
        mirror.run(self.inner.submit, bound, *args, **options).add_done_callback(finish)
        return outcome
