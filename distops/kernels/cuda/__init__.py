"""The local kernels and the rank fold on a GPU, for arguments that have been checked.

All work goes to CuPy's current device and stream, and nothing waits for it.
"""

from distops.kernels.cuda.matmul import multiply
from distops.kernels.cuda.pointwise import combine, empty, fill
from distops.kernels.cuda.reductions import fold, reduce, search

__all__ = ["combine", "empty", "fill", "fold", "multiply", "reduce", "search"]
