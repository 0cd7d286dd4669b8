"""The torch.distributed backend. Importing this registers it under the name "distops"."""

from functools import cache

from distops.errors import BackendUnavailable

try:
    import torch.distributed  # noqa: F401
except ModuleNotFoundError as error:
    raise BackendUnavailable(
        "distops.torch needs PyTorch. Run: pip install 'distops[torch]'"
    ) from error

from distops.torch import backend, launchers, patches
from distops.torch.backend import replace_gloo

__all__ = ["replace_gloo"]


@cache
def _register() -> None:
    """Also the entry point through which PyTorch 2.14 and later find the backend."""
    backend.register()
    patches.apply()
    launchers.extend_env_rendezvous()


_register()
