"""Lets `init_process_group("distops")` work in a program that has not imported distops.

PyTorch calls `announce` in every process that imports it. So this lies outside the package, and
imports none of that until the program names the backend.
"""

from importlib import import_module


class _Name:
    """`Backend("distops")` looks up the attribute DISTOPS, before any group or store is made."""

    def __get__(self, instance: object, owner: type) -> str:
        owner.DISTOPS = "distops"  # type: ignore[attr-defined]
        import_module("distops.torch")
        return "distops"


def announce() -> None:
    dist = import_module("torch.distributed")
    if dist.is_available():
        dist.Backend.DISTOPS = _Name()
