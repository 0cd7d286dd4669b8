"""The contract of a layer kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from distops.arrays import Array
from distops.comm.communicator import Communicator
from distops.network.spec import Spec

Group = tuple[int, ...]
Converter = Callable[[Any, str], Any]  # takes a user's value and the argument's name


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """A layer's settings, apart from what it is connected to."""

    kind: ClassVar[str]
    output_count: ClassVar[int] = 1
    attributes: ClassVar[Mapping[str, Converter]] = {}  # the fields that users may set later

    @classmethod
    def with_attributes(cls, **values: Any) -> Self:
        """Return the op for a user's values, which are checked as when they are set later."""
        return cls(**{name: cls.attributes[name](value, name) for name, value in values.items()})

    def placed(self, rank: int, size: int) -> "Op":
        """Return what `rank` of a communicator of `size` ranks does for this layer."""
        return self

    @property
    def members(self) -> Group:
        """The ranks that must run this op together once it is placed. None for a local op."""
        return ()

    @abstractmethod
    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """Return the outputs' specs, or raise ValueError or TypeError.

        Called as the layer is added, at build, and with the real shapes before a run.
        """

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], comm: Communicator) -> None:
        """Fill `outputs`, which may be strided or overlap `inputs`. `comm` is of `members`."""

    def __str__(self) -> str:
        return self.kind
