"""What each form of call is given, and what it must return. No library's collectives are used."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from distops.dtypes import Array

BUCKETS = 8
LEAVES = 30
GRID_COLUMNS = 8
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples cover 0 to 1 evenly, however few the calls


class Turn(NamedTuple):
    """One call on one rank."""

    number: int
    rank: int
    ranks: int

    def share(self, most: int, salt: int = 0) -> int:
        """Return a length from half of `most` to all, which varies with the call and the rank."""
        fraction = ((self.number * self.ranks + self.rank) * _GOLDEN + salt / math.pi) % 1
        return most - int(fraction * (most // 2 + 1))


@dataclass(frozen=True)
class Form:
    # Lays flat values out as a rank's input. Arrays in it are views, and so follow a rewrite.
    input: Callable[[Array, Turn], Any]
    # A rank's result, from all the ranks' inputs.
    expected: Callable[[list[Any], int], Any]
    spread: int = 1  # values for each one that the call is given
    # Whether each call gets a new input, so that nothing can be prepared for it beforehand.
    renewed: bool = False
    needs_torch: bool = False


@cache
def load_torch() -> Any:
    import torch

    torch.set_num_threads(1)  # a rank has one core
    return torch


def _flat(values: Array, turn: Turn) -> Array:
    return values


def _matrix(values: Array, turn: Turn) -> Array:
    """The lengths are powers of two, so this is square or twice as wide as it is high."""
    return values.reshape(1 << (values.size.bit_length() - 1) // 2, -1)


def _left_half(values: Array, turn: Turn) -> Array:
    return np.hsplit(_matrix(values, turn), 2)[0]


def _uneven(values: Array, turn: Turn) -> Array:
    return values[: turn.share(values.size)]


def _uneven_pieces(values: Array, turn: Turn) -> tuple[Array, list[int]]:
    counts = [turn.share(values.size // turn.ranks, salt=peer) for peer in range(turn.ranks)]
    return values[: sum(counts)], counts


def _layers(values: Array, turn: Turn) -> dict[str, Array]:
    """Return weights and biases in turn, of which the weights hold seven eighths."""
    layers = {}
    for index, layer in enumerate(values.reshape(LEAVES // 2, 8, -1)):
        layers[f"layers.{index}.weight"], layers[f"layers.{index}.bias"] = layer[:-1], layer[-1]
    return layers


def _state_dict(values: Array, turn: Turn) -> OrderedDict[str, Any]:
    tensor = load_torch().from_numpy
    state = OrderedDict((key, tensor(leaf)) for key, leaf in _layers(values, turn).items())
    vars(state)["_metadata"] = {"": {"version": 1}}  # as Module.state_dict leaves it
    return state


def _metrics(values: Array, turn: Turn) -> dict[str, float]:
    return {f"metric{index}": value for index, value in enumerate(values.tolist())}


def _record(values: Array, turn: Turn) -> dict[str, object]:
    return {"step": turn.number, "rank": turn.rank, "losses": _uneven(values, turn).tolist()}


def _batch(values: Array, turn: Turn) -> dict[str, object]:
    return {"step": turn.number, "split": "train", "features": _uneven(values, turn)}


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, dict):
        return type(a)((key, a[key] + b[key]) for key in a)
    return list(map(_add, a, b)) if isinstance(a, list) else a + b


def _sum(inputs: list[Any], rank: int) -> Any:
    return reduce(_add, inputs)


def _sum_before(inputs: list[Any], rank: int) -> Any:
    return sum(inputs[:rank], 0 * abs(inputs[0]))


def _the_roots(inputs: list[Any], rank: int) -> Any:
    return inputs[0]


def _the_lefts(inputs: list[Any], rank: int) -> Any:
    return inputs[rank - 1]


def _pieces_for(inputs: list[tuple[Array, list[int]]], rank: int) -> Array:
    return np.concatenate([np.split(x, np.cumsum(counts))[rank] for x, counts in inputs])


def _with_halo(grids: list[Array], rank: int) -> Array:
    left, right = grids[rank - 1], grids[(rank + 1) % len(grids)]
    return np.column_stack([left[:, -2], grids[rank][:, 1:-1], right[:, 1]])


FORMS = {
    "background-allreduce": Form(_flat, _sum),
    "background-buckets": Form(lambda values, _: np.split(values, BUCKETS), _sum),
    "strided-allreduce": Form(lambda values, _: values[::2], _sum, spread=2),
    "strided-broadcast": Form(_left_half, _the_roots, spread=2),
    "uneven-allgather": Form(_uneven, lambda xs, _: np.concatenate(xs), renewed=True),
    "uneven-alltoall": Form(_uneven_pieces, _pieces_for, renewed=True),
    "axis-allgather": Form(_matrix, lambda xs, _: np.hstack(xs)),
    "axis-reduce-scatter": Form(_matrix, lambda xs, rank: np.hsplit(sum(xs), len(xs))[rank]),
    "nested-dict": Form(_layers, _sum, renewed=True),
    "nested-ordered": Form(lambda *given: OrderedDict(_layers(*given)), _sum, renewed=True),
    "nested-state-dict": Form(_state_dict, _sum, renewed=True, needs_torch=True),
    "nested-metrics": Form(_metrics, _sum, renewed=True),
    "scalar-python": Form(lambda values, _: values.item(0), _sum, renewed=True),
    "scalar-numpy": Form(lambda values, _: values[0], _sum, renewed=True),
    "tensor-allreduce": Form(
        lambda values, _: load_torch().from_numpy(values), _sum, renewed=True, needs_torch=True
    ),
    "exscan-array": Form(_flat, _sum_before),
    "exscan-int": Form(lambda values, _: int(values[0]), _sum_before, renewed=True),
    "object-broadcast": Form(_batch, _the_roots, renewed=True),
    "object-allgather": Form(_record, lambda records, _: records, renewed=True),
    "ping-pong": Form(_flat, _the_lefts),
    "sendrecv": Form(_flat, _the_lefts),
    "background-exchange": Form(_flat, _the_lefts),
    "strided-halo": Form(
        lambda values, _: values.reshape(-1, GRID_COLUMNS), _with_halo, spread=GRID_COLUMNS
    ),
    "split-close": Form(_flat, lambda xs, rank: len(xs) - 1 - rank),
}
