"""The step that carries several collectives in one exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod

import numpy as np

from distops.arrays import Array
from distops.network.graph import Node
from distops.network.ops.base import Kernel, Setting
from distops.network.ops.collective import AroundCollective, DistCollective
from distops.network.spec import Spec

SMALL_BYTES = 4 << 10  # beyond this, packing and unpacking cost more than an exchange on one host


@dataclass(frozen=True)
class Merged(AroundCollective):
    """`collective` of each input, where all have one dtype."""

    is_static: bool  # whether build has shown that the shapes are the same on all members
    layers: tuple[Node, ...] = field(compare=False)

    kind = "merged"

    @property
    def output_count(self) -> int:
        return len(self.layers)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        outputs: list[Spec] = []
        for layer, spec in zip(self.layers, inputs, strict=True):
            with layer.cited():
                outputs += layer.op.infer(spec)
        return tuple(outputs)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        is_small = sum(spec.nbytes for spec in inputs) <= SMALL_BYTES * len(inputs)
        exchange = self._packed(setting, inputs) if is_small else self._singly(setting, inputs)
        if self.is_static:
            return exchange
        # The packed call would take lengths that differ but have the same total.
        own = np.array([length for spec in inputs for length in spec.shape], np.int64)
        everyone = np.tile(own, (len(self.members), 1))
        expected, allgather = everyone.tobytes(), setting.comm.allgather

        def compare_and_exchange(*arrays: Array) -> None:
            if allgather(own, stack=True, out=everyone).tobytes() != expected:
                raise ValueError(self._differences(inputs, everyone))
            exchange(*arrays)

        return compare_and_exchange

    def __str__(self) -> str:
        return f"{len(self.layers)} merged {self.collective}"

    def _packed(self, setting: Setting, inputs: Sequence[Spec]) -> Kernel:
        """Lay the tensors side by side, with a row for each rank where they are cut or joined."""
        cuts = isinstance(self.collective, DistCollective) and self.collective.cuts
        rows = len(self.members) if cuts else 1
        widths = [prod(spec.shape) // rows for spec in inputs]
        spec = Spec(inputs[0].dtype, (rows, sum(widths)))
        sent = setting.scratch("sent", spec)
        received = setting.scratch("received", *self.collective.infer(spec))
        exchange = self.collective.prepare(setting, spec)
        sources = _pieces(sent, widths, inputs)
        results = _pieces(received, widths, self.infer(*inputs))
        count, joins = len(inputs), len(received) > 1

        def pack_and_exchange(*arrays: Array) -> None:
            for piece, x in zip(sources, arrays, strict=False):
                piece[...] = x.reshape(piece.shape) if cuts else x
            exchange(sent, received)
            for piece, out in zip(results, arrays[count:], strict=False):
                (out.reshape(piece.shape) if joins else out)[...] = piece

        return pack_and_exchange

    def _singly(self, setting: Setting, inputs: Sequence[Spec]) -> Kernel:
        kernels = [self.collective.prepare(setting, spec) for spec in inputs]

        def exchange_each(*arrays: Array) -> None:
            for kernel, x, out in zip(kernels, arrays, arrays[len(kernels) :], strict=False):
                kernel(x, out)

        return exchange_each

    def _differences(self, inputs: Sequence[Spec], lengths: Array) -> str:
        ends = list(accumulate(len(spec.shape) for spec in inputs))
        lines = []
        for layer, shapes in zip(self.layers, np.split(lengths, ends[:-1], axis=1), strict=True):
            if (shapes != shapes[0]).any():
                listed = (
                    f"{tuple(shape)} on rank {at}" for at, shape in enumerate(shapes.tolist())
                )
                lines.append(f"  {layer} has shape {', '.join(listed)}")
        return "\n".join(lines)


def _pieces(packed: Array, widths: Sequence[int], specs: Sequence[Spec]) -> list[Array]:
    """Return each tensor's columns, in its own shape if there is one row."""
    ends = accumulate(widths)
    pieces = [packed[:, end - width : end] for end, width in zip(ends, widths, strict=True)]
    if len(packed) > 1:
        return pieces
    return [piece.reshape(spec.shape) for piece, spec in zip(pieces, specs, strict=True)]
