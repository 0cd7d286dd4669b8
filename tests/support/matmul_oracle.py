"""Operands for matrix_multiply, and their products by neither BLAS nor the core."""

import numpy as np
from support.inputs import values


def exact_values(shape, dtype, seed):
    """Return values whose products add up to the same float32 in any order."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.15
    if dtype.kind in "iu":
        return values(shape, dtype, seed)
    real, imaginary = rng.integers(-40, 41, (2, *shape)) / 8
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def operand_shapes(m, k, n, op_a, op_b):
    a = {"none": (m, k), "transpose": (k, m), "vector": (k,)}[op_a]
    return a, {"none": (k, n), "transpose": (n, k), "vector": (k,)}[op_b]


def expected(a, b, op_a="none", op_b="none"):
    wide = {"b": bool, "i": np.uint64, "u": np.uint64, "c": complex}.get(a.dtype.kind, float)
    left = {"none": "mk", "transpose": "km", "vector": "k"}[op_a]
    right = {"none": "kn", "transpose": "nk", "vector": "k"}[op_b]
    kept = (left + right).replace("k", "")
    total = np.einsum(f"...{left},...{right}->...{kept}", a.astype(wide), b.astype(wide))
    return np.asarray(total).astype(a.dtype)
