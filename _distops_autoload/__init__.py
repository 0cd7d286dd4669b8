"""Lets `init_process_group("distops")` work in a program that has not imported distops.

PyTorch calls `announce` in every process that imports it. So this lies outside the package, and
imports none of that until the program names the backend.
"""

from importlib import import_module
from typing import Any


def announce() -> None:
    dist: Any = import_module("torch.distributed")
    if not dist.is_available():
        return
    parse = dist.Backend.__new__

    def parse_and_load(kind: type, name: object) -> Any:
        """Every name passes through here before a store or a group is made."""
        if "distops" in str(name).lower():
            import_module("distops.torch")
        return parse(kind, name)

    dist.Backend.__new__ = staticmethod(parse_and_load)
    dist.Backend.DISTOPS = "distops"
    dist.is_distops_available = lambda: True  # which `is_backend_available` looks for
