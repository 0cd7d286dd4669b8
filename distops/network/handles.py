"""What users hold while they build: views of a graph, with TensorRT's attributes."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from distops.arguments import as_int
from distops.arrays import Shape
from distops.dtypes import DType
from distops.errors import in_call
from distops.network.graph import Draft, Graph, as_name
from distops.network.spec import Spec, as_shape


@contextmanager
def named_call(call: str) -> Iterator[None]:
    """Name `call` in errors about its arguments."""
    try:
        yield
    except (ValueError, TypeError) as error:
        in_call(error, call)
        raise


class Tensor:
    """An input of a network or an output of a layer."""

    __slots__ = ("_graph", "_index")

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph = graph
        self._index = index

    @property
    def name(self) -> str:
        return self._graph.names[self._index]

    @name.setter
    def name(self, name: str) -> None:
        self._graph.rename(self._index, as_name(name, "tensor.name"))

    @property
    def dtype(self) -> DType:
        return self._spec().dtype

    @property
    def shape(self) -> Shape:
        """The shape, with -1 for lengths that depend on the run or on the communicator."""
        return self._spec().shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        if self._index not in self._graph.inputs:
            raise ValueError(
                f"the shape of {self.name!r} follows from its layer. Set the shape of an input."
            )
        self._graph.change_input(self._index, Spec(self.dtype, as_shape(shape, "tensor.shape")))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Tensor)
            and other._graph is self._graph
            and other._index == self._index
        )

    def __hash__(self) -> int:
        return self._index

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self._graph.preview(self._index)}>"

    def _spec(self) -> Spec:
        spec = self._graph.preview(self._index)
        if isinstance(spec, str):
            raise ValueError(f"{self.name!r} has no shape or dtype because of {spec}")
        return spec


class Layer:
    """A layer of a network. It has a `name` and the attributes of its kind, all settable."""

    __slots__ = ("_graph", "_index")
    _graph: Graph
    _index: int

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph = graph
        self._index = index

    @property
    def name(self) -> str:
        return self._node.name

    @name.setter
    def name(self, name: str) -> None:
        self._graph.nodes[self._index] = replace(self._node, name=as_name(name, "layer.name"))

    @property
    def metadata(self) -> str:
        """Any text, such as where in a model the layer comes from. Errors quote it."""
        return self._node.metadata

    @metadata.setter
    def metadata(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"layer.metadata is {text!r}, but it must be a string.")
        self._graph.nodes[self._index] = replace(self._node, metadata=text)

    @property
    def num_inputs(self) -> int:
        return max(self._node.op.connected, default=self._required - 1) + 1

    @property
    def num_outputs(self) -> int:
        return len(self._node.outputs)

    def get_input(self, index: int) -> Tensor:
        with named_call("get_input"):
            if (position := self._position(as_int(index, "index"))) is None:
                raise self._lacks(index, self._indices())
            return Tensor(self._graph, self._node.inputs[position])

    def set_input(self, index: int, tensor: "Tensor | Layer") -> None:
        """Replace an input, or connect an optional one, which then overrides its attribute."""
        with named_call("set_input"):
            graph, op = self._graph, self._node.op
            position = self._position(index := as_int(index, "index"))
            if position is None and index not in op.optional_inputs:
                valid = sorted({*self._indices(), *op.optional_inputs})
                raise ValueError(f"index is {index}, but the inputs of {self._node} are {valid}.")
            source = tensor_index(tensor, graph, "tensor")
            if position is None:
                position = self._required + bisect(op.connected, index)
                op = replace(op, connected=tuple(sorted((*op.connected, index))))
                graph.insert_operand(self._index, position, source, op)
            else:
                graph.replace_operand(self._index, position, source)

    def get_output(self, index: int) -> Tensor:
        with named_call("get_output"):
            outputs = self._node.outputs
            if (position := as_int(index, "index")) not in range(len(outputs)):
                raise self._lacks(index, list(range(len(outputs))))
            return Tensor(self._graph, outputs[position])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._check_has(name)
        return getattr(self._node.op, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Layer, name):
            super().__setattr__(name, value)
            return
        self._check_has(name)
        op = self._node.op
        op = replace(op, **{name: op.attributes[name](value, f"layer.{name}")})
        self._graph.change_op(self._index, op)

    def __repr__(self) -> str:
        return f"<{self._node}>"

    @property
    def _node(self) -> Draft:
        return self._graph.nodes[self._index]

    @property
    def _required(self) -> int:
        """The number of inputs that it was added with."""
        return len(self._node.inputs) - len(self._node.op.connected)

    def _indices(self) -> list[int]:
        """Return TensorRT's index of each connected input."""
        return [*range(self._required), *self._node.op.connected]

    def _position(self, index: int) -> int | None:
        """Return where TensorRT's `index` is among the node's inputs, if it is connected."""
        if index in (connected := self._node.op.connected):
            return self._required + connected.index(index)
        return index if index in range(self._required) else None

    def _check_has(self, name: str) -> None:
        op = self._node.op
        if name not in op.attributes:
            raise AttributeError(
                f"a {op.kind} layer has no attribute {name!r}. It has: "
                f"{', '.join(['name', *op.attributes])}. Its tensor is layer.get_output(0)."
            )

    def _lacks(self, index: int, indices: list[int]) -> ValueError:
        return ValueError(f"index is {index}, but {self._node} has only {indices}.")


def tensor_index(value: Any, graph: Graph, argument: str) -> int:
    """Return the number in `graph` of a tensor, or of a layer's only output."""
    if isinstance(value, Layer):
        if value.num_outputs != 1:
            raise TypeError(
                f"{argument} is {value._node}, which has {value.num_outputs} outputs. Pass one, "
                "such as layer.get_output(0)."
            )
        value = value.get_output(0)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{argument} is of type {type(value).__name__}, not a tensor of the network. Pass what "
            "add_input returns or a layer's output; add_constant makes one from an array."
        )
    if value._graph is not graph:
        raise ValueError(
            f"{argument} is {value.name!r}, a tensor of another network. Add it to this one."
        )
    return value._index
