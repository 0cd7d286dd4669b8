"""A network's contents as data. Tensors are numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distops.network.evaluate import infer_with_values
from distops.network.ops.base import Op
from distops.network.order import Order
from distops.network.ports import Ports
from distops.network.previews import Fault, Previews
from distops.network.spec import Spec


@dataclass(frozen=True)
class Node:
    """An op and its connections. `site` is the user's line that added it."""

    name: str
    op: Op
    inputs: Sequence[int]
    outputs: tuple[int, ...]
    site: str
    metadata: str = ""

    def infer(self, specs: Mapping[int, Spec]) -> dict[int, Spec]:
        """Return the specs of the node's outputs, given those of the tensors before it."""
        results = infer_with_values(self.op, [specs[tensor] for tensor in self.inputs])
        return dict(zip(self.outputs, results, strict=True))

    def cited(self) -> "_Citation":
        """Point errors that are found after the layer was added back to its line."""
        return _Citation(self)

    def __str__(self) -> str:
        metadata = f", metadata {self.metadata!r}" if self.metadata else ""
        return f"layer {self.name!r} ({self.op}, added at {self.site}{metadata})"


@dataclass(slots=True)
class _Citation:
    """A class, since a generator would add microseconds to each layer when shapes change."""

    node: Node

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ValueError | TypeError):
            error.args = (f"{self.node}: {error}",)
        elif isinstance(error, MemoryError):  # NumPy's ignores its args
            error.add_note(f"It happened in {self.node}.")


@dataclass(frozen=True)
class Draft(Node):
    """A node of a graph. Its inputs change in place, since a layer may have thousands."""

    inputs: list[int]


class Graph:
    """What has been added so far. Only the builder and its handles change it."""

    def __init__(self) -> None:
        self.names: list[str] = []  # by tensor
        self.inputs: dict[int, Spec] = {}
        self.nodes: list[Draft] = []
        self._makers: dict[int, int] = {}  # each tensor's node
        self.input_ports = Ports("inputs", self.names)
        self.output_ports = Ports("outputs", self.names)
        self._order = Order()
        self._previews = Previews(self.nodes, self._makers, self._order)

    def add_input(self, name: str, spec: Spec) -> int:
        """Add an input, and return its tensor."""
        tensor = len(self.names)
        self.input_ports.check_free(name, tensor)
        self.names.append(name)
        self.input_ports.add(tensor)
        self.change_input(tensor, spec)
        return tensor

    def add_node(self, op: Op, inputs: Sequence[int], site: str) -> int:
        """Add a node with new output tensors, and return its index."""
        index, first = len(self.nodes), len(self.names)
        name = f"{op.kind}_{index}"
        outputs = tuple(range(first, first + op.output_count))
        self.names.extend(f"{name}:{at}" for at in range(op.output_count))
        self._makers.update(dict.fromkeys(outputs, index))
        self.nodes.append(Draft(name, op, list(inputs), outputs, site))
        self._order.add([self._makers[tensor] for tensor in inputs if tensor in self._makers])
        self._previews.added(index)
        return index

    def rename(self, tensor: int, name: str) -> None:
        old, self.names[tensor] = self.names[tensor], name
        self.input_ports.renamed(tensor, old)
        self.output_ports.renamed(tensor, old)

    def change_input(self, tensor: int, spec: Spec) -> None:
        self.inputs[tensor] = spec
        self._previews.put(tensor, spec)

    def change_op(self, index: int, op: Op) -> None:
        self.nodes[index] = replace(self.nodes[index], op=op)
        self._previews.changed(index)

    def replace_operand(self, index: int, position: int, tensor: int) -> None:
        self._connect(index, tensor)
        inputs = self.nodes[index].inputs
        old, inputs[position] = inputs[position], tensor
        if old in self._makers:
            self._order.disconnect(self._makers[old], index)
        self._previews.rewired(index, old, tensor)

    def insert_operand(self, index: int, position: int, tensor: int, op: Op) -> None:
        """Give a node one more input, and the `op` that expects it."""
        self._connect(index, tensor)
        self.nodes[index].inputs.insert(position, tensor)
        self.change_op(index, op)

    def in_order(self) -> list[Node]:
        """Return copies of the nodes in the order of adding, but each after those that feed it."""
        order = self._order.with_feeders(range(len(self.nodes)), lambda _: False)
        return [
            Node(node.name, node.op, tuple(node.inputs), node.outputs, node.site, node.metadata)
            for node in map(self.nodes.__getitem__, order)
        ]

    def preview(self, tensor: int) -> Spec | str:
        """Return a tensor's spec, or the error of the layer whose attributes leave it none."""
        spec = self._previews.get(tensor)
        return f"{self.nodes[spec.node]}: {spec.message}" if isinstance(spec, Fault) else spec

    def _connect(self, index: int, tensor: int) -> None:
        if tensor in self._makers and not self._order.connect(self._makers[tensor], index):
            raise ValueError(
                f"tensor is {self.names[tensor]!r}, which is computed from {self.nodes[index]}. A "
                "network has no cycles: pass a tensor that does not depend on this layer."
            )


def as_name(value: Any, argument: str = "name") -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} is {value!r}, but it must be a string.")
    if not value:
        raise ValueError(f"{argument} is empty. Pass a name.")
    return value
