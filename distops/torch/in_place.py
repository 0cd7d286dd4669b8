"""Composites for PyTorch's callers, who own every output beforehand.

All ranks then know the shapes, so an output that does not fit is a mismatch like any other.
"""

from typing import Any

from distops.arguments import as_rank
from distops.arrays import as_array, describe
from distops.comm.extension import InnerCalls


def agree(call: InnerCalls, facts: dict[str, Any]) -> None:
    call.sign(facts)
    call.agree()


def broadcast(call: InnerCalls, x: Any, root: Any) -> None:
    call.sign({"x": describe(x), "root": as_rank(root, call.size)})
    call.broadcast(x, root=root, out=x)


def swap(call: InnerCalls, sent: dict[int, Any], received: dict[int, Any], root: Any) -> None:
    """Move arrays that lie apart, by rank."""
    facts = {} if root is None else {"root": as_rank(root, call.size)}
    offered = {rank: describe(x) for rank, x in sent.items()}
    expected = {rank: describe(out) for rank, out in received.items()}
    call.sign(facts)
    told = call.agree((offered, expected))
    for sender, (offers, _) in enumerate(told):
        if any(told[rank][1].get(sender) != form for rank, form in offers.items()):
            call.sign(facts | {"sends": _listed(offered), "expects": _listed(expected)})
            call.disagree()
    like = as_array(next(iter((sent or received).values())))[0]
    nothing = like[None][:0]
    everyone = range(call.size)
    call.alltoall(
        [sent.get(rank, nothing) for rank in everyone],
        out=[received.get(rank) for rank in everyone],
    )


def _listed(forms: dict[int, str]) -> str:
    return "{" + ", ".join(f"{rank}: {form}" for rank, form in forms.items()) + "}"
