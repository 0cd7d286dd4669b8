"""Running at build the steps whose results are the same in every run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from distops.arrays import Array
from distops.network.evaluate import evaluate
from distops.network.graph import Node
from distops.network.ops.copy import Copy
from distops.network.plan import Plan, own_outputs
from distops.network.spec import Spec

MOST_GROWTH = 8 << 20  # bytes in all: room for masks and tables, but not for second sets of weights


def fold_constants(plan: Plan, on_gpu: bool, most_growth: int = MOST_GROWTH) -> Plan:
    """Return a plan that holds such results as constants, of at most `most_growth` more bytes."""
    results = set(plan.outputs.values())
    held = _Constants(plan)
    limit = held.nbytes + most_growth
    specs, steps = dict(plan.specs), []
    for step in plan.steps:
        values = None
        is_known = all(specs[tensor].is_known for tensor in step.outputs)
        if is_known and results.isdisjoint(step.outputs):
            values = [specs[tensor].array() for tensor in step.outputs]  # as a run would take them
        elif _may_fold(step, held.values, results, on_gpu):
            room = limit - held.nbytes + held.freed_by(step.inputs)
            with step.cited():
                values = _evaluate(step, [held.values[tensor] for tensor in step.inputs], room)
        if values is None:
            steps.append(step)
            continue
        for tensor, value in zip(step.outputs, values, strict=True):
            specs[tensor] = specs[tensor]._replace(shape=value.shape)
            held.add(tensor, value)
        held.release(step.inputs)
    return own_outputs(replace(plan, constants=held.values, specs=specs, steps=tuple(steps)))


def _may_fold(step: Node, constants: Mapping[int, Array], results: set[int], on_gpu: bool) -> bool:
    op = step.op
    if not op.is_local or not all(tensor in constants for tensor in step.inputs):
        return False
    if isinstance(op, Copy) and step.outputs[0] in results:  # each run needs a fresh one anyway
        return False
    # A GPU may compute and convert otherwise, and a view would reach it as a copy in a new layout.
    only_moves = bool(op.moved_inputs(len(step.inputs)))
    return not on_gpu or (only_moves and not op.is_view)


def _evaluate(step: Node, arrays: list[Array], room: int) -> list[Array] | None:
    """Return the step's outputs, unless they take more than `room` new bytes."""
    specs = [Spec(array.dtype, array.shape) for array in arrays]
    for at in step.op.value_inputs(len(arrays)):
        specs[at] = Spec.holding(arrays[at])
    fits = sum(spec.nbytes for spec in step.op.infer(*specs)) <= room
    if not (fits or step.op.is_view):
        return None
    values = evaluate(step.op, specs, arrays)
    return values if fits or _owner(values[0]) is _owner(arrays[0]) else None


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class _Constants:
    """The constants that something has yet to read, and the memory that they keep alive."""

    def __init__(self, plan: Plan) -> None:
        self.values: dict[int, Array] = {}
        self.nbytes = 0
        self._reads = Counter(tensor for step in plan.steps for tensor in step.inputs)
        self._reads.update(plan.outputs.values())
        self._owner_reads: Counter[int] = Counter()  # by id, through all its views
        for tensor, value in plan.constants.items():
            self.add(tensor, value)

    def add(self, tensor: int, value: Array) -> None:
        if not self._reads[tensor]:
            return
        self.values[tensor] = value
        owner = _owner(value)
        if not self._owner_reads[id(owner)]:
            self.nbytes += owner.nbytes
        self._owner_reads[id(owner)] += self._reads[tensor]

    def freed_by(self, tensors: Iterable[int]) -> int:
        """Return the bytes that one read less of each would free."""
        owners = [_owner(self.values[tensor]) for tensor in tensors]
        reads = Counter(map(id, owners))
        sizes = {id(owner): owner.nbytes for owner in owners}
        return sum(size for key, size in sizes.items() if reads[key] == self._owner_reads[key])

    def release(self, tensors: Iterable[int]) -> None:
        constants = [tensor for tensor in tensors if tensor in self.values]
        self.nbytes -= self.freed_by(constants)
        for tensor in constants:
            self._owner_reads[id(_owner(self.values[tensor]))] -= 1
            self._reads[tensor] -= 1
            if not self._reads[tensor]:
                del self.values[tensor]
