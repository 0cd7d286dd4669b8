"""The general route of the collectives that only move data.

A first exchange tells the ranks the shapes. The second moves the data, and its agreement catches a
rank whose `out` turned out not to fit.
"""

import pickle
from typing import Any

from distops.arguments import as_axis, as_flag
from distops.arrays import Array, module_of, plain
from distops.comm import trees
from distops.comm.call import Call, Deliver
from distops.comm.operands import Layout, Operand, mix_numbers, piece_lengths
from distops.comm.results import Bundle, Outs, Result, axis_first
from distops.transport.pieces import cut


def barrier(call: Call) -> Deliver:
    call.sign({})
    call.agree()
    return lambda: None


def allgather(call: Call, x: Any, axis: Any, stack: Any, out: Any) -> Deliver:
    return _gather(call, x, None, axis, stack, out)


def gather(call: Call, x: Any, root: Any, axis: Any, stack: Any, out: Any) -> Deliver:
    return _gather(call, x, call.as_rank(root), axis, stack, out)


def _gather(call: Call, x: Any, root: int | None, axis: Any, stack: Any, out: Any) -> Deliver:
    operand = Operand.of(x)
    stack = as_flag(stack, "stack") or operand.array.ndim == 0
    axis = as_axis(axis, operand.array.ndim + stack)
    facts = {"x": operand.describe(None if stack else axis), "axis": axis, "stack": stack}
    call.sign(facts if root is None else facts | {"root": root}, {"x": operand.describe()})
    call.place([operand.kind], x, out if root in (None, call.rank) else None)
    if stack:
        [operand] = mix_numbers(call, [operand])
        operand = Operand(module_of(operand.array).expand_dims(operand.array, axis), operand.kind)
        lengths = [1] * call.size
    else:
        lengths = call.agree(operand.array.shape[axis])

    layout = operand.layout.along(axis, sum(lengths))
    src = plain(axis_first(operand.array, axis))
    result = Result(layout, out, src, axis) if root in (None, call.rank) else None
    dst = result.buffer if result else None
    call.exchange(call.carrier(src).allgather, src, dst, layout.nbytes(axis, lengths), root)
    return result.deliver if result else lambda: None


def broadcast(call: Call, x: Any, root: Any, out: Any) -> Deliver:
    root = call.as_rank(root)
    call.sign({"root": root})
    if call.rank == root:
        operands = {path: Operand.of(leaf, f"x{path}") for path, leaf in trees.leaves(x).items()}
        layouts = {path: operand.layout for path, operand in operands.items()}
        call.place([each.kind for each in layouts.values()], x, out)
        call.agree((trees.outline(x), {path: each.encode() for path, each in layouts.items()}))
        bundle = Bundle(x, layouts, {path: each.array for path, each in operands.items()}, out)
    else:
        outline, encoded = call.agree()[root]
        layouts = {path: Layout.decode(each) for path, each in encoded.items()}
        call.place([each.kind for each in layouts.values()], None, out, hint=x)
        bundle = Bundle(trees.from_outline(outline), layouts, {}, out)
    if not bundle.transfers:
        call.agree()
    for src, dst in bundle.transfers:
        call.exchange(call.carrier(dst).broadcast, src, dst, root)
    return bundle.deliver


def scatter(call: Call, x: Any, root: Any, axis: Any, counts: Any, out: Any) -> Deliver:
    """The root's `axis` and `counts` hold; the other ranks may leave them out."""
    root = call.as_rank(root)
    call.sign({"root": root})
    src = note = None
    if call.rank == root:
        operand = Operand.of(x)
        axis = as_axis(axis, operand.array.ndim)
        lengths = piece_lengths(counts, operand.array.shape, axis, call.size)
        call.place([operand.kind], x, out)
        src = plain(axis_first(operand.array, axis))
        note = operand.layout.encode(), axis, lengths
    encoded, root_axis, lengths = call.agree(note)[root]

    layout = Layout.decode(encoded)
    if as_axis(axis, len(layout.shape)) not in (0, root_axis) or (
        counts is not None and piece_lengths(counts, layout.shape, root_axis, call.size) != lengths
    ):
        raise ValueError(
            f"axis is {axis} and counts is {counts}, but the root cuts axis {root_axis} into "
            f"{lengths}. Pass the root's values, or leave them out."
        )
    axis = root_axis
    if call.rank != root:
        call.place([layout.kind], None, out, hint=x)
    result = Result(layout.along(axis, lengths[call.rank]), out, src, axis)
    sent = layout.nbytes(axis, lengths) if call.rank == root else [0] * call.size
    received = [result.buffer.nbytes * (rank == root) for rank in range(call.size)]
    call.exchange(call.carrier(result.buffer).alltoall, src, sent, result.buffer, received)
    return result.deliver


def alltoall(call: Call, x: Any, counts: Any, out: Any) -> Deliver:
    if isinstance(x, list | tuple):
        return _alltoall_list(call, x, counts, out)
    operand = Operand.of(x)
    if operand.array.ndim == 0:
        raise ValueError(
            "x has no dimension to cut. Pass an array, or a list of one for each rank."
        )
    sent = piece_lengths(counts, operand.array.shape, 0, call.size)
    call.sign({"x": operand.describe(0)}, {"x": operand.describe()})
    received = _tell_lengths(call, sent)
    call.place([operand.kind], x, out)
    src = plain(operand.array)
    layout = operand.layout.along(0, sum(received))
    # Uneven pieces would be overwritten before they are sent, so nothing is done in place.
    result = Result(layout, out, src, in_place=False)
    _swap_pieces(call, layout, src, sent, result.buffer, received)
    return result.deliver


def _alltoall_list(call: Call, x: Any, counts: Any, out: Any) -> Deliver:
    if counts is not None:
        raise ValueError("x is a list, whose arrays have their own lengths. Leave counts out.")
    if len(x) != call.size:
        raise ValueError(f"x has {len(x)} items. Pass one for each of the {call.size} ranks.")
    operands = [Operand.of(item, f"x[{rank}]") for rank, item in enumerate(x)]
    numbers = operands[0].array.ndim == 0
    forms = [each.describe(0 if each.array.ndim else None) for each in operands]
    if len(set(forms)) > 1:
        raise ValueError(
            f"x holds arrays of {' and '.join(dict.fromkeys(forms))}. They may differ only in "
            "their first length."
        )
    call.sign({"x": f"list of {forms[0]}"})
    operands = mix_numbers(call, operands)
    dtype = operands[0].layout.dtype
    if any(each.layout.dtype != dtype for each in operands):
        raise TypeError("x mixes ints and floats. Give all its numbers one type.")
    call.place([operands[0].kind], x, out)
    xp = module_of(operands[0].array)
    src = plain(xp.concatenate([xp.atleast_1d(each.array) for each in operands], dtype=dtype))
    sent = [1 if numbers else len(each.array) for each in operands]
    received = _tell_lengths(call, sent)

    layout = Layout(dtype, src.shape, operands[0].kind).along(0, sum(received))
    dst = layout.empty()
    pieces = {
        f"[{rank}]": piece.reshape(()) if numbers else piece
        for rank, piece in enumerate(cut(dst, received))
    }
    layouts = {path: layout._replace(shape=piece.shape) for path, piece in pieces.items()}
    outs = Outs([None] * call.size, layouts, out)
    _swap_pieces(call, layout, src, sent, dst, received)
    return lambda: outs.deliver(pieces)


def _tell_lengths(call: Call, sent: list[int]) -> list[int]:
    return [lengths[call.rank] for lengths in call.agree(sent)]


def _swap_pieces(
    call: Call, layout: Layout, src: Array, sent: list[int], dst: Array, received: list[int]
) -> None:
    sent, received = layout.nbytes(0, sent), layout.nbytes(0, received)
    call.exchange(call.carrier(dst).alltoall, src, sent, dst, received)


def broadcast_object(call: Call, obj: Any, root: Any) -> Deliver:
    root = call.as_rank(root)
    call.sign({"root": root})
    notes = call.exchange(call.transport.agree, _pickled(obj) if call.rank == root else b"")
    return lambda: obj if call.rank == root else pickle.loads(notes[root])


def allgather_object(call: Call, obj: Any) -> Deliver:
    call.sign({})
    notes = call.exchange(call.transport.agree, _pickled(obj))
    return lambda: [pickle.loads(note) for note in notes]


def _pickled(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"obj, a {type(obj).__name__}, cannot be pickled ({error}). Send plain data instead."
        ) from error
    except RecursionError:
        raise ValueError(
            f"obj, a {type(obj).__name__}, is nested too deep to be pickled. Flatten it."
        ) from None
