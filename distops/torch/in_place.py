"""Composites for PyTorch's callers, who own every output beforehand.

The communicator takes an `out` that does not fit what a peer sends for one rank's bad argument.
Here every rank has stated its shapes, so it is a mismatch, and all raise MismatchError.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distops.arguments import as_rank
from distops.arrays import as_array, as_kind, as_out, describe, may_overlap, on_gpu
from distops.comm.extension import InnerCalls
from distops.torch.tensors import write

Blocks = Sequence[Tensor | None]  # by rank, with None where nothing moves
Forms = tuple[str | None, ...]


def broadcast(call: InnerCalls, x: Tensor, root: int) -> None:
    call.sign({"x": form(x), "root": root})
    call.broadcast(x, root=root, out=x)


def swap_blocks(call: InnerCalls, sent: Blocks, received: Blocks, root: int | None = None) -> None:
    facts = {} if root is None else {"root": as_rank(root, call.size)}
    _agree(call, facts, _forms(sent), _forms(received))
    if root is not None:
        like = next(each for each in (*sent, *received) if each is not None)
        nothing = as_array(like)[0][None][:0]
        sent = [nothing if each is None else each for each in sent]
    call.alltoall(list(sent), out=list(received))


def swap_rows(
    call: InnerCalls, x: Tensor, sent: list[int], out: Tensor, received: list[int]
) -> None:
    _agree(call, {}, _forms_of_rows(x, sent), _forms_of_rows(out, received))
    call.alltoall(x, counts=sent, out=out)


def allgather_each(call: InnerCalls, inputs: list[Tensor], outputs: list[list[Tensor]]) -> None:
    """`outputs` has a list for each rank. All are checked before any is written."""
    sent, *expected = (f"[{', '.join(map(form, each))}]" for each in (inputs, *outputs))
    _agree(call, {}, (sent,) * call.size, tuple(expected))
    for at, x in enumerate(inputs):
        call.alltoall([x] * call.size, out=[of_rank[at] for of_rank in outputs])


def reduce_scatter(call: InnerCalls, pieces: list[Any], op: str, out: Tensor) -> None:
    """One reduction for each rank, since joining the pieces would copy them."""
    arrays = [as_array(piece)[0] for piece in pieces]
    own, (target, kind) = arrays[call.rank], as_array(out)
    _sign_all(call, arrays)
    as_out(out, own.shape, own.dtype, gpu=on_gpu(own))
    # The pieces for later ranks are read after this rank's result is written.
    clashes = any(may_overlap(target, later) for later in arrays[call.rank + 1 :])
    results = [
        call.reduce(piece, op, root=root, out=None if clashes else out)
        for root, piece in enumerate(pieces)
    ]
    call.finish()
    if clashes:
        write(out, as_kind(as_array(results[call.rank])[0], kind))


def reduce_scatter_each(call: InnerCalls, inputs: list[tuple[Any, str]], outs: list[Any]) -> None:
    _sign_all(call, [x for x, _ in inputs])
    if not inputs:
        call.agree()
    for (x, op), out in zip(inputs, outs, strict=True):
        call.reduce_scatter(x, op, out=out)


def _sign_all(call: InnerCalls, inputs: list[Any]) -> None:
    """Have the first exchange, before anything is written, compare the inputs of all of them."""
    call.sign({"x": f"[{', '.join(map(describe, inputs))}]"})


def _agree(call: InnerCalls, facts: dict[str, Any], sent: Forms, expected: Forms) -> None:
    call.sign(facts)
    all_sent, all_expected = zip(*call.agree((sent, expected)), strict=True)
    if tuple(zip(*all_sent, strict=True)) != all_expected:
        call.sign(facts | {"sends": _listed(sent), "expects": _listed(expected)})
        call.disagree()


def form(x: Tensor, shape: Sequence[int] | None = None) -> str:
    dtype = str(x.dtype).removeprefix("torch.")
    return f"{dtype} {tuple(shape or x.shape)}" + (" on a GPU" if x.is_cuda else "")


def _forms(blocks: Blocks) -> Forms:
    return tuple(None if each is None else form(each) for each in blocks)


def _forms_of_rows(x: Tensor, lengths: list[int]) -> Forms:
    forms = {length: form(x, (length, *x.shape[1:])) for length in set(lengths)}
    return tuple(map(forms.get, lengths))


def _listed(forms: Forms) -> str:
    return "{" + ", ".join(f"{rank}: {form}" for rank, form in enumerate(forms) if form) + "}"
