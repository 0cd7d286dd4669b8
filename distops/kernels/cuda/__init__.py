"""The local kernels and the rank fold on a GPU, for arguments that have been checked.

All work goes to CuPy's current device and stream, and nothing waits for it.
"""

from distops.kernels.cuda.exact import reduce_exact as reduce_exact
from distops.kernels.cuda.matmul import multiply as multiply
from distops.kernels.cuda.pointwise import assign as assign
from distops.kernels.cuda.pointwise import combine as combine
from distops.kernels.cuda.pointwise import empty as empty
from distops.kernels.cuda.pointwise import fill as fill
from distops.kernels.cuda.reductions import fold as fold
from distops.kernels.cuda.reductions import reduce as reduce
from distops.kernels.cuda.reductions import search as search
from distops.kernels.cuda.ufuncs import UFUNCS as UFUNCS
