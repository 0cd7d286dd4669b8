"""Integers that a layer takes from an attribute or from a tensor."""

from typing import Any

from distops.network.spec import Spec, as_ints

Integers = tuple[int | None, ...]  # None for each that is known only at run time


def as_ints_or_none(value: Any, argument: str) -> tuple[int, ...] | None:
    return None if value is None else as_ints(value, argument)


def check_integers(spec: Spec, argument: str) -> None:
    if spec.dtype.kind not in "iu":
        raise TypeError(
            f"{argument} has dtype {spec.dtype}, but it must hold integers. Convert it with "
            "add_cast."
        )


def integers(spec: Spec, argument: str) -> Integers:
    """Return what a vector holds. A scalar counts as a vector of one."""
    check_integers(spec, argument)
    if len(spec.shape) > 1:
        raise ValueError(
            f"{argument} has shape {spec.shape}, but it must be a vector. Flatten it with "
            "add_shuffle."
        )
    return spec.numbers(argument)
