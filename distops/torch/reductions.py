"""PyTorch's reducing collectives. Each takes a ProcessGroup's arguments and returns its outputs."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from distops._core import StandardFloatMode
from distops.arrays import may_overlap
from distops.comm.communicator import Communicator
from distops.kernels.floats import working_dtype
from distops.torch.errors import Refusal
from distops.torch.moves import agree_on_lists, fill, one_for_each_rank
from distops.torch.tensors import only, view

# By hash, which is the operation's number: comparing two ReduceOps costs more than a small call.
_OPS = {
    hash(ReduceOp(ReduceOp.SUM)): "sum",
    hash(ReduceOp(ReduceOp.AVG)): "avg",
    hash(ReduceOp(ReduceOp.PRODUCT)): "prod",
    hash(ReduceOp(ReduceOp.MIN)): "min",
    hash(ReduceOp(ReduceOp.MAX)): "max",
    hash(ReduceOp(ReduceOp.BAND)): "band",
    hash(ReduceOp(ReduceOp.BOR)): "bor",
    hash(ReduceOp(ReduceOp.BXOR)): "bxor",
}


def allreduce(comm: Communicator, tensors: list[Tensor], opts: Any) -> list[Tensor]:
    tensor, op = only(tensors), opts.reduceOp
    array = view(tensor)
    if name := _OPS.get(hash(op)):
        comm.allreduce(array, name, out=array)
    else:
        comm.allreduce(*_operand(tensor, op), out=array)
    return tensors


def allreduce_coalesced(comm: Communicator, tensors: list[Tensor], opts: Any) -> list[Tensor]:
    agree_on_lists(comm, "allreduce_coalesced", tensors)
    for tensor in tensors:
        allreduce(comm, [tensor], opts)
    return tensors


def reduce(comm: Communicator, tensors: list[Tensor], opts: Any) -> list[Tensor]:
    tensor = only(tensors)
    _reduce(comm, tensor, opts.reduceOp, opts.rootRank, view(tensor))
    return tensors


def reduce_scatter(
    comm: Communicator, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> list[Tensor]:
    pieces = one_for_each_rank(comm, only(inputs), "input_list")
    out = view(only(outputs))
    # The pieces for later ranks are read after this rank's result is written.
    clashes = isinstance(out, np.ndarray) and any(
        may_overlap(out, view(piece)) for piece in pieces[comm.rank + 1 :] if piece.is_cpu
    )
    agree_on_lists(comm, "reduce_scatter", pieces)
    target = np.empty_like(out) if clashes else out
    for root, piece in enumerate(pieces):
        _reduce(comm, piece, opts.reduceOp, root, target)
    if clashes:
        out[...] = target
    return outputs


def reduce_scatter_single(
    comm: Communicator, output: Tensor, tensor: Tensor, opts: Any
) -> list[Tensor]:
    op, shape = opts.reduceOp, (comm.size, *output.shape)
    if tensor.numel() != comm.size * output.numel():
        raise Refusal(
            ValueError(
                f"input has shape {tuple(tensor.shape)} and output {tuple(output.shape)}. Give "
                f"input {comm.size} times as many elements as output."
            )
        )
    x, name = _operand(tensor, op)
    fill(output, (1, *output.shape), partial(comm.reduce_scatter, x.reshape(shape), name))
    return [output]


def reduce_scatter_single_coalesced(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    agree_on_lists(comm, "reduce_scatter_coalesced", inputs, outputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        reduce_scatter_single(comm, output, tensor, opts)
    return outputs


def _reduce(comm: Communicator, tensor: Tensor, op: Any, root: int, out: Any) -> None:
    comm.reduce(*_operand(tensor, op), root=root, out=out)


def _operand(tensor: Tensor, op: Any) -> tuple[Any, str]:
    """Return the communicator's `x` and `op`."""
    array = view(tensor)
    if name := _OPS.get(hash(op)):
        return array, name
    if op.op != ReduceOp.PREMUL_SUM or not tensor.is_floating_point():
        raise Refusal(TypeError(f"{op.op.name} is not supported on {tensor.dtype}. Use SUM."))
    factor = op.factor.reshape(()) if isinstance(op.factor, Tensor) else op.factor
    if tensor.is_cpu:  # PyTorch's threads would keep their own float modes
        with StandardFloatMode(), np.errstate(all="ignore"):
            wide = np.multiply(array, float(factor), dtype=working_dtype(array.dtype))
            return np.asarray(wide).astype(array.dtype), "sum"
    return view(torch.mul(tensor.detach(), factor)), "sum"
