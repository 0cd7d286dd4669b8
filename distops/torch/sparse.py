"""The sum of sparse tensors, such as the gradients of `Embedding(sparse=True)`."""

from functools import reduce

import torch
from torch import Tensor

from distops._core import StandardFloatMode
from distops.comm.extension import InnerCalls
from distops.torch.in_place import form


def allreduce(call: InnerCalls, tensor: Tensor, op: str) -> None:
    """Every rank gathers all ranks' entries, and adds them in rank order."""
    if tensor.layout is not torch.sparse_coo or op != "sum":
        raise TypeError(
            f"of sparse tensors only the SUM of layout torch.sparse_coo is supported, and this is "
            f"{op.upper()} of {tensor.layout}. Pass tensor.to_dense()."
        )
    with torch.inference_mode(tensor.is_inference()), torch.no_grad(), StandardFloatMode():
        own = tensor.coalesce()
        call.sign({"x": f"sparse {form(own)}", "sparse_dim": own.sparse_dim()})
        counts = call.agree(len(own.values()))
        indices = call.allgather(own.indices(), axis=1).split(counts, 1)
        values = call.allgather(own.values()).split(counts)
        call.finish()
        parts = (
            torch.sparse_coo_tensor(*part, own.shape, check_invariants=False, is_coalesced=True)
            for part in zip(indices, values, strict=True)
        )
        tensor.copy_(reduce(torch.add, parts).coalesce())
