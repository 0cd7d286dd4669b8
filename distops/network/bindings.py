"""The checks of the arrays that a run is given."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from distops.arrays import Array, as_array, as_out, on_gpu, usable
from distops.dtypes import DType, native
from distops.network.overlap import first_overlap
from distops.network.plan import Plan
from distops.network.spec import Spec, can_be_equal


def bind_inputs(plan: Plan, inputs: Any) -> tuple[dict[int, Array], bool]:
    """Return the input arrays by tensor, and whether any came from PyTorch."""
    _check_names(inputs, "inputs", plan.inputs, "inputs")
    arrays = {}
    from_torch = False
    for name, tensor in plan.inputs.items():
        spec, argument = plan.specs[tensor], f"inputs[{name!r}]"
        if name not in inputs:
            raise ValueError(f"{argument} is missing. Pass an array of {spec}.")
        array, kind = as_array(inputs[name], argument)
        if kind in ("torch", "torch-cuda"):
            from_torch = True
        elif kind == "number" and _fits(inputs[name], spec.dtype):
            array = array.astype(spec.dtype)
        if native(array.dtype) != spec.dtype:
            raise TypeError(
                f"{argument} has dtype {array.dtype}, but the network takes {spec.dtype}. "
                "Convert it, or change add_input."
            )
        if array.shape != spec.shape and not can_be_equal(array.shape, spec.shape):
            raise ValueError(
                f"{argument} has shape {array.shape}, but the network takes {spec.shape}. "
                "Pass that shape, or give add_input -1 for the lengths that vary."
            )
        arrays[tensor] = array if on_gpu(array) else usable(array, order="C")
    return arrays, from_torch


def check_out_names(plan: Plan, out: Any) -> None:
    _check_names(out, "out", plan.outputs, "outputs")


def bind_out(plan: Plan, out: Any, specs: Mapping[int, Spec], gpu: bool) -> dict[int, Array]:
    """Return writable views of the arrays that `out` names, by tensor."""
    views = {}
    for name, value in out.items():
        dtype, shape = specs[plan.outputs[name]].port
        views[name] = as_out(value, shape, dtype, f"out[{name!r}]", gpu)
    if pair := first_overlap(list(views.values()), gpu):
        first, second = (list(views)[at] for at in pair)
        raise ValueError(
            f"out[{first!r}] and out[{second!r}] share memory. Give each an array of its own."
        )
    return {plan.outputs[name]: view for name, view in views.items()}


def _check_names(arrays: Any, argument: str, names: Collection[str], role: str) -> None:
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"{argument} is of type {type(arrays).__name__}. Pass a dict of arrays by name; the "
            f"network's {role} are {list(names)}."
        )
    for name in arrays:
        if name not in names:
            raise ValueError(
                f"{argument} has {name!r}, but the network's {role} are {list(names)}."
            )


def _fits(number: Any, dtype: DType) -> bool:
    """Return whether a Python number can stand for a scalar of `dtype`."""
    if dtype.kind in "iu":
        return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    is_float = dtype.kind == "f" or dtype.name == "bfloat16"
    if dtype.kind != "c" and (not is_float or isinstance(number, complex)):
        return False
    return bool(np.isfinite(np.array(number).astype(dtype)) == np.isfinite(number))
