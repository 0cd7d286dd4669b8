"""ONNX's files and messages as plain values."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from distops.arrays import Array
from distops.dtypes import ARITHMETIC, DType
from distops.kernels.shapes import DYNAMIC
from distops.network.onnx.external_data import load_external_data
from distops.network.spec import Port


def load(source: Any) -> tuple[ModelProto, str]:
    """Return the model with all its data, and what errors call it."""
    if isinstance(source, ModelProto):
        model, label = source, "the model"
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        model = _read(label)
        load_external_data(_tensors(model), label)
    else:
        raise TypeError(
            f"path_or_model is of type {type(source).__name__}. Pass the path of an .onnx file, or "
            "an onnx.ModelProto."
        )
    # A file that was cut between two fields still parses. The opsets come after the graph.
    if not (model.graph.output and model.opset_import):
        raise ValueError(
            f"{label} has no {'opset' if model.graph.output else 'outputs'}, so it is truncated or "
            "not an ONNX model. Export or copy it again."
        )
    return model, label


def has_collectives(path: str | os.PathLike[str]) -> bool:
    return any(node.op_type == "DistCollective" for node in _nodes(_read(os.fspath(path))))


def _read(path: str) -> ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(
            f"{path} is truncated or not an ONNX model: its {os.path.getsize(path)} bytes do not "
            "parse. Export or copy it again."
        ) from None


def _nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield all nodes, those of functions and branches too."""
    waiting = [model.graph, *model.functions]
    while waiting:
        for node in waiting.pop().node:
            yield node
            waiting += [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    defaults = [function.attribute_proto for function in model.functions]
    for attribute in chain(*defaults, *(node.attribute for node in _nodes(model))):
        yield from (attribute.t, *attribute.g.initializer)


def dtype_of(element_type: int) -> DType:
    name = TensorProto.DataType.Name(element_type)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type) if element_type else object)
    if dtype.name not in ARITHMETIC:
        raise TypeError(
            f"element type {name} is not supported. Use one of {', '.join(ARITHMETIC)}."
        )
    return dtype


def array_of(tensor: TensorProto) -> Array:
    dtype_of(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError(
            f"the external data of {tensor.name!r} is not loaded. Pass the model's path instead."
        )
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    except ValueError:
        raise ValueError(
            f"its data does not fit its shape {tuple(tensor.dims)}, so a file is truncated or "
            "damaged. Export or copy the model again."
        ) from None


def port_of(value: ValueInfoProto) -> Port:
    """Return the dtype and shape that an input declares."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise TypeError(f"its type is {kind}, but only tensors are supported.")
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        raise ValueError("it declares no shape. Give it one, with names for lengths that vary.")
    lengths = (dim.dim_value if dim.HasField("dim_value") else DYNAMIC for dim in tensor.shape.dim)
    return Port(dtype_of(tensor.elem_type), tuple(lengths))


def value_of(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value
