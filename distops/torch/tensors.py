"""PyTorch's arguments as the communicator takes them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from distops._core import view_plain_tensor
from distops.arrays import dtype_of_tensor, view_of_tensor
from distops.torch.errors import ArgumentError


def data(tensor: Tensor) -> Tensor:
    """Return an alias that autograd does not watch, since it sees none of Gloo's writes either."""
    if tensor.layout is not torch.strided:
        raise ArgumentError(
            TypeError(
                f"only all_reduce takes sparse tensors, and this one has layout {tensor.layout}. "
                "Pass tensor.to_dense()."
            )
        )
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    return tensor.data


def view(tensor: Tensor) -> Any:
    """As `data`, for reshaping or copying. PyTorch would give up the GIL, unlike NumPy."""
    if (array := view_plain_tensor(tensor)) is not None:
        return array
    tensor = data(tensor)
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return tensor
    try:
        return view_of_tensor(tensor, dtype_of_tensor(tensor.dtype))
    except TypeError as error:
        raise ArgumentError(error) from None


def flattened(tree: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among a call's arguments."""
    found = []
    for node in tree:
        if isinstance(node, Tensor):
            found.append(node)
        elif isinstance(node, list | tuple):
            found += flattened(node)
    return found


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise ArgumentError(
            ValueError(f"lists of {len(tensors)} tensors are not supported here. Pass one a call.")
        )
    return tensors[0]


def one_for_each_rank(items: list[Any], size: int, argument: str) -> list[Any]:
    if len(items) != size:
        raise ArgumentError(
            ValueError(f"{argument} has {len(items)} items. Pass one for each of the {size} ranks.")
        )
    return items


def check_pairs(inputs: list[Tensor], outputs: list[Tensor]) -> None:
    if len(inputs) != len(outputs):
        raise ArgumentError(
            ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs. Pair them up.")
        )


def reshaped(output: Tensor, shape: tuple[int, ...]) -> Any:
    """Return `output`, or if its strides forbid that a copy, as an `out` of `shape`."""
    out = view(output)
    try:
        return out.reshape(shape)
    except (ValueError, RuntimeError):
        raise ArgumentError(
            ValueError(
                f"output has shape {tuple(output.shape)}, but the result has shape {shape}. "
                f"Give it {torch.Size(shape).numel()} elements."
            )
        ) from None


def write_back(output: Tensor, out: Any) -> None:
    """Finish what `reshaped` began. NumPy skips the copy if `out` was a view."""
    if not output.is_contiguous():
        write(view(output), out.reshape(output.shape))


def write(out: Any, values: Any) -> None:
    if isinstance(out, Tensor):
        with torch.inference_mode():  # which the caller may be in, and this thread not
            out.copy_(values)
    else:
        out[...] = values
