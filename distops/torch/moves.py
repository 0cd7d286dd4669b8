"""PyTorch's other collectives. Each takes a ProcessGroup's arguments, outputs first."""

from math import prod
from typing import Any

import torch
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
    write,
    write_back,
)

_COPIED_BYTES = 4096  # up to here, copying into a list costs less than comparing the shapes


def barrier(comm: Communicator, opts: Any) -> None:
    comm.barrier()


def broadcast(comm: Communicator, tensors: list[Tensor], opts: Any) -> None:
    extension.run(comm, "broadcast", in_place.broadcast, data(only(tensors)), opts.rootRank)


def allgather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> None:
    tensors, x = one_for_each_rank(only(outputs), comm.size, "tensor_list"), view(only(inputs))
    if x.nbytes <= _COPIED_BYTES:
        outs = [view(tensor) for tensor in tensors]
        if all((type(out), out.dtype, out.shape) == (type(x), x.dtype, x.shape) for out in outs):
            for out, piece in zip(outs, comm.allgather(x, stack=True), strict=True):
                write(out, piece)
            return
    sent = [data(inputs[0])] * comm.size
    extension.run(comm, "allgather", in_place.swap_blocks, sent, _last_of_each(tensors))


def allgather_coalesced(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> None:
    for of_rank in one_for_each_rank(outputs, comm.size, "output"):
        check_pairs(inputs, of_rank)
    xs, *outs = (list(map(data, each)) for each in (inputs, *outputs))
    extension.run(comm, "allgather", in_place.allgather_each, xs, outs)


def all_gather_single(comm: Communicator, output: Tensor, tensor: Tensor, opts: Any) -> None:
    x, out = data(tensor), reshaped(output, (comm.size, *tensor.shape))
    write_back(output, comm.allgather(x, stack=True, out=out))


def all_gather_single_coalesced(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> None:
    check_pairs(inputs, outputs)
    xs = list(map(data, inputs))
    outs = [reshaped(each, (comm.size, *x.shape)) for each, x in zip(outputs, xs, strict=True)]
    for output, out in zip(outputs, comm.allgather(xs, stack=True, out=outs), strict=True):
        write_back(output, out)


def gather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> None:
    root = opts.rootRank
    sent, received = _rooted(comm, root, inputs, list(map(_last_of_each, outputs)), "gather_list")
    extension.run(comm, "gather", in_place.swap_blocks, sent, received, root)


def scatter(
    comm: Communicator, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> None:
    root = opts.rootRank
    received, sent = _rooted(comm, root, outputs, inputs, "scatter_list")
    extension.run(comm, "scatter", in_place.swap_blocks, sent, received, root)


def alltoall(comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> None:
    sent = _blocks(comm, inputs, "input_tensor_list")
    received = _blocks(comm, outputs, "output_tensor_list")
    extension.run(comm, "alltoall", in_place.swap_blocks, sent, received)


def all_to_all_single(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    opts: Any,
) -> None:
    x, out = data(tensor), data(output)
    sent, received = (
        _rows(comm, x, input_splits, "input"),
        _rows(comm, out, output_splits, "output"),
    )
    row, its_row = prod(x.shape[1:]), prod(out.shape[1:])
    is_shaped_otherwise = row and x.shape[1:] != out.shape[1:] and out.is_contiguous()
    if is_shaped_otherwise and not any(rows * its_row % row for rows in received):
        received = [rows * its_row // row for rows in received]
        out = out.view(sum(received), *x.shape[1:])
    extension.run(comm, "alltoall", in_place.swap_rows, x, sent, out, received)


def _last_of_each(outputs: list[Tensor]) -> list[Tensor]:
    """A tensor that stands several times, as in `[out] * size`, gets its last piece."""
    last = {id(tensor): at for at, tensor in enumerate(outputs)}
    return [
        data(tensor if last[id(tensor)] == at else torch.empty_like(tensor))
        for at, tensor in enumerate(outputs)
    ]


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
