"""Broadcasting, for arrays and for a network's tensors, whose lengths may not be known yet."""

from functools import lru_cache
from itertools import zip_longest

from distops.arrays import Shape

DYNAMIC = -1


@lru_cache(maxsize=256)  # a network asks the same of many layers whenever a length changes
def broadcast(a: Shape, b: Shape) -> Shape | None:
    """Return the shape that NumPy broadcasts two shapes to, or None if there can be none."""
    lengths = []
    for pair in zip_longest(reversed(a), reversed(b), fillvalue=1):
        fixed = set(pair) - {1, DYNAMIC}
        if len(fixed) > 1:
            return None
        lengths.append(fixed.pop() if fixed else min(pair))
    return tuple(reversed(lengths))
