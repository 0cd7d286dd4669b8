"""General routes for callers that own every output beforehand, as torch.distributed's do.

All ranks then know the shapes, so an output that does not fit is a mismatch like any other.
"""

from typing import Any

from distops.arrays import may_overlap, plain
from distops.comm.call import Call, Deliver, Facts
from distops.comm.operands import Operand
from distops.comm.results import Result


def describe(x: Any) -> str:
    """Unlike an Operand's description, this lets no number stand opposite one of another type."""
    place = " on a GPU" if getattr(x, "is_cuda", False) else ""
    return f"{x.dtype} {tuple(x.shape)}{place}"


def agree(call: Call, facts: Facts) -> Deliver:
    call.sign(facts)
    call.agree()
    return lambda: None


def broadcast(call: Call, x: Any, root: Any) -> Deliver:
    operand, root = Operand.of(x), call.as_rank(root)
    call.sign({"x": describe(x), "root": root})
    call.place([operand.kind], x, None)
    src = plain(operand.array) if call.rank == root else None
    result = Result(operand.layout, x, None) if src is None else None
    dst = result.buffer if result else src
    call.exchange(call.carrier(operand.array).broadcast, src, dst, root)
    return result.deliver if result else lambda: None


def swap(call: Call, sent: dict[int, Any], received: dict[int, Any], root: Any) -> Deliver:
    """Move arrays that lie apart, by rank, without joining them: one exchange for each distance."""
    call.sign({} if root is None else {"root": call.as_rank(root)})
    sources = {rank: Operand.of(x) for rank, x in sent.items()}
    targets = {rank: Operand.of(out, "out") for rank, out in received.items()}
    offered = {rank: describe(x) for rank, x in sent.items()}
    expected = {rank: describe(out) for rank, out in received.items()}
    notes = call.agree((offered, expected))
    for sender, (offers, _) in enumerate(notes):
        if any(notes[rank][1].get(sender) != form for rank, form in offers.items()):
            call.disagree(sends=_listed(offered), expects=_listed(expected))
    operands = [*sources.values(), *targets.values()]
    if len({each.layout.on_gpu for each in operands}) > 1:
        raise TypeError("some arrays are on a GPU and some are not. Put them all in one place.")
    call.place([operands[0].kind], list(sent.values()), list(received.values()))

    results = {rank: Result(each.layout, received[rank], None) for rank, each in targets.items()}
    srcs = {rank: plain(each.array) for rank, each in sources.items()}
    for result in results.values():
        if any(may_overlap(result.buffer, src) for src in srcs.values()):
            result.buffer = result.buffer.copy()
    nothing = operands[0].layout._replace(shape=(0,)).empty()
    for distance in range(call.size):
        to, of = (call.rank + distance) % call.size, (call.rank - distance) % call.size
        src, dst = srcs.get(to, nothing), results[of].buffer if of in results else nothing
        counts = [[0] * call.size, [0] * call.size]
        counts[0][to], counts[1][of] = src.nbytes, dst.nbytes
        call.exchange(call.carrier(nothing).alltoall, src, counts[0], dst, counts[1])
    return lambda: [result.deliver() for result in results.values()]


def _listed(forms: dict[int, str]) -> str:
    return "{" + ", ".join(f"{rank}: {form}" for rank, form in forms.items()) + "}"
