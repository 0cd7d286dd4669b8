"""Calls `distops.torch.replace_gloo()` as soon as the program has imported torch, if it ever does.

`distops run --replace-gloo` puts this folder on PYTHONPATH, where the ranks' children find it too.
"""

from __future__ import annotations  # a rank may start an older Python

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _replace_gloo() -> None:
    from importlib.util import find_spec

    if not find_spec("distops"):
        print(f"distops: {sys.executable} lacks distops, so Gloo is not replaced", file=sys.stderr)
        return
    # Not from the package, whose own unfinished import may be the one that has imported torch.
    from distops.torch.backend import replace_gloo

    replace_gloo()


class _Finder:
    """It stays on `sys.meta_path`, because libraries look for torch without importing it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec is None or spec.loader is None:
            return spec
        from copy import copy

        execute = spec.loader.exec_module

        def exec_module(torch: Any) -> None:
            execute(torch)
            _replace_gloo()

        spec.loader = copy(spec.loader)  # it may serve other modules too
        spec.loader.exec_module = exec_module
        return spec


def _run_hidden() -> None:
    """Run the `sitecustomize` that this one hid, if any."""
    sys.path.remove(os.path.dirname(__file__))
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _Finder())
_run_hidden()
if "torch" in sys.modules:  # a .pth file has imported it
    _replace_gloo()
