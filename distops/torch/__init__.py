"""The torch.distributed backend. Importing this registers it under the name "distops"."""

from functools import cache

from distops.errors import BackendUnavailable

try:
    import torch.distributed as dist
except ModuleNotFoundError as error:
    raise BackendUnavailable(
        "distops.torch needs PyTorch. Run: pip install 'distops[torch]'"
    ) from error

from distops.torch import group, launchers

__all__: list[str] = []


@cache
def _register() -> None:
    """Also the entry point through which PyTorch 2.14 and later find the backend."""
    dist.Backend.register_backend(
        group.NAME, group.create, extended_api=True, devices=["cpu", "cuda"]
    )
    launchers.extend_env_rendezvous()


_register()
