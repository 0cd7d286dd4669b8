"""The calls that put a network together."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from distops.comm.callsite import call_site
from distops.comm.communicator import Communicator
from distops.comm.world import solo
from distops.dtypes import as_dtype
from distops.enums import (
    CollectiveOperation,
    ElementWiseOperation,
    MatrixOperation,
    ReduceOperation,
)
from distops.network.deadlock import check_exchanges, exchanges
from distops.network.device import as_device
from distops.network.engine import Engine
from distops.network.graph import Graph, as_name
from distops.network.handles import Layer, Tensor, named_call, tensor_index
from distops.network.ops.base import Op
from distops.network.ops.collective import DistCollective
from distops.network.ops.constant import Constant
from distops.network.ops.elementwise import ElementWise
from distops.network.ops.matmul import MatrixMultiply
from distops.network.ops.reduce import Reduce
from distops.network.plan import by_name, make_plan
from distops.network.spec import Spec, as_shape


class Network:
    """One rank's layers. Methods and argument order are those of TensorRT's Python API."""

    def __init__(self) -> None:
        self._graph = Graph()

    def add_input(self, name: str, dtype: Any, shape: Iterable[int]) -> Tensor:
        """Add a tensor that `engine.run` is given. A length of -1 may change from run to run."""
        graph = self._graph
        tensor = len(graph.names)
        with named_call("add_input"):
            spec = Spec(as_dtype(dtype), as_shape(shape))
            if spec.dtype.hasobject:
                raise TypeError(f"dtype {spec.dtype} holds Python objects. Use a numeric dtype.")
            named = [(graph.names[other], other) for other in graph.inputs]
            by_name([*named, (as_name(name), tensor)], "inputs")
        graph.names.append(name)
        graph.inputs[tensor] = spec
        return Tensor(graph, tensor)

    def add_constant(self, shape: Iterable[int], weights: Any) -> Layer:
        """Add a copy of `weights`, read in C order into `shape`."""
        with named_call("add_constant"):
            return self._add(Constant.with_attributes(shape=shape, weights=weights))

    def add_reduce(
        self,
        input: Tensor | Layer,
        op: ReduceOperation | str,
        axes: int | Iterable[int],
        keep_dims: bool,
    ) -> Layer:
        """Add `distops.reduce`. `axes` is a bitmask, in which bit 0 is axis 0, or a tuple."""
        with named_call("add_reduce"):
            layer = Reduce.with_attributes(op=op, axes=axes, keep_dims=keep_dims)
            return self._add(layer, input=input)

    def add_elementwise(
        self, input1: Tensor | Layer, input2: Tensor | Layer, op: ElementWiseOperation | str
    ) -> Layer:
        """Add `distops.elementwise` of two tensors of one dtype, which broadcast as in NumPy."""
        with named_call("add_elementwise"):
            return self._add(ElementWise.with_attributes(op=op), input1=input1, input2=input2)

    def add_matrix_multiply(
        self,
        input0: Tensor | Layer,
        op0: MatrixOperation | str,
        input1: Tensor | Layer,
        op1: MatrixOperation | str,
    ) -> Layer:
        """Add `distops.matrix_multiply` of two tensors of one dtype."""
        with named_call("add_matrix_multiply"):
            op = MatrixMultiply.with_attributes(op0=op0, op1=op1)
            return self._add(op, input0=input0, input1=input1)

    def add_dist_collective(
        self,
        input: Tensor | Layer,
        dist_collective_op: CollectiveOperation | str,
        reduce_op: ReduceOperation | str,
        root: int = -1,
        groups: Iterable[int] | None = None,
    ) -> Layer:
        """Add a collective along axis 0.

        `reduce_op` is NONE exactly when the collective does not reduce. `groups` is one ordered
        list of the communicator's ranks, by default all; a rank outside it passes `input`
        through. `root` is a rank of the communicator.
        """
        with named_call("add_dist_collective"):
            op = DistCollective.from_arguments(dist_collective_op, reduce_op, root, groups, None)
            return self._add(op, input=input)

    def addDistCollective(
        self,
        input: Tensor | Layer,
        dist_collective_op: CollectiveOperation | str,
        reduce_op: ReduceOperation | str,
        root: int = -1,
        groups: Iterable[int] | None = None,
        groupSize: int | None = None,
    ) -> Layer:
        """`add_dist_collective` as C++ spells it. `groupSize` is len(groups), or 0 for all."""
        with named_call("addDistCollective"):
            op = DistCollective.from_arguments(
                dist_collective_op, reduce_op, root, groups, groupSize
            )
            return self._add(op, input=input)

    def mark_output(self, tensor: Tensor | Layer, name: str | None = None) -> None:
        """Have `engine.run` return `tensor`, under `name` or else the tensor's name at build."""
        graph = self._graph
        with named_call("mark_output"):
            index = tensor_index(tensor, graph, "tensor")
            if name is not None:
                by_name([*graph.named_outputs(), (as_name(name), index)], "outputs")
        graph.outputs.append((index, name))

    def build(self, comm: Communicator | None = None, *, device: str = "cpu") -> Engine:
        """Return this rank's engine, which later changes to the network do not affect.

        Every rank of `comm` calls it; without `comm` the network runs alone. It raises
        MismatchError on all ranks if their collectives differ or would deadlock. `device` is
        'cpu', 'cuda' for CuPy's current GPU, or one such as 'cuda:1'.
        """
        if comm is None:
            comm = solo()
        elif not isinstance(comm, Communicator):
            raise TypeError(
                f"build: comm is of type {type(comm).__name__}. Pass what distops.init() returns, "
                "or nothing for one rank."
            )
        try:
            place = as_device(device)
            plan = make_plan(self._graph, comm.rank, comm.size)
            plan = replace(plan, constants=place.keep(plan.constants))
        except Exception as error:
            comm._refuse("build", error)
        check_exchanges(comm.allgather_object(exchanges(plan, place.is_gpu)))
        return Engine(plan, comm, place)

    def _add(self, op: Op, **operands: Tensor | Layer) -> Layer:
        graph = self._graph
        inputs = tuple(tensor_index(value, graph, name) for name, value in operands.items())
        specs = [spec for spec in map(graph.preview, inputs) if isinstance(spec, Spec)]
        if len(specs) == len(inputs):  # else an earlier layer is at fault, and build will say so
            op.infer(*specs)
        return Layer(graph, graph.add_node(op, inputs, call_site()))
