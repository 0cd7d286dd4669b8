"""PyTorch's other collectives. Each takes a ProcessGroup's arguments and returns its outputs."""

from typing import Any

from torch import Tensor

from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.torch import in_place
from distops.torch.errors import ArgumentError
from distops.torch.tensors import (
    check_pairs,
    data,
    one_for_each_rank,
    only,
    reshaped,
    view,
    write_back,
)

_COPIED_BYTES = 4096  # up to here, copying into a list costs less than comparing the shapes


def barrier(comm: Communicator, opts: Any) -> list[Tensor]:
    usual, seconds = comm.timeout, opts.timeout.total_seconds()
    extension.await_turn(comm)  # earlier calls keep their own timeout
    comm.timeout = seconds if seconds > 0 else usual
    try:
        comm.barrier()
    finally:
        comm.timeout = usual
    return []


def broadcast(comm: Communicator, tensors: list[Tensor], opts: Any) -> list[Tensor]:
    extension.run(comm, "broadcast", in_place.broadcast, data(only(tensors)), opts.rootRank)
    return tensors


def allgather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    tensors, x = one_for_each_rank(only(outputs), comm.size, "tensor_list"), view(only(inputs))
    if x.nbytes <= _COPIED_BYTES:
        outs = [view(tensor) for tensor in tensors]
        if all((type(out), out.dtype, out.shape) == (type(x), x.dtype, x.shape) for out in outs):
            for out, piece in zip(outs, comm.allgather(x, stack=True), strict=True):
                out[...] = piece
            return tensors
    sent = [data(inputs[0])] * comm.size
    extension.run(comm, "allgather", in_place.swap_blocks, sent, list(map(data, tensors)))
    return tensors


def allgather_coalesced(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    for of_rank in one_for_each_rank(outputs, comm.size, "output"):
        check_pairs(inputs, of_rank)
    xs, *outs = (list(map(data, each)) for each in (inputs, *outputs))
    extension.run(comm, "allgather", in_place.allgather_each, xs, outs)
    return [tensor for of_rank in outputs for tensor in of_rank]


def all_gather_single(
    comm: Communicator, output: Tensor, tensor: Tensor, opts: Any
) -> list[Tensor]:
    x, out = data(tensor), reshaped(output, (comm.size, *tensor.shape))
    write_back(output, comm.allgather(x, stack=True, out=out))
    return [output]


def all_gather_single_coalesced(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    check_pairs(inputs, outputs)
    xs = list(map(data, inputs))
    outs = [reshaped(each, (comm.size, *x.shape)) for each, x in zip(outputs, xs, strict=True)]
    for output, out in zip(outputs, comm.allgather(xs, stack=True, out=outs), strict=True):
        write_back(output, out)
    return outputs


def gather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    root = opts.rootRank
    sent, received = _rooted(comm, root, inputs, outputs, "gather_list")
    extension.run(comm, "gather", in_place.swap_blocks, sent, received, root)
    return outputs[0] if comm.rank == root else []


def scatter(
    comm: Communicator, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> list[Tensor]:
    root = opts.rootRank
    received, sent = _rooted(comm, root, outputs, inputs, "scatter_list")
    extension.run(comm, "scatter", in_place.swap_blocks, sent, received, root)
    return outputs


def alltoall(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    sent = _blocks(comm, inputs, "input_tensor_list")
    received = _blocks(comm, outputs, "output_tensor_list")
    extension.run(comm, "alltoall", in_place.swap_blocks, sent, received)
    return outputs


def all_to_all_single(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    opts: Any,
) -> list[Tensor]:
    x, out = data(tensor), data(output)
    sent, received = (
        _rows(comm, x, input_splits, "input"),
        _rows(comm, out, output_splits, "output"),
    )
    extension.run(comm, "alltoall", in_place.swap_rows, x, sent, out, received)
    return [output]


def _blocks(comm: Communicator, tensors: list[Tensor], argument: str) -> list[Tensor]:
    return list(map(data, one_for_each_rank(tensors, comm.size, argument)))


def _rooted(
    comm: Communicator, root: int, own: list[Tensor], roots: list[list[Tensor]], argument: str
) -> tuple[in_place.Blocks, in_place.Blocks]:
    """Return the blocks of the side that every rank has, and those of the root's side."""
    x = data(only(own))
    one = [x if rank == root else None for rank in range(comm.size)]
    return one, _blocks(comm, only(roots), argument) if comm.rank == root else [None] * comm.size


def _rows(comm: Communicator, tensor: Tensor, splits: list[int], argument: str) -> list[int]:
    rows = tensor.shape[0] if tensor.ndim else -1
    lengths = list(splits) or [rows // comm.size] * comm.size
    if len(lengths) != comm.size or sum(lengths) != rows or min(lengths) < 0:
        raise ArgumentError(
            ValueError(
                f"{argument} has shape {tuple(tensor.shape)}, which does not split "
                f"{f'into {lengths}' if splits else 'evenly'} for {comm.size} ranks. Pass "
                f"{argument}_split_sizes with each rank's rows."
            )
        )
    return lengths
