"""Tensors as the communicator takes them fastest."""

from typing import Any

import torch
from torch import Tensor

from distops.arrays import dtype_of_tensor, view_of_tensor
from distops.torch.errors import Refusal


def view(tensor: Tensor) -> Any:
    """Return a NumPy view of a CPU tensor. Any other is for the communicator to take or refuse."""
    if tensor.layout is not torch.strided:
        raise Refusal(
            TypeError(
                f"sparse tensors are not supported, and this one has layout {tensor.layout}. "
                "Pass tensor.to_dense(), or give the embedding that it comes from sparse=False."
            )
        )
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return tensor.data
    try:
        return view_of_tensor(tensor, dtype_of_tensor(tensor.dtype))
    except TypeError as error:
        raise Refusal(error) from None


def only(tensors: list[Any]) -> Any:
    if len(tensors) != 1:
        raise Refusal(
            ValueError(f"lists of {len(tensors)} tensors are not supported here. Pass one a call.")
        )
    return tensors[0]
