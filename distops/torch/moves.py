"""PyTorch's other collectives. Each takes a ProcessGroup's arguments and returns its outputs."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from distops.arrays import Shape, describe
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.torch import in_place
from distops.torch.errors import Refusal
from distops.torch.tensors import only, view

_COPIED_BYTES = 4096  # up to here, copying into a list costs less than an exchange for each rank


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
    extension.run(comm, "broadcast", in_place.broadcast, view(only(tensors)), opts.rootRank)
    return tensors


def allgather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    tensors = one_for_each_rank(comm, only(outputs), "tensor_list")
    x, outs = view(only(inputs)), [view(tensor) for tensor in tensors]
    if x.nbytes <= _COPIED_BYTES and all(_is_like(out, x) for out in outs):
        for out, piece in zip(outs, comm.allgather(x, stack=True), strict=True):
            out[...] = piece
    else:
        everyone = range(comm.size)
        _swap(comm, "allgather", dict.fromkeys(everyone, x), dict(enumerate(outs)))
    return tensors


def allgather_coalesced(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    agree_on_lists(comm, "allgather_coalesced", inputs, *one_for_each_rank(comm, outputs, "output"))
    for at, tensor in enumerate(inputs):
        allgather(comm, [[of_rank[at] for of_rank in outputs]], [tensor], opts)
    return [tensor for of_rank in outputs for tensor in of_rank]


def all_gather_single(
    comm: Communicator, output: Tensor, tensor: Tensor, opts: Any
) -> list[Tensor]:
    fill(output, (comm.size, *tensor.shape), partial(comm.allgather, view(tensor), stack=True))
    return [output]


def all_gather_single_coalesced(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    agree_on_lists(comm, "allgather_coalesced", inputs, outputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        all_gather_single(comm, output, tensor, opts)
    return outputs


def gather(
    comm: Communicator, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    root = opts.rootRank
    tensors = one_for_each_rank(comm, only(outputs), "gather_list") if comm.rank == root else []
    _swap(comm, "gather", {root: view(only(inputs))}, _by_rank(tensors), root)
    return tensors


def scatter(
    comm: Communicator, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> list[Tensor]:
    root = opts.rootRank
    tensors = one_for_each_rank(comm, only(inputs), "scatter_list") if comm.rank == root else []
    _swap(comm, "scatter", _by_rank(tensors), {root: view(only(outputs))}, root)
    return outputs


def alltoall(
    comm: Communicator, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> list[Tensor]:
    sent = _by_rank(one_for_each_rank(comm, inputs, "input_tensor_list"))
    _swap(comm, "alltoall", sent, _by_rank(one_for_each_rank(comm, outputs, "output_tensor_list")))
    return outputs


def all_to_all_single(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    opts: Any,
) -> list[Tensor]:
    x, out = view(tensor), view(output)
    sent, received = _cut(comm, x, input_splits, "input"), _cut(comm, out, output_splits, "output")
    _swap(comm, "alltoall", sent, received)
    return [output]


def fill(output: Tensor, shape: Shape, collective: Callable[..., Any]) -> None:
    """Have `collective`, whose result has `shape`, write to a tensor of as many elements."""
    out = view(output)
    if output.numel() != prod(shape):
        raise Refusal(
            ValueError(
                f"output has shape {tuple(output.shape)}, but the result has shape {shape}. "
                f"Give it {prod(shape)} elements."
            )
        )
    dense = out if output.is_contiguous() else view(output.detach().contiguous())
    collective(out=dense.reshape(shape))
    if dense is not out:
        out[...] = dense


def one_for_each_rank(comm: Communicator, items: list[Any], argument: str) -> list[Any]:
    if len(items) != comm.size:
        raise Refusal(
            ValueError(
                f"{argument} has {len(items)} items. Pass one for each of the {comm.size} ranks."
            )
        )
    return items


def agree_on_lists(
    comm: Communicator, call: str, inputs: list[Tensor], *outputs: list[Tensor]
) -> None:
    """Check a call that is made of one for each input, before any of them writes."""
    if lengths := {len(each) for each in outputs} - {len(inputs)}:
        raise Refusal(
            ValueError(f"there are {len(inputs)} inputs and {min(lengths)} outputs. Pair them up.")
        )
    forms = ", ".join(describe(view(tensor)) for tensor in inputs)
    extension.run(comm, call, in_place.agree, {"x": f"[{forms}]"})


def _is_like(a: Any, b: Any) -> bool:
    return (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape)


def _by_rank(tensors: list[Tensor]) -> dict[int, Any]:
    return dict(enumerate(map(view, tensors)))


def _cut(comm: Communicator, array: Any, splits: list[int], argument: str) -> dict[int, Any]:
    rows = len(array) if array.ndim else -1
    lengths = list(splits) or [rows // comm.size] * comm.size
    if len(lengths) != comm.size or sum(lengths) != rows or min(lengths) < 0:
        raise Refusal(
            ValueError(
                f"{argument} has shape {tuple(array.shape)}, which does not split "
                f"{f'into {lengths}' if splits else 'evenly'} for {comm.size} ranks. Pass "
                f"{argument}_split_sizes with each rank's rows."
            )
        )
    pieces, start = {}, 0
    for rank, length in enumerate(lengths):
        pieces[rank] = array[start : start + length]
        start += length
    return pieces


def _swap(
    comm: Communicator,
    call: str,
    sent: dict[int, Any],
    received: dict[int, Any],
    root: int | None = None,
) -> None:
    extension.run(comm, call, in_place.swap, sent, received, root)
