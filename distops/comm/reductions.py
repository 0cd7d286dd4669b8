"""The general route of the collectives that reduce."""

from typing import Any

from distops import dtypes
from distops.arguments import as_axis, as_flag
from distops.arrays import module_of, plain
from distops.comm import trees
from distops.comm.call import Call, Deliver, Facts
from distops.comm.operands import Operand, mix_numbers, piece_lengths
from distops.comm.results import Bundle, Result, axis_first
from distops.enums import ReduceOperation, as_reduction


def allreduce(call: Call, x: Any, op: Any, out: Any) -> Deliver:
    reduction = as_reduction(op)
    bundle = _bundle(call, x, reduction, out, {})
    for src, dst in bundle.transfers:
        call.exchange(call.carrier(src).allreduce, src, dst, reduction)
    call.teach_express(x, op)
    return bundle.deliver


def reduce(call: Call, x: Any, op: Any, root: Any, out: Any) -> Deliver:
    op, root = as_reduction(op), call.as_rank(root)
    receives = call.rank == root
    bundle = _bundle(call, x, op, out if receives else None, {"root": root})
    for src, dst in bundle.transfers:
        counts = [src.nbytes * (rank == root) for rank in range(call.size)]
        dst = dst if receives else module_of(dst).empty(0, dst.dtype)
        call.exchange(call.carrier(src).reduce_scatter, src, dst, op, counts)
    return bundle.deliver if receives else lambda: None


def reduce_scatter(call: Call, x: Any, op: Any, axis: Any, counts: Any, out: Any) -> Deliver:
    op = as_reduction(op)
    operand = _reducible(x, op)
    layout = operand.layout
    axis = as_axis(axis, len(layout.shape))
    lengths = piece_lengths(counts, layout.shape, axis, call.size)
    call.sign({"x": operand.describe(), "op": op.name, "axis": axis, "counts": lengths})
    call.place([operand.kind], x, out)
    src = plain(axis_first(operand.array, axis))
    result = Result(layout.along(axis, lengths[call.rank]), out, src, axis)
    call.exchange(
        call.carrier(src).reduce_scatter, src, result.buffer, op, layout.nbytes(axis, lengths)
    )
    return result.deliver


def scan(call: Call, x: Any, op: Any, exclusive: Any, out: Any) -> Deliver:
    op, exclusive = as_reduction(op), as_flag(exclusive, "exclusive")
    if op is ReduceOperation.AVG:
        raise ValueError("op is AVG, which scan does not take. Scan the SUM and divide it.")
    operand = _reducible(x, op)
    call.sign({"x": operand.describe(), "op": op.name, "exclusive": exclusive})
    [operand] = mix_numbers(call, [operand])
    call.place([operand.kind], x, out)
    src = plain(operand.array)
    result = Result(operand.layout, out, src)
    call.exchange(call.carrier(src).scan, src, result.buffer, op, exclusive)

    def deliver() -> Any:
        if exclusive and call.rank == 0:
            result.buffer.fill(dtypes.empty_value(src.dtype, op))
        return result.deliver()

    return deliver


def _reducible(value: Any, op: ReduceOperation, argument: str = "x") -> Operand:
    operand = Operand.of(value, argument)
    dtypes.check_reducible(operand.array.dtype, op, argument)
    return operand


def _bundle(call: Call, x: Any, op: ReduceOperation, out: Any, facts: Facts) -> Bundle:
    operands: dict[str, Operand] = {}
    structure = []
    for path, node in trees.walk(x):
        if isinstance(node, trees.CONTAINERS):
            structure.append(f"x{path}={trees.container_name(node)}")
        else:
            operands[path] = _reducible(node, op, f"x{path}")
            structure.append(f"x{path}={operands[path].describe()}")
    call.sign({"structure": structure, "op": op.name, **facts})

    mixed = mix_numbers(call, list(operands.values()), as_float=op is ReduceOperation.AVG)
    operands = dict(zip(operands, mixed, strict=True))
    layouts = {path: operand.layout for path, operand in operands.items()}
    call.place([operand.kind for operand in mixed], x, out)
    bundle = Bundle(x, layouts, {path: operand.array for path, operand in operands.items()}, out)
    if not bundle.transfers:
        call.agree()
    return bundle
