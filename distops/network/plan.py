"""One rank's plan: immutable data that pure functions make from a graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from distops.arrays import Array
from distops.network.graph import Graph, Node
from distops.network.ops.constant import Constant
from distops.network.ops.copy import Copy
from distops.network.spec import Spec


@dataclass(frozen=True)
class Plan:
    """The steps of `rank`, in order. Tensors are numbered as in the graph."""

    rank: int
    size: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    constants: Mapping[int, Array]
    steps: tuple[Node, ...]
    names: tuple[str, ...]
    specs: Mapping[int, Spec]
    # Tensors that are given one number take turns in one buffer. The rest have one each.
    buffers: Mapping[int, int] = field(default_factory=dict)


def make_plan(graph: Graph, rank: int, size: int) -> Plan:
    """Return what `rank` of `size` ranks runs, or raise ValueError or TypeError."""
    return own_outputs(hoist_constants(place(graph, rank, size)))


def place(graph: Graph, rank: int, size: int) -> Plan:
    """Return the graph as it stands for one rank, with every tensor's spec."""
    if not graph.output_ports:
        raise ValueError("the network has no outputs. Call mark_output before build.")
    steps = []
    for node in graph.in_order():
        with node.cited():
            steps.append(replace(node, op=node.op.placed(rank, size)))
    return Plan(
        rank,
        size,
        inputs=graph.input_ports.by_name(),
        outputs=graph.output_ports.by_name(),
        constants={},
        steps=tuple(steps),
        names=tuple(graph.names),
        specs=infer(steps, graph.inputs),
    )


def infer(steps: Iterable[Node], known: Mapping[int, Spec]) -> dict[int, Spec]:
    """Return `known` with the specs of all that `steps` make from it."""
    specs = dict(known)
    for step in steps:
        with step.cited():
            specs.update(step.infer(specs))
    return specs


def hoist_constants(plan: Plan) -> Plan:
    """Return a plan that holds the constant layers' values, instead of steps that make them."""
    constants = {s.outputs[0]: s.op.value for s in plan.steps if isinstance(s.op, Constant)}
    steps = tuple(step for step in plan.steps if not isinstance(step.op, Constant))
    return replace(plan, constants={**plan.constants, **constants}, steps=steps)


def own_outputs(plan: Plan) -> Plan:
    """Return a plan whose outputs share memory with no other tensor."""
    views = (step.outputs[0] for step in plan.steps if step.op.is_view)
    taken = {*plan.inputs.values(), *plan.constants, *views}
    outputs, specs = dict(plan.outputs), dict(plan.specs)
    steps, names = list(plan.steps), list(plan.names)
    for name, tensor in plan.outputs.items():
        if tensor in taken:
            outputs[name] = copy = len(names)
            names.append(name)
            specs[copy] = specs[tensor]
            steps.append(Node(name, Copy(), (tensor,), (copy,), site="mark_output"))
        taken.add(tensor)
    return replace(plan, outputs=outputs, specs=specs, steps=tuple(steps), names=tuple(names))
