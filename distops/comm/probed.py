"""What `Communicator.probe` tells of a message."""

from typing import NamedTuple

from distops.arrays import Shape
from distops.dtypes import DType


class Probed(NamedTuple):
    src: int
    tag: int
    shape: Shape | None  # these two are None for an object
    dtype: DType | None
