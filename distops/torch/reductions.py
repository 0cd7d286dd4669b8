"""PyTorch's reducing collectives. Each takes a ProcessGroup's arguments, outputs first."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from distops._core import StandardFloatMode
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.kernels.floats import working_dtype
from distops.torch import in_place, sparse
from distops.torch.errors import ArgumentError
from distops.torch.tensors import check_pairs, data, one_for_each_rank, only, view

# By hash, which is the operation's number: comparing two ReduceOps costs more than a small call.
OPS: dict[int | None, str] = {
    hash(ReduceOp(ReduceOp.SUM)): "sum",
    hash(ReduceOp(ReduceOp.AVG)): "avg",
    hash(ReduceOp(ReduceOp.PRODUCT)): "prod",
    hash(ReduceOp(ReduceOp.MIN)): "min",
    hash(ReduceOp(ReduceOp.MAX)): "max",
    hash(ReduceOp(ReduceOp.BAND)): "band",
    hash(ReduceOp(ReduceOp.BOR)): "bor",
    hash(ReduceOp(ReduceOp.BXOR)): "bxor",
}


def allreduce(comm: Communicator, tensors: list[Tensor], opts: Any) -> None:
    tensor, op = only(tensors), opts.reduceOp
    if tensor.layout is torch.strided:
        out = data(tensor)
        comm.allreduce(*_operand(out, op), out=out)
    else:
        extension.run(comm, "allreduce", sparse.allreduce, tensor, OPS.get(hash(op), "premul_sum"))


def allreduce_coalesced(comm: Communicator, tensors: list[Tensor], opts: Any) -> None:
    outs = list(map(data, tensors))
    comm.allreduce(*_operands(outs, opts.reduceOp), out=outs)


def reduce(comm: Communicator, tensors: list[Tensor], opts: Any) -> None:
    out = data(only(tensors))
    comm.reduce(*_operand(out, opts.reduceOp), root=opts.rootRank, out=out)


def reduce_scatter(
    comm: Communicator, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> None:
    pieces = list(map(data, one_for_each_rank(only(inputs), comm.size, "input_list")))
    xs, op = _operands(pieces, opts.reduceOp)
    extension.run(comm, "reduce_scatter", in_place.reduce_scatter, xs, op, data(only(outputs)))


def reduce_scatter_single(comm: Communicator, output: Tensor, tensor: Tensor, opts: Any) -> None:
    x, op = _stacked(comm, tensor, output, opts.reduceOp)
    comm.reduce_scatter(x, op, out=view(output)[None])


def reduce_scatter_single_coalesced(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> None:
    check_pairs(inputs, outputs)
    xs = [_stacked(comm, x, out, opts.reduceOp) for x, out in zip(inputs, outputs, strict=True)]
    outs = [view(output)[None] for output in outputs]
    extension.run(comm, "reduce_scatter", in_place.reduce_scatter_each, xs, outs)


def _stacked(comm: Communicator, tensor: Tensor, output: Tensor, op: Any) -> tuple[Any, str]:
    """Return the communicator's `x`, with a row for each rank's output, and `op`."""
    if tensor.numel() != comm.size * output.numel():
        raise ArgumentError(
            ValueError(
                f"input has shape {tuple(tensor.shape)} and output {tuple(output.shape)}. Give "
                f"input {comm.size} times as many elements as output."
            )
        )
    name = OPS.get(hash(op))
    x = view(tensor) if name else _scaled(data(tensor), op)
    return x.reshape((comm.size, *output.shape)), name or "sum"


def _operand(tensor: Tensor, op: Any) -> tuple[Any, str]:
    """Return the communicator's `x` and `op`."""
    name = OPS.get(hash(op))
    return (tensor, name) if name else (_scaled(tensor, op), "sum")


def _operands(tensors: list[Tensor], op: Any) -> tuple[list[Any], str]:
    name = OPS.get(hash(op))
    return (tensors, name) if name else ([_scaled(tensor, op) for tensor in tensors], "sum")


def _scaled(tensor: Tensor, op: Any) -> Any:
    """Return what PREMUL_SUM adds up."""
    if op.op != ReduceOp.PREMUL_SUM or not tensor.is_floating_point():
        raise ArgumentError(TypeError(f"{op.op.name} is not supported on {tensor.dtype}. Use SUM."))
    factor = op.factor.reshape(()) if isinstance(op.factor, Tensor) else op.factor
    if not tensor.is_cpu:
        return torch.mul(tensor, factor)
    array = view(tensor.resolve_neg())
    with StandardFloatMode(), np.errstate(all="ignore"):  # PyTorch's threads keep their own modes
        wide = np.multiply(array, float(factor), dtype=working_dtype(array.dtype))
        return np.asarray(wide).astype(array.dtype)
