"""Letting tensors take turns in the same memory."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from distops.network.graph import Node
from distops.network.plan import Plan
from distops.network.spec import Spec

# The powers of two between a tensor's size and its buffer's, best first. With no limit, a small
# tensor that lives long would keep a large buffer from the large ones.
_FITS = (0, 1, -1, 2, -2)


def reuse_buffers(plan: Plan) -> Plan:
    """Return a plan in which tensors that are never needed together share buffers."""
    return replace(plan, buffers=take_turns(plan.steps, plan.specs, set(plan.outputs.values())))


def take_turns(
    steps: Sequence[Node], specs: Mapping[int, Spec], results: Container[int]
) -> dict[int, int]:
    """Return a buffer's number for each tensor that `steps` fill, apart from `results`."""
    expiring = defaultdict(list)
    for tensor, index in _last_uses(steps).items():
        expiring[index].append(tensor)
    buffers: dict[int, int] = {}
    scales: list[int] = []  # by buffer
    free: defaultdict[int, list[int]] = defaultdict(list)  # by scale; the last is warmest
    for index, step in enumerate(steps):
        for tensor in step.outputs:
            if step.op.is_view or tensor in results:
                continue
            scale = specs[tensor].likely_nbytes.bit_length()
            if fitting := next((free[scale + by] for by in _FITS if free[scale + by]), None):
                buffers[tensor] = fitting.pop()
            else:
                buffers[tensor] = len(scales)
                scales.append(scale)
        # Only now, since a kernel's outputs must be apart from its inputs.
        for tensor in expiring[index]:
            if tensor in buffers:
                free[scales[buffers[tensor]]].append(buffers[tensor])
    return buffers


def _last_uses(steps: Sequence[Node]) -> dict[int, int]:
    """Return the last step that touches each tensor's memory, directly or through views."""
    owners: dict[int, int] = {}
    last = {}
    for index, step in enumerate(steps):
        if step.op.is_view:
            owners[step.outputs[0]] = owners.get(step.inputs[0], step.inputs[0])
        for tensor in (*step.inputs, *step.outputs):
            last[owners.get(tensor, tensor)] = index
    return last
