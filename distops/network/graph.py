"""A network's contents as data. Tensors are numbers; nodes come after those that feed them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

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

    def infer(self, specs: Mapping[int, Spec]) -> dict[int, Spec]:
        """Return the specs of the node's outputs, given those of the tensors before it."""
        results = self.op.infer(*(specs[tensor] for tensor in self.inputs))
        return dict(zip(self.outputs, results, strict=True))

    @contextmanager
    def cited(self) -> Iterator[None]:
        """Point errors that are found after the layer was added back to its line."""
        try:
            yield
        except (ValueError, TypeError) as error:
            error.args = (f"{self}: {error}",)
            raise

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.op}, added at {self.site})"


@dataclass
class Graph:
    """What has been added so far. Only the builder and its handles change it."""

    names: list[str] = field(default_factory=list)  # by tensor
    inputs: dict[int, Spec] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[tuple[int, str | None]] = field(default_factory=list)  # None: the tensor's name
    # Specs as far as they are known without a communicator, kept so that adding is not quadratic.
    _previews: dict[int, Spec | str] = field(default_factory=dict)  # or why there is none
    _previewed: int = 0  # nodes

    def named_outputs(self) -> list[tuple[str, int]]:
        return [(name or self.names[tensor], tensor) for tensor, name in self.outputs]

    def change_input(self, tensor: int, spec: Spec) -> None:
        self.inputs[tensor] = spec
        self._previewed = 0

    def change_node(self, index: int, node: Node) -> None:
        self.nodes[index] = node
        self._previewed = min(self._previewed, index)

    def preview(self, tensor: int) -> Spec | str:
        """Return a tensor's spec, or the error of the layer whose attributes leave it none."""
        if tensor in self.inputs:
            return self.inputs[tensor]
        while self._previewed < len(self.nodes):
            node = self.nodes[self._previewed]
            self._previews.update(self._preview_outputs(node))
            self._previewed += 1
        return self._previews[tensor]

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
