"""Small arrays that differ by rank and position."""

import numpy as np


def values(rank, n=7, dtype="float32"):
    return (100 * (rank + 1) + np.arange(n) * (rank + 2)).astype(dtype)
