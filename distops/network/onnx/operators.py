"""What a node's operator means in a model's opset: a converter, or a function of other nodes."""

from collections.abc import Iterable, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto
from onnx.checker import ValidationError
from onnx.defs import OpSchema

from distops.network.handles import Tensor
from distops.network.onnx import computing, moving

CONVERTERS = computing.CONVERTERS | moving.CONVERTERS
_OLDEST = 7  # before it, operands broadcast by other rules
_FIRST_READ = 13
_STANDARD = ("", "ai.onnx")


def opset_of(imports: Iterable[OperatorSetIdProto], default: int = 0) -> int:
    return next((each.version for each in imports if each.domain in _STANDARD), default)


def checked_schema(node: NodeProto, opset: int) -> OpSchema | None:
    """Raise ValueError unless the node is well formed and can be taken, whatever its inputs.

    Return its operator's schema, which DistCollective lacks.
    """
    name = node.op_type
    if name == "DistCollective":
        return None
    if node.domain not in _STANDARD or not onnx.defs.has(name):
        raise ValueError(f"the operator {node.domain}{'.' * bool(node.domain)}{name} is unknown.")
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise ValueError(f"the opset is {opset}, but onnx knows only up to {newest}. Upgrade it.")
    if not onnx.defs.has(name, opset):
        raise ValueError(f"opset {opset} has no such operator. Export with a later opset.")
    schema = onnx.defs.get_schema(name, opset)
    if name == "If":  # whose branches the checker cannot judge apart from the graph around them
        if len(node.input) != 1 or {a.name for a in node.attribute} != schema.attributes.keys():
            raise ValueError("it needs a condition, a then_branch and an else_branch.")
        return schema
    if opset_to_read(name, opset) is None:
        raise ValueError("the operator is not supported.")
    if opset < _OLDEST and not _is_unchanged(schema, _OLDEST):
        raise ValueError(
            f"the opset is {opset}, and the operator has changed since. Export with opset "
            f"{_OLDEST} or later."
        )
    _check_form(node, opset)
    return schema


@cache
def opset_to_read(name: str, opset: int) -> int | None:
    """Return the first opset from `opset` on whose form of an operator is read, if any.

    The converters know the forms from opset 13 on, and other operators need a function body.
    """
    for later in range(opset, onnx.defs.onnx_opset_version() + 1):
        schema = onnx.defs.get_schema(name, later)
        # A Constant only gained attributes, and its weights should not go through the converter.
        is_current = (
            later >= _FIRST_READ or name == "Constant" or _is_unchanged(schema, _FIRST_READ)
        )
        if is_current and (name in CONVERTERS or _is_function(schema)):
            return later
    return None


def definition(
    node: NodeProto, schema: OpSchema, opset: int, inputs: Sequence[Tensor | None]
) -> FunctionProto:
    """Return the function by which ONNX defines an operator."""

    def nearest(versions: Iterable[int]) -> int:
        return min(versions, key=lambda version: (version > opset, abs(opset - version)))

    if schema.has_function:
        text = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    else:
        text = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_of(x).SerializeToString() for x in inputs],
        )
    function = FunctionProto.FromString(text)
    if not function.node:
        raise ValueError("ONNX defines the operator for other inputs or attributes than these.")
    function.attribute_proto.extend(default_attributes(schema))
    return function


def default_attributes(schema: OpSchema) -> list[AttributeProto]:
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return [default for default in defaults if default.name]


def _is_unchanged(schema: OpSchema, opset: int) -> bool:
    return bool(onnx.defs.get_schema(schema.name, opset).since_version == schema.since_version)


def _is_function(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _check_form(node: NodeProto, opset: int) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(_STANDARD, opset)
    try:
        onnx.checker.check_node(node, context)
    except ValidationError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _type_of(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    lengths = [None if length < 0 else length for length in x.shape]
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(x.dtype), lengths
    )
