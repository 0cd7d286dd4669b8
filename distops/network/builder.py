"""The calls that put a network together."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Self

from distops._core import StandardFloatMode, call_site
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.comm.world import solo
from distops.dtypes import as_dtype
from distops.enums import (
    ActivationType,
    CollectiveOperation,
    DataType,
    ElementWiseOperation,
    GatherMode,
    MatrixOperation,
    ReduceOperation,
    TopKOperation,
    UnaryOperation,
)
from distops.network.deadlock import check_exchanges, exchanges
from distops.network.device import as_device
from distops.network.engine import Engine
from distops.network.graph import Graph, as_name
from distops.network.handles import Layer, Tensor, named_call, tensor_index
from distops.network.ops.activation import Activation
from distops.network.ops.axes import default_axis
from distops.network.ops.base import Op
from distops.network.ops.cast import Cast
from distops.network.ops.collective import DistCollective
from distops.network.ops.concatenation import Concatenation, check_joinable
from distops.network.ops.constant import Constant
from distops.network.ops.elementwise import ElementWise
from distops.network.ops.gather import Gather
from distops.network.ops.matmul import MatrixMultiply
from distops.network.ops.normalization import Normalization
from distops.network.ops.reduce import Reduce
from distops.network.ops.select import Select
from distops.network.ops.shape import ShapeOf
from distops.network.ops.shuffle import Shuffle
from distops.network.ops.slice import Slice
from distops.network.ops.softmax import Softmax
from distops.network.ops.topk import TopK
from distops.network.ops.unary import Unary
from distops.network.passes import schedule, simplify
from distops.network.plan import make_plan
from distops.network.spec import Spec, as_shape


class Network:
    """One rank's layers. Methods and argument order are those of TensorRT's Python API."""

    def __init__(self) -> None:
        self._graph = Graph()

    @classmethod
    def from_onnx(cls, path_or_model: Any) -> Self:
        """Return the network of an ONNX file, with its external data, or of an `onnx.ModelProto`.

        Raises one ValueError that names every node that it cannot take.
        """
        if find_spec("onnx") is None:
            raise ModuleNotFoundError(
                "from_onnx needs the onnx package. Run: pip install 'distops[onnx]'", name="onnx"
            )
        from distops.network.onnx.importer import add_model

        net = cls()
        with named_call("from_onnx"):
            add_model(net, path_or_model)
        return net

    def add_input(self, name: str, dtype: Any, shape: Iterable[int]) -> Tensor:
        """Add a tensor that `engine.run` is given. A length of -1 may change from run to run."""
        with named_call("add_input"):
            spec = Spec(as_dtype(dtype), as_shape(shape))
            if spec.dtype.hasobject:
                raise TypeError(f"dtype {spec.dtype} holds Python objects. Use a numeric dtype.")
            return Tensor(self._graph, self._graph.add_input(as_name(name), spec))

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

    def add_unary(self, input: Tensor | Layer, op: UnaryOperation | str) -> Layer:
        """Add a function of each element."""
        with named_call("add_unary"):
            return self._add(Unary.with_attributes(op=op), input=input)

    def add_activation(self, input: Tensor | Layer, type: ActivationType | str) -> Layer:
        """Add an activation function. Some read the layer's `alpha` and `beta`."""
        with named_call("add_activation"):
            return self._add(Activation.with_attributes(type=type), input=input)

    def add_softmax(self, input: Tensor | Layer) -> Layer:
        """Add a softmax along `layer.axes`: at first the third axis from the end, or else 0."""
        with named_call("add_softmax"):
            return self._add(Softmax(), input=input)

    def add_normalization(
        self,
        input: Tensor | Layer,
        scale: Tensor | Layer,
        bias: Tensor | Layer,
        axesMask: int | Iterable[int],
    ) -> Layer:
        """Add a normalization over `axesMask`. With groups, each has one scale and bias."""
        with named_call("add_normalization"):
            op = Normalization.with_attributes(axes=axesMask)
            return self._add_unfinished(op, input=input, scale=scale, bias=bias)

    def add_normalization_v2(
        self,
        input: Tensor | Layer,
        scale: Tensor | Layer,
        bias: Tensor | Layer,
        axesMask: int | Iterable[int],
    ) -> Layer:
        """`add_normalization` with a scale and bias for each channel, even with groups."""
        with named_call("add_normalization_v2"):
            op = replace(Normalization.with_attributes(axes=axesMask), is_v2=True)
            return self._add_unfinished(op, input=input, scale=scale, bias=bias)

    def add_shuffle(self, input: Tensor | Layer) -> Layer:
        """Add the layer's `first_transpose`, `reshape_dims` and `second_transpose`, once set."""
        with named_call("add_shuffle"):
            return self._add(Shuffle(), input=input)

    def add_slice(
        self,
        input: Tensor | Layer,
        start: Iterable[int],
        shape: Iterable[int],
        stride: Iterable[int],
    ) -> Layer:
        """Add a tensor of `shape` whose element i is input[start + i * stride]."""
        with named_call("add_slice"):
            op = Slice.with_attributes(start=start, shape=shape, stride=stride)
            return self._add_unfinished(op, input=input)

    def add_concatenation(self, inputs: Iterable[Tensor | Layer]) -> Layer:
        """Join tensors along `layer.axis`: at first the third axis from the end, or else 0."""
        with named_call("add_concatenation"):
            if not isinstance(inputs, Iterable):
                raise TypeError(f"inputs is {inputs!r}, but it must be a list of tensors.")
            operands = {f"inputs[{at}]": tensor for at, tensor in enumerate(inputs)}
            if not operands:
                raise ValueError("inputs is empty. Pass at least one tensor.")
            specs = [self._spec(tensor, name) for name, tensor in operands.items()]
            check_joinable(specs)
            op = Concatenation(default_axis(len(specs[0].shape)))
            return self._add_unfinished(op, **operands)

    def add_gather(self, input: Tensor | Layer, indices: Tensor | Layer, axis: int) -> Layer:
        """Add the slices of `input` at `indices` along `axis`. An index out of range gives 0."""
        with named_call("add_gather"):
            return self._add(Gather.with_attributes(axis=axis), input=input, indices=indices)

    def add_gather_v2(
        self, input: Tensor | Layer, indices: Tensor | Layer, mode: GatherMode | str
    ) -> Layer:
        """Add a gather of slices, elements or coordinates. `layer.axis` is at first 0."""
        with named_call("add_gather_v2"):
            op = Gather.with_attributes(mode=mode)
            return self._add_unfinished(op, input=input, indices=indices)

    def add_select(
        self, condition: Tensor | Layer, then_input: Tensor | Layer, else_input: Tensor | Layer
    ) -> Layer:
        """Add `numpy.where`, for a bool condition and two tensors of one dtype."""
        with named_call("add_select"):
            return self._add(
                Select(), condition=condition, then_input=then_input, else_input=else_input
            )

    def add_topk(
        self,
        input: Tensor | Layer,
        op: TopKOperation | str,
        k: int,
        axes: int | Iterable[int],
        indices_type: Any = DataType.INT32,
    ) -> Layer:
        """Add the `k` most extreme values along one axis, in order, and their indices."""
        with named_call("add_topk"):
            layer = TopK.with_attributes(op=op, k=k, axes=axes, indices_type=indices_type)
            return self._add(layer, input=input)

    def add_cast(self, input: Tensor | Layer, to_type: Any) -> Layer:
        """Add a conversion. Floats become integers by truncating and saturating, and NaN is 0."""
        with named_call("add_cast"):
            return self._add(Cast.with_attributes(to_type=to_type), input=input)

    def add_shape(self, input: Tensor | Layer) -> Layer:
        """Add the shape of `input`, as a vector of int64."""
        with named_call("add_shape"):
            return self._add(ShapeOf(), input=input)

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
                graph.output_ports.check_free(as_name(name), index)
        graph.output_ports.add(index, name)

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
            with StandardFloatMode():  # folding constants is arithmetic
                plan = simplify(make_plan(self._graph, comm.rank, comm.size), place.is_gpu)
            plan = replace(plan, constants=place.keep(plan.constants))
        except Exception as error:
            extension.refuse(comm, "build", error)
        in_order = extension.sums_in_rank_order(comm, place.is_gpu)
        by_rank = comm.allgather_object(exchanges(plan, place.is_gpu, in_order))
        check_exchanges(by_rank)
        return Engine(schedule(plan, by_rank, place.is_gpu), comm, place)

    def _add(self, op: Op, **operands: Tensor | Layer) -> Layer:
        return self._connect(op, operands)

    def _add_unfinished(self, op: Op, **operands: Tensor | Layer) -> Layer:
        """Add a layer whose shapes may fit only once its attributes are set. Build checks them."""
        return self._connect(op, operands, ValueError)

    def _connect(
        self, op: Op, operands: Mapping[str, Tensor | Layer], *left_to_build: type[Exception]
    ) -> Layer:
        graph = self._graph
        inputs = tuple(tensor_index(value, graph, name) for name, value in operands.items())
        specs = [spec for spec in map(graph.preview, inputs) if isinstance(spec, Spec)]
        if len(specs) == len(inputs):  # else an earlier layer is at fault, and build will say so
            with suppress(*left_to_build):
                op.infer(*specs)
        return Layer(graph, graph.add_node(op, inputs, call_site()))

    def _spec(self, tensor: Tensor | Layer, argument: str) -> Spec:
        return Tensor(self._graph, tensor_index(tensor, self._graph, argument))._spec()
