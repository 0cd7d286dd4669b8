"""A network's contents as data. Tensors are numbers."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distops.network.evaluate import infer_with_values
from distops.network.ops.base import Op
from distops.network.spec import Spec


@dataclass(frozen=True)
class Node:
    """An op and its connections. `site` is the user's line that added it."""

    name: str
    op: Op
    inputs: tuple[int, ...]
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


@dataclass
class Graph:
    """What has been added so far. Only the builder and its handles change it."""

    names: list[str] = field(default_factory=list)  # by tensor
    inputs: dict[int, Spec] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[tuple[int, str | None]] = field(default_factory=list)  # None: the tensor's name
    # Specs as far as they are known without a communicator, kept so that adding is not quadratic.
    _previews: dict[int, Spec | str] = field(default_factory=dict)  # or why there is none
    _makers: dict[int, int] = field(default_factory=dict)  # each tensor's node
    _readers: dict[int, list[int]] = field(default_factory=dict)  # the nodes that ever read it

    def named_outputs(self) -> list[tuple[str, int]]:
        return [(name or self.names[tensor], tensor) for tensor, name in self.outputs]

    def add_node(self, op: Op, inputs: tuple[int, ...], site: str) -> int:
        """Add a node with new output tensors, and return its index."""
        index, first = len(self.nodes), len(self.names)
        name = f"{op.kind}_{index}"
        outputs = tuple(range(first, first + op.output_count))
        self.names.extend(f"{name}:{at}" for at in range(op.output_count))
        self._makers.update(dict.fromkeys(outputs, index))
        self.nodes.append(Node(name, op, inputs, outputs, site))
        self._note_readers(index)
        return index

    def change_input(self, tensor: int, spec: Spec) -> None:
        self.inputs[tensor] = spec
        self._forget(self._readers.get(tensor, ()))

    def change_node(self, index: int, node: Node) -> None:
        self.nodes[index] = node
        self._note_readers(index)
        self._forget([index])

    def depends_on(self, tensor: int, index: int) -> bool:
        """Return whether a node must run before `tensor` exists."""
        if tensor in self.inputs:
            return False
        maker = self._makers[tensor]
        is_read = any(output in self._readers for output in self.nodes[index].outputs)
        return maker == index or (is_read and index in self._after_their_inputs([maker], set()))

    def in_order(self) -> list[Node]:
        """Return the nodes in the order of adding, but each after those that feed it."""
        order = self._after_their_inputs(range(len(self.nodes)), set())
        return [self.nodes[index] for index in order]

    def preview(self, tensor: int) -> Spec | str:
        """Return a tensor's spec, or the error of the layer whose attributes leave it none."""
        if tensor in self.inputs:
            return self.inputs[tensor]
        if tensor not in self._previews:
            for index in self._after_their_inputs([self._makers[tensor]], self._previews):
                self._previews.update(self._preview_outputs(self.nodes[index]))
        return self._previews[tensor]

    def _note_readers(self, index: int) -> None:
        for tensor in self.nodes[index].inputs:
            self._readers.setdefault(tensor, []).append(index)

    def _forget(self, nodes: Iterable[int]) -> None:
        stale = list(nodes)
        while stale:
            for tensor in self.nodes[stale.pop()].outputs:
                if self._previews.pop(tensor, None) is not None:
                    stale += self._readers.get(tensor, ())

    def _after_their_inputs(self, nodes: Iterable[int], given: Container[int]) -> dict[int, None]:
        """Return `nodes` and all that feed them, in order, apart from the makers of `given`."""
        ordered: dict[int, None] = {}
        waiting = list(nodes)[::-1]  # no recursion, since networks can be deep
        while waiting:
            inputs = self.nodes[waiting[-1]].inputs
            makers = {self._makers[at] for at in inputs if at in self._makers and at not in given}
            if missing := [maker for maker in makers if maker not in ordered]:
                waiting += sorted(missing, reverse=True)
            else:
                ordered[waiting.pop()] = None
        return ordered

    def _preview_outputs(self, node: Node) -> Mapping[int, Spec | str]:
        specs = {}
        for tensor in node.inputs:
            spec = self.inputs.get(tensor) or self._previews[tensor]
            if isinstance(spec, str):
                return dict.fromkeys(node.outputs, spec)
            specs[tensor] = spec
        try:
            with node.cited():
                return node.infer(specs)
        except (ValueError, TypeError) as error:
            return dict.fromkeys(node.outputs, str(error))


def as_name(value: Any, argument: str = "name") -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} is {value!r}, but it must be a string.")
    if not value:
        raise ValueError(f"{argument} is empty. Pass a name.")
    return value
