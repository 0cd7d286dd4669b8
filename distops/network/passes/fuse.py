"""Joining pointwise layers, and the all-reduce before them, into single steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from distops.enums import CollectiveOperation
from distops.network.graph import Node
from distops.network.ops.collective import DistCollective
from distops.network.ops.fused import Fused, FusedAllReduce
from distops.network.passes.buffers import take_turns
from distops.network.plan import Plan
from distops.network.spec import Spec

_MOST_FUSED = 16  # more would save little, and a step's line would be hard to read
_OUTSIDE = -1


def fuse_pointwise(plan: Plan) -> Plan:
    """Return a plan in which a pointwise layer runs with its readers, if they are one step."""
    chains: dict[int, list[Node]] = {}  # by the place of the last layer, which is first in each
    sums: dict[int, Node] = {}  # the all-reduce before a chain
    reader = dict.fromkeys(plan.outputs.values(), _OUTSIDE)  # the only chain that reads a tensor
    next_collective = len(plan.steps)
    for place, step in reversed(list(enumerate(plan.steps))):
        chain, home = reader.get(step.outputs[0], _OUTSIDE), _OUTSIDE
        if _is_fusable(step, plan.specs):
            has_room = chain in chains and len(chains[chain]) < _MOST_FUSED
            home = chain if has_room else place
            chains.setdefault(home, []).append(step)
        # A collective may wait for its chain, but never pass another.
        elif chain in chains and chain < next_collective and _may_lead(step, chains[chain][0]):
            sums[chain] = step
        if step.op.members:
            next_collective = place
        for tensor in step.inputs:
            reader[tensor] = home if reader.get(tensor, home) == home else _OUTSIDE

    joined = {layer.outputs for layers in chains.values() for layer in layers}
    joined.update(step.outputs for step in sums.values())
    steps = [
        _fused(chains[place][::-1], sums.get(place), plan.specs) if place in chains else step
        for place, step in enumerate(plan.steps)
        if place in chains or step.outputs not in joined
    ]
    return replace(plan, steps=tuple(steps))


def _is_fusable(step: Node, specs: Mapping[int, Spec]) -> bool:
    if not step.op.is_pointwise or step.op.is_view or step.op.value_inputs(len(step.inputs)):
        return False
    # How a complex product is rounded may depend on its place in a vector loop.
    return all(specs[tensor].dtype.kind != "c" for tensor in step.inputs)


def _may_lead(step: Node, last: Node) -> bool:
    """The chain's result replaces the all-reduce's, so its last layer may overwrite that."""
    op = step.op
    if not isinstance(op, DistCollective) or op.operation is not CollectiveOperation.ALL_REDUCE:
        return False
    return last.op.works_in_place or step.outputs[0] not in last.inputs


def _fused(layers: Sequence[Node], leader: Node | None, specs: Mapping[int, Spec]) -> Node:
    last = layers[-1]
    if len(layers) == 1 and leader is None:
        return last
    made = {layer.outputs[0] for layer in layers}
    read = [tensor for layer in layers for tensor in layer.inputs if tensor not in made]
    operands = tuple(dict.fromkeys([*leader.outputs, *read] if leader else read))
    buffers = take_turns(layers, specs, last.outputs)
    overlays = _overlays(layers, leader.outputs if leader else (), specs)
    chain = Fused(tuple(layers), operands, buffers, overlays)
    if leader is None:
        return replace(last, op=chain, inputs=operands)
    inputs = (*leader.inputs, *operands[1:])
    return replace(leader, op=FusedAllReduce(leader.op, chain), inputs=inputs, outputs=last.outputs)


def _overlays(
    layers: Sequence[Node], occupants: Sequence[int], specs: Mapping[int, Spec]
) -> tuple[int, ...]:
    """Return the results that may overwrite each other in the output, after `occupants` have."""
    makers = {layer.outputs[0]: place for place, layer in enumerate(layers)}
    last_reads = {tensor: place for place, layer in enumerate(layers) for tensor in layer.inputs}
    first = max((last_reads[tensor] for tensor in occupants), default=0)
    first += bool(occupants) and not layers[first].op.works_in_place
    result = specs[layers[-1].outputs[0]].port
    overlays: list[int] = []
    place = len(layers) - 1
    while layers[place].op.works_in_place:
        ending = [
            tensor
            for tensor in layers[place].inputs
            if makers.get(tensor, -1) >= first
            and last_reads[tensor] == place
            and specs[tensor].port == result
        ]
        if not ending:
            break
        overlays.append(ending[0])
        place = makers[ending[0]]
    return tuple(overlays)
