"""The activation layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from distops.arguments import as_float
from distops.enums import ActivationType, as_member
from distops.kernels.activation import USUAL_PARAMETERS, activation
from distops.kernels.floats import check_float
from distops.network.ops.base import Converter, Kernel, Op, Setting
from distops.network.spec import Spec


def _as_parameter(value: Any, argument: str) -> float | None:
    return None if value is None else as_float(value, argument)


@dataclass(frozen=True)
class Activation(Op):
    type: ActivationType
    alpha: float | None = None  # None stands for the type's usual value
    beta: float | None = None

    kind = "activation"
    is_pointwise = True
    attributes: ClassVar[Mapping[str, Converter]] = {
        "type": partial(as_member, ActivationType),
        "alpha": _as_parameter,
        "beta": _as_parameter,
    }

    @property
    def _parameters(self) -> tuple[float, ...]:
        """Those of alpha and beta that the type uses."""
        pairs = zip((self.alpha, self.beta), USUAL_PARAMETERS.get(self.type, ()), strict=False)
        return tuple(usual if given is None else given for given, usual in pairs)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        dtype, shape = inputs[0].port
        if self.type is not ActivationType.RELU or dtype.kind not in "iu":
            check_float(dtype, self.type.name)
        return (Spec(dtype, shape),)

    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        return activation(setting.arrays, inputs[0].dtype, self.type, self._parameters)

    def __str__(self) -> str:
        named = zip(("alpha", "beta"), self._parameters, strict=False)
        return f"activation {self.type.name}" + "".join(f" {name}={x:g}" for name, x in named)
