"""Finding a job that torchrun started."""

from collections.abc import Mapping

from distops.errors import BackendUnavailable

# No two jobs on a host hold one port at once, and each restart is a job of its own.
_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


def nonce(env: Mapping[str, str]) -> str:
    from hashlib import blake2b  # slow to import, and the launcher never needs it

    identity = "\n".join(env.get(name, "") for name in _IDENTITY)
    return blake2b(identity.encode(), digest_size=12).hexdigest()


def check_one_host(size: int, local_size: int) -> None:
    if size != local_size:
        raise BackendUnavailable(
            f"torchrun started {size} ranks, only {local_size} of them on this host, and "
            "distops joins torchrun's jobs on one host only. Use `torchrun --nnodes 1`."
        )
