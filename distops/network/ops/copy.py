"""The step that plans use where a tensor passes through."""

from collections.abc import Sequence

from distops.arrays import Array
from distops.comm.communicator import Communicator
from distops.network.ops.base import Op
from distops.network.spec import Spec


class Copy(Op):
    kind = "copy"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return inputs

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], comm: Communicator) -> None:
        outputs[0][...] = inputs[0]
