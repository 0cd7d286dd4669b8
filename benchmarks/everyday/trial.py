"""Timing and checking a form on one rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.everyday import with_distops, with_mpi4py
from benchmarks.everyday.forms import FORMS, Form, Turn
from benchmarks.everyday.slot import Call, Slot
from benchmarks.harness.libraries import Distops, Library, Mpi
from benchmarks.harness.plain import DTYPE
from benchmarks.harness.starting_line import StartingLine
from distops.bench import oracle
from distops.bench.timing import time_batch
from distops.dtypes import Array

_CHECKED_CALLS = 2  # so that a result or a length left from the call before cannot pass
_OFFSETS = 1021  # few enough that every sum is exact


class FormTrial:
    def __init__(
        self, library: Library, form: Form, count: int, bind: Callable[[Slot], Call]
    ) -> None:
        self._form, self._turn = form, Turn(0, library.rank, library.size)
        self._sources = [
            oracle.make_input(rank, count * form.spread, DTYPE) for rank in range(library.size)
        ]
        self._values = np.zeros_like(self._sources[0])
        self._slot = Slot(form.input(self._values, self._turn), count)
        self._call = bind(self._slot)

    def time(self, line: StartingLine, calls: int) -> float:
        return time_batch(self._call, self._rewrite, line.wait, calls)

    def count_wrong(self) -> int:
        """Check further calls, as the timed ones keep no result."""
        wrong = 0
        for _ in range(_CHECKED_CALLS):
            self._rewrite()
            turns = [self._turn._replace(rank=rank) for rank in range(self._turn.ranks)]
            inputs = [self._form.input(self._values_in(turn), turn) for turn in turns]
            wrong += count_differences(self._call(), self._form.expected(inputs, self._turn.rank))
        return wrong

    def _rewrite(self) -> None:
        number, rank, ranks = self._turn
        self._turn = turn = Turn(number + 1, rank, ranks)
        self._values_in(turn, out=self._values)
        if self._form.renewed:
            self._slot.x = self._form.input(self._values, turn)

    def _values_in(self, turn: Turn, out: Array | None = None) -> Array:
        values: Array = np.add(self._sources[turn.rank], turn.number % _OFFSETS, out)
        return values


def count_differences(result: Any, expected: Any) -> int:
    """Return the values that differ. Another type, structure, shape or dtype counts as one."""
    if type(result) is not type(expected):
        return 1
    if isinstance(expected, dict):
        same_keys = list(result) == list(expected)
        return count_differences([*result.values()], [*expected.values()]) if same_keys else 1
    if isinstance(expected, list):
        return sum(map(count_differences, result, expected)) + (len(result) != len(expected))
    if not hasattr(expected, "dtype"):
        return int(result != expected)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return 1
    return oracle.count_wrong(np.asarray(result), np.asarray(expected))


@dataclass(frozen=True)
class FormTask:
    form: str
    count: int  # elements in a rank's input, at most

    def trials(self, library: Library) -> list[FormTrial]:
        if isinstance(library, Mpi):
            binds = [partial(way, library.mpi) for way in with_mpi4py.WAYS[self.form]]
        else:
            assert isinstance(library, Distops)
            binds = [partial(with_distops.CALLS[self.form], library.comm)]
        return [FormTrial(library, FORMS[self.form], self.count, bind) for bind in binds]
