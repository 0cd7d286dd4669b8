"""The contract of a layer kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from distops.network.spec import Spec

T = TypeVar("T")
Group = tuple[int, ...]
Converter = Callable[[Any, str], Any]  # takes a user's value and the argument's name

# Takes the input arrays and then the output arrays, and fills those. Inputs are aligned and native,
# with any strides. Outputs are contiguous and apart from them. NumPy's warnings are off.
# A view's kernel takes the inputs alone and returns its result.
Kernel = Callable[..., Any]


class AfterExchangeError(Exception):
    """A collective's kernel failed once its exchange was over, so its peers do not know."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


class Setting(NamedTuple):
    """Where a kernel runs."""

    arrays: Any  # numpy or cupy
    comm: Any = None  # the Communicator of the op's members
    # Gives an array that other steps overwrite. In one step, each key has its own memory.
    scratch: Callable[[Hashable, Spec], Any] = lambda key, spec: np.empty(spec.shape, spec.dtype)


@dataclass(frozen=True, eq=False)
class Op(ABC):
    """A layer's settings, apart from what it is connected to.

    Its inputs are those that it was added with, and then those of `optional_inputs` whose indices
    are in `connected`, which is sorted.
    """

    kind: ClassVar[str]
    # Whether an element of the output follows from the matching elements of the broadcast inputs
    # alone, with the same bits wherever they lie.
    is_pointwise: ClassVar[bool] = False
    works_in_place: ClassVar[bool] = False  # whether the output may be one of the inputs
    attributes: ClassVar[Mapping[str, Converter]] = {}  # the fields that users may set later
    optional_inputs: ClassVar[Mapping[int, str]] = {}  # their names, by set_input's index

    connected: tuple[int, ...] = field(default=(), kw_only=True)

    @classmethod
    def with_attributes(cls, **values: Any) -> Self:
        """Return the op for a user's values, which are checked as when they are set later."""
        return cls(**{name: cls.attributes[name](value, name) for name, value in values.items()})

    @property
    def output_count(self) -> int:
        return 1

    @property
    def members(self) -> Group:
        """The ranks that must run this op together once it is placed. None for a local op."""
        return ()

    @property
    def is_local(self) -> bool:
        """Whether its outputs follow from this rank's inputs alone."""
        return True

    @property
    def is_view(self) -> bool:
        """Whether its only output may share the memory of its first input."""
        return False

    @property
    def reads_only_shapes(self) -> bool:
        """Whether `infer` gives its values, whatever the inputs hold."""
        return False

    def placed(self, rank: int, size: int) -> "Op":
        """Return what `rank` of a communicator of `size` ranks does for this layer."""
        return self

    def optional(self, inputs: Sequence[T]) -> dict[str, T]:
        """Return the optional inputs among `inputs`, by name."""
        names = (self.optional_inputs[index] for index in self.connected)
        return dict(zip(names, inputs[len(inputs) - len(self.connected) :], strict=True))

    def value_inputs(self, count: int) -> Sequence[int]:
        """Return the positions of the inputs whose values `infer` and `prepare` read."""
        return range(count - len(self.connected), count)

    def moved_inputs(self, count: int) -> Sequence[int]:
        """Return the positions of the inputs whose elements it only rearranges, if that is all.

        Values then pass through it though some are unknown, like the lengths of a dynamic shape.
        """
        return ()

    @abstractmethod
    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """Return the outputs' dtypes and shapes, or raise ValueError or TypeError.

        Called as the layer is added and at build, when lengths and values may be unknown, and
        before `prepare`.
        """

    @abstractmethod
    def prepare(self, setting: Setting, *inputs: Spec) -> Kernel:
        """Return the kernel for inputs whose shapes are known, as are those of `value_inputs`.

        It is called again only when they change, so all deciding belongs here. Equal ops with
        equal inputs may share one kernel.
        """

    def __str__(self) -> str:
        return self.kind
