"""Finding a job that torchrun started."""

from collections.abc import Mapping

from distops.errors import BackendUnavailable

# No two jobs on a host hold one port at once, and each restart is a job of its own.
_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")


def has_started(env: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in env


def place(env: Mapping[str, str]) -> tuple[str, int, int]:
    """Return the job's nonce, this process's rank and the job's size."""
    size, local_size = int(env["WORLD_SIZE"]), int(env["LOCAL_WORLD_SIZE"])
    if size != local_size:
        raise BackendUnavailable(
            f"init: torchrun started {size} ranks, only {local_size} of them on this host, and "
            "distops joins torchrun's jobs on one host only. Use `torchrun --nnodes 1`."
        )
    identity = "\n".join(env.get(name, "") for name in _IDENTITY)
    from hashlib import blake2b  # slow to import, and the launcher never needs it

    return blake2b(identity.encode(), digest_size=12).hexdigest(), int(env["RANK"]), size
