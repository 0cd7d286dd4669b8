"""Adding a model's nodes to a network, and listing all that cannot be added."""

import heapq
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto
from onnx.defs import OpSchema

from distops.dtypes import DType
from distops.network.handles import Tensor
from distops.network.onnx.context import Context, Converter, Tensors
from distops.network.onnx.formulas import FORMULAS
from distops.network.onnx.model import array_of, load, port_of, value_of
from distops.network.onnx.operators import (
    CONVERTERS,
    checked_schema,
    default_attributes,
    definition,
    opset_of,
    opset_to_read,
)
from distops.network.onnx.precision import at_least, narrowed, widened, widest
from distops.network.onnx.refusal import Place, Problems
from distops.network.onnx.upgrade import upgraded

if TYPE_CHECKING:
    from distops.network.builder import Network

_DEEPEST = 100  # calls and branches within each other, which Python's stack must hold


def add_model(net: "Network", source: Any) -> None:
    model, label = load(source)
    importer = _Importer(net, model)
    importer.add_graph()
    if lines := importer.problems.lines():
        raise ValueError("\n  ".join([f"cannot take these parts of {label}:", *lines]))


@dataclass
class _Scope:
    """The main graph, a branch, or one call of a function."""

    opset: int
    # By name. None stands for one whose maker was refused, so that its readers are not blamed.
    tensors: ChainMap[str, Tensor | None] = field(default_factory=ChainMap)
    caller: Place | None = None  # the node that it lies within
    functions: tuple[FunctionProto, ...] = ()  # those that it lies within
    working: DType | None = None  # within an expanded operator, the narrowest float


class _Importer:
    def __init__(self, net: "Network", model: ModelProto) -> None:
        self.problems = Problems()
        self._net, self._model = net, model
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._cited = 0  # how many of the network's layers have their ONNX names

    def add_graph(self) -> None:
        graph, scope = self._model.graph, _Scope(opset_of(self._model.opset_import))
        self._add_weights(graph, scope)
        for value in graph.input:
            if value.name not in scope.tensors:
                scope.tensors[value.name] = None
                with self._part(Place("input", value.name)):
                    scope.tensors[value.name] = self._net.add_input(value.name, *port_of(value))
        self._add_nodes(graph.node, scope)
        for value in graph.output:
            with self._part(Place("output", value.name)):
                if (result := _lookup(value.name, scope)) is not None:
                    self._net.mark_output(result, value.name)

    def _add_weights(self, graph: GraphProto, scope: _Scope) -> None:
        for weights in graph.initializer:
            scope.tensors[weights.name] = None
            with self._part(Place("initializer", weights.name)):
                tensor = Context(self._net, 1).constant(array_of(weights), None)
                tensor.name, scope.tensors[weights.name] = weights.name, tensor
        for name in (sparse.values.name for sparse in graph.sparse_initializer):
            scope.tensors[name] = None
            why = "it is sparse. Store it as a dense tensor."
            self.problems.add(Place("initializer", name), why)

    def _add_nodes(self, nodes: Sequence[NodeProto], scope: _Scope) -> None:
        for node in _in_order(nodes):
            name = node.name or next(filter(None, node.output), node.op_type)
            place = Place(f"{node.op_type} node", name, scope.caller)
            first_new = len(self._net._graph.names)
            outputs: Tensors = [None] * len(node.output)
            with self._part(place):
                if repeated := [each for each in node.output if each and each in scope.tensors]:
                    raise ValueError(f"it makes {repeated[0]!r}, which the graph has already.")
                outputs = self._add_node(node, replace(scope, caller=place)) or outputs
                for output, tensor in zip(node.output, outputs, strict=False):
                    if output and tensor is not None and tensor._index >= first_new:
                        tensor.name = output
            scope.tensors.update(zip(node.output, outputs, strict=False))

    def _add_node(self, node: NodeProto, scope: _Scope) -> Tensors:
        """Return the node's outputs, or nothing if it comes after a node that was refused."""
        if scope.caller is not None and len(scope.caller.nesting()) > _DEEPEST:
            raise ValueError(f"functions and branches nest over {_DEEPEST} deep. Inline some.")
        name = node.op_type
        function = self._functions.get((node.domain, name, node.overload))
        schema = None if function else checked_schema(node, scope.opset)
        inputs = [_lookup(each, scope) if each else None for each in node.input]
        if any(each and x is None for each, x in zip(node.input, inputs, strict=True)):
            return []
        if function is not None:
            outputs = self._call(function, node, inputs, scope)
        elif name == "If":
            outputs = self._branch(node, inputs[0], scope)
        elif schema and (later := opset_to_read(name, scope.opset)) and later != scope.opset:
            outputs = self._upgrade(node, inputs, scope, later)
        elif name in CONVERTERS:
            outputs = self._convert(CONVERTERS[name], node, node.attribute, inputs, scope.working)
        else:
            outputs = self._expand(node, schema, inputs, scope)
        if any(node.output[len(outputs) :]):
            raise ValueError(f"it has {len(node.output)} outputs, but makes only {len(outputs)}.")
        return outputs

    def _convert(
        self,
        converter: Converter,
        node: NodeProto,
        attributes: Iterable[AttributeProto],
        inputs: Tensors,
        working: DType | None = None,
    ) -> Tensors:
        on = Context(self._net, len(node.output))
        settings = {attribute.name: value_of(attribute) for attribute in attributes}
        if working is not None and node.op_type == "Cast":
            settings["to"] = at_least(settings["to"], working)
        result = converter(on, *inputs, **settings)
        outputs = [result] if isinstance(result, Tensor) else result
        for tensor in outputs:  # attributes and inputs that were set after adding are checked here
            if isinstance(reason := self._net._graph.preview(tensor._index), str):
                raise ValueError(reason.partition("): ")[2])
        return outputs if working is None else widened(on, outputs, working)

    def _upgrade(self, node: NodeProto, inputs: Tensors, outer: _Scope, opset: int) -> Tensors:
        """Add the nodes that say the same in a later opset, all under the name of `node`."""
        function = upgraded(node, inputs, outer.opset, opset)
        given = dict(zip(function.input, inputs, strict=True))
        scope = replace(outer, opset=opset_of(function.opset_import), tensors=ChainMap(given))
        for inner in function.node:
            outputs = self._add_node(inner, scope) or [None] * len(inner.output)
            scope.tensors.update(zip(inner.output, outputs, strict=False))
        return [scope.tensors.get(name) for name in function.output]

    def _expand(self, node: NodeProto, schema: OpSchema, inputs: Tensors, scope: _Scope) -> Tensors:
        """Add an operator that is made of others. It works in wide floats, and rounds once."""
        on, working = Context(self._net, 0), widest(inputs)
        wide = widened(on, inputs, working)
        if formula := FORMULAS.get(node.op_type):
            attributes = (*default_attributes(schema), *node.attribute)
            outputs = self._convert(formula, node, attributes, wide)
        else:
            function = definition(node, schema, scope.opset, inputs)
            outputs = self._call(function, node, wide, replace(scope, working=working))
        return narrowed(on, outputs, schema, inputs)

    def _branch(self, node: NodeProto, condition: Tensor | None, outer: _Scope) -> Tensors:
        """PyTorch writes an If for each squeeze of a length that it takes for dynamic."""
        if condition is None or not (known := Context(self._net, 0).known(condition)):
            raise ValueError("its condition may change from run to run. Give fixed input shapes.")
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        graph = branches["then_branch" if known[0] else "else_branch"]
        if len(graph.output) != len(node.output):
            raise ValueError(
                f"it has {len(node.output)} outputs, and its branch {len(graph.output)}."
            )
        scope = replace(outer, tensors=outer.tensors.new_child())
        self._add_weights(graph, scope)
        self._add_nodes(graph.node, scope)
        return [_lookup(value.name, scope) for value in graph.output]

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Tensors, outer: _Scope
    ) -> Tensors:
        if any(function is each for each in outer.functions):
            raise ValueError("its function calls itself.")
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        scope = replace(
            outer,
            opset=opset_of(function.opset_import, outer.opset),
            tensors=ChainMap({**given}),
            functions=(*outer.functions, function),
        )
        absent = set(function.input) - given.keys()
        self._add_nodes([_bound(each, node, function, absent) for each in function.node], scope)
        return [
            _lookup(name, scope) if wanted else None
            for name, wanted in zip(function.output, node.output, strict=False)
        ]

    @contextmanager
    def _part(self, place: Place) -> Iterator[None]:
        """Note a part's error, and have the layers that it adds cite it at build and in a run."""
        try:
            yield
        except (ValueError, TypeError) as error:
            self.problems.add(place, str(error))
        layers = self._net._graph.nodes
        for index in range(self._cited, len(layers)):
            layers[index] = replace(layers[index], name=place.name, site=f"ONNX {place}")
        self._cited = len(layers)


def _lookup(name: str, scope: _Scope) -> Tensor | None:
    if name not in scope.tensors:
        raise ValueError(f"it needs {name!r}, which nothing makes, or only a cycle of nodes.")
    return scope.tensors[name]


def _bound(
    node: NodeProto, call: NodeProto, function: FunctionProto, absent: set[str]
) -> NodeProto:
    """Return a function's node with the call's attributes, and without the inputs it omits."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    bound = NodeProto()
    bound.CopyFrom(node)
    bound.input[:] = ["" if name in absent else name for name in node.input]
    del bound.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if not reference or reference in given:
            bound.attribute.append(given[reference] if reference else attribute)
            bound.attribute[-1].name = attribute.name
            for inner in bound.attribute[-1].g.node:
                inner.CopyFrom(_bound(inner, call, function, absent))
    return bound


def _reads(node: NodeProto) -> Iterator[str]:
    """Yield the names that a node reads, also from within its branches."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _in_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes in the file's order, but each after those that feed it, and cycles last."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    awaited = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    readers = defaultdict(list)
    for at, feeders in enumerate(awaited):
        for feeder in feeders:
            readers[feeder].append(at)
    ready = [at for at, feeders in enumerate(awaited) if not feeders]
    while ready:
        done = heapq.heappop(ready)
        yield nodes[done]
        for at in readers[done]:
            awaited[at].remove(done)
            if not awaited[at]:
                heapq.heappush(ready, at)
    yield from (node for node, feeders in zip(nodes, awaited, strict=True) if feeders)
