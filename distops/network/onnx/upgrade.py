"""Old nodes in the form of a later opset, by onnx.version_converter.

It is given one node at a time. A whole model may pass protobuf's 2 GB or hold nodes out of order,
and the converter neither enters functions nor knows the shapes after a DistCollective.
"""

from collections.abc import Sequence
from functools import lru_cache

from onnx import FunctionProto, NodeProto, TensorProto, helper, version_converter
from onnx.shape_inference import InferenceError

from distops.network.handles import Tensor

_Type = tuple[int, int]  # an element type and a number of dimensions
_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_ALLOWS_ZERO = 14  # the first opset whose Reshape can make a length of 0


def upgraded(
    node: NodeProto, inputs: Sequence[Tensor | None], opset: int, later: int
) -> FunctionProto:
    """Return the nodes that mean what `node` means in `opset`, in an opset from `later` on."""
    bare = NodeProto(
        op_type=node.op_type,
        input=[name and f"input{at}" for at, name in enumerate(node.input)],
        output=[name and f"output{at}" for at, name in enumerate(node.output)],
        attribute=node.attribute,
    )
    types = tuple(x and (helper.np_dtype_to_tensor_dtype(x.dtype), len(x.shape)) for x in inputs)
    return _convert(bare.SerializeToString(), types, opset, max(later, _ALLOWS_ZERO))


@lru_cache(maxsize=1024)  # the converter takes milliseconds to start, and models repeat themselves
def _convert(text: bytes, types: tuple[_Type | None, ...], opset: int, later: int) -> FunctionProto:
    node = NodeProto.FromString(text)
    given = {name: kind for name, kind in zip(node.input, types, strict=True) if kind}
    # It writes Clip's bounds and Pad's value as float32 whatever the input, so they are cast after.
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT if t in _FLOATS else t, [None] * ndim)
        for name, (t, ndim) in given.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
    )
    try:
        graph = version_converter.convert_version(model, later).graph
    except (RuntimeError, version_converter.ConvertError, InferenceError) as error:
        why = str(error).rpartition("` failed: ")[2]  # after the place in onnx's source
        raise ValueError(f"onnx cannot convert it from opset {opset} to {later}: {why}") from None
    nodes = [helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer]
    for each in graph.node:
        if each.op_type == "Reshape" != node.op_type:  # back to the shape of Softmax's input
            each.attribute.append(helper.make_attribute("allowzero", 1))
        nodes += _cast_to(given["input0"][0], each, opset)
    imports = [helper.make_opsetid("", later)]
    return FunctionProto(input=node.input, output=node.output, node=nodes, opset_import=imports)


def _cast_to(element_type: int, node: NodeProto, opset: int) -> list[NodeProto]:
    """Return the node, and a cast if onnx has not given its last output the input's type."""
    is_number = node.op_type == "Constant" and node.attribute[0].t.data_type == TensorProto.FLOAT
    is_old_mask = node.op_type == "Dropout" and opset < 10 and any(node.output[1:])
    if not (is_number or is_old_mask):
        return [node]
    name = node.output[-1]
    node.output[-1] = f"{name} uncast"
    return [node, helper.make_node("Cast", node.output[-1:], [name], to=element_type)]
