"""What a step of a program draws its choices from, and how it logs and finishes."""

import zlib
from contextlib import contextmanager
from random import Random

import numpy as np
from mpi4py import MPI
from mpi4py_layer.programs.completion import complete

TAGS = 8  # that each step has to itself


class Step:
    def __init__(self, seed, number, name, comm, log):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.tags = range(number * TAGS, (number + 1) * TAGS)
        # What ranks must agree on comes from `shared`, from which all of them draw alike.
        self.shared = Random(f"{seed} {number}")
        self.own = Random(f"{seed} {number} {MPI.COMM_WORLD.rank}")
        self.values = np.random.default_rng([seed, number, MPI.COMM_WORLD.rank])
        self._title, self._log = f"seed {seed}, step {number}", log
        self._requests, self._watched, self._handles, self._notes = [], [], [], []
        self.log(name, f"as rank {self.rank} of {self.size}")

    def log(self, *words):
        self._notes.append(" ".join(map(describe, words)))
        print(f"{self._title}: {self._notes[-1]}", file=self._log)

    @contextmanager
    def naming_errors(self):
        try:
            yield
        except Exception as error:
            error.add_note("\n  ".join([f"In {self._title}:", *self._notes]))
            raise

    def watch(self, *words):
        """Log these buffers when the step has finished."""
        self._watched.append(words)

    def owns(self, handle):
        self._handles.append(handle)
        return handle

    def started(self, request, report=None):
        """Keep a request until the step finishes. Then `report` gets its status."""
        self._requests.append((request, report))

    def collective(self, name, *args):
        """Call it, or start its non-blocking form."""
        if self.shared.random() < 0.4:
            self.log(name := f"I{name.lower()}")
            self.started(getattr(self.comm, name)(*args))
        else:
            self.log(name)
            getattr(self.comm, name)(*args)

    def settle(self):
        """Complete the requests so far, and log the buffers."""
        if self._requests:
            statuses = complete(self, [request for request, _ in self._requests])
            for (_, report), status in zip(self._requests, statuses, strict=True):
                if report:
                    report(status)
        for words in self._watched:
            self.log(*words)
        self._requests, self._watched = [], []

    def finish(self):
        with self.naming_errors():
            self.settle()
            for handle in self._handles:
                handle.Free()


def describe(value):
    if not isinstance(value, np.ndarray):
        return str(value)
    if value.dtype.names:  # by fields, since pairs have padding
        return " ".join(describe(value[name].copy()) for name in value.dtype.names)
    if value.dtype.kind in "fc":  # so have long doubles, and a zero's sign depends on the order
        value = value.astype(complex if value.dtype.kind == "c" else float) + 0
    if value.nbytes > 128:
        return f"{value.size}:{zlib.crc32(value):08x}"
    return value.tobytes().hex() if value.dtype == np.uint8 else str(value.tolist())
