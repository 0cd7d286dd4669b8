"""The steps that run several pointwise layers a block at a time, so that they work in cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from distops import _core
from distops.arrays import Array, Shape
from distops.network.graph import Node
from distops.network.ops.base import AfterExchangeError, Kernel, Op, Setting
from distops.network.ops.collective import AroundCollective
from distops.network.spec import Spec

# For each thread. It is the least that kernels give to one, and a few fit the second-level cache.
BLOCK_BYTES = 256 << 10
CACHED_BYTES = 4 << 20  # such a tensor stays in the last cache, and blocks would only add calls

_Index = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Fused(Op):
    """Layers that have one result, the last one's. Tensors are numbered as in the plan."""

    layers: tuple[Node, ...]
    operands: tuple[int, ...]
    buffers: Mapping[int, int]  # the turns that the other layers' results take in scratch memory
    overlays: tuple[int, ...]  # the results that use the output's memory instead, if they fill it

    kind = "fused"

    @property
    def result(self) -> int:
        return self.layers[-1].outputs[0]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (_specs(self, inputs)[self.result],)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        specs = _specs(self, inputs)
        shape = specs[self.result].shape
        itemsize = max(spec.dtype.itemsize for spec in specs.values())
        block = BLOCK_BYTES * _core.threads()
        if prod(shape) * itemsize <= max(block, CACHED_BYTES):
            return self._in_turn(setting, self.layers, specs, (*self.operands, self.result))
        return self._in_blocks(setting, specs, _blocks(shape, block // itemsize))

    def __str__(self) -> str:
        names = (str(layer.op).removeprefix("elementwise ") for layer in self.layers)
        return f"fused [{', '.join(names)}]"

    def _in_turn(
        self,
        setting: Setting,
        layers: Sequence[Node],
        specs: Mapping[int, Spec],
        given: Sequence[int],
    ) -> Kernel:
        """Return a kernel that takes the arrays of `given`, and has the rest in scratch memory."""
        places = {tensor: place for place, tensor in enumerate(given)}
        for tensor in self.overlays:
            if specs[tensor].shape == specs[self.result].shape:
                places.setdefault(tensor, places[self.result])
        inner = [layer.outputs[0] for layer in layers if layer.outputs[0] not in places]
        scratch = tuple(setting.scratch(self.buffers[tensor], specs[tensor]) for tensor in inner)
        places.update((tensor, place) for place, tensor in enumerate(inner, len(given)))
        calls: list[tuple[Kernel, Callable[[Any], Any]]] = [
            (
                layer.op.prepare(setting, *(specs[tensor] for tensor in layer.inputs)),
                itemgetter(*(places[tensor] for tensor in (*layer.inputs, *layer.outputs))),
            )
            for layer in layers
        ]

        def run_each(*arrays: Array) -> None:
            arrays += scratch
            for kernel, fetch in calls:
                kernel(*fetch(arrays))

        return run_each

    def _in_blocks(
        self, setting: Setting, specs: Mapping[int, Spec], blocks: Sequence[tuple[_Index, Shape]]
    ) -> Kernel:
        shape = specs[self.result].shape
        # What is broadcast later is computed once beforehand, not again in every block.
        early = [layer for layer in self.layers if specs[layer.outputs[0]].shape != shape]
        late = [layer for layer in self.layers if specs[layer.outputs[0]].shape == shape]
        made = [layer.outputs[0] for layer in early]
        kept = [setting.scratch(("early", at), specs[tensor]) for at, tensor in enumerate(made)]
        given = (*made, *self.operands, self.result)
        run_early = self._in_turn(setting, early, specs, given)
        kernels = {
            lengths: self._in_turn(
                setting, late, {at: Spec(spec.dtype, lengths) for at, spec in specs.items()}, given
            )
            for lengths in dict.fromkeys(lengths for _, lengths in blocks)
        }
        work = [(index, kernels[lengths]) for index, lengths in blocks]

        def run_blocks(*arrays: Array) -> None:
            run_early(*kept, *arrays)
            full = [x if x.shape == shape else np.broadcast_to(x, shape) for x in (*kept, *arrays)]
            for index, kernel in work:
                kernel(*[x[index] for x in full])

        return run_blocks


@dataclass(frozen=True, eq=False)
class FusedAllReduce(AroundCollective):
    """A collective of the first input, and then a chain that has its result as first operand.

    The collective fills the chain's output, which is then updated in place. Peers see an ordinary
    call, so they need not have fused theirs.
    """

    chain: Fused

    kind = "fused"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.chain.infer(*self.collective.infer(inputs[0]), *inputs[1:])

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        [spec] = self.collective.infer(inputs[0])
        exchange = self.collective.prepare(setting, inputs[0])
        finish = self.chain.prepare(setting, spec, *inputs[1:])
        fits = self.infer(*inputs)[0].port == spec.port
        apart = None if fits else setting.scratch("received", spec)

        def exchange_and_finish(x: Array, *arrays: Array) -> None:
            total = arrays[-1] if fits else apart
            exchange(x, total)
            try:
                finish(total, *arrays)
            except Exception as error:
                raise AfterExchangeError(error) from None

        return exchange_and_finish

    def __str__(self) -> str:
        return f"{self.collective} then {self.chain}"


@lru_cache(maxsize=1)  # `prepare` follows `infer`
def _specs(chain: Fused, inputs: tuple[Spec, ...]) -> Mapping[int, Spec]:
    specs = dict(zip(chain.operands, inputs, strict=True))
    for layer in chain.layers:
        with layer.cited():
            [spec] = layer.op.infer(*[specs[tensor] for tensor in layer.inputs])
        specs[layer.outputs[0]] = spec
    return specs


def _blocks(shape: Shape, most: int) -> list[tuple[_Index, Shape]]:
    """Return the index and the shape of each piece, which is contiguous and has at most `most`."""
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    length, *rest = shape[axis:]
    rows = most // prod(rest)
    return [
        ((*outer, slice(start, start + rows)), (min(rows, length - start), *rest))
        for outer in np.ndindex(shape[:axis])
        for start in range(0, length, rows)
    ]
