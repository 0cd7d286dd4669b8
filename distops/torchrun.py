"""Finding a job by torchrun's variables, whether torchrun or something else has set them."""

from collections.abc import Mapping

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

# No two jobs hold one port at once.
_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")


def identity(env: Mapping[str, str], is_on_one_host: bool) -> list[str]:
    """Return what tells the job from others, and is equal on all its ranks."""
    # Each agent counts only the restarts that its own workers caused, so hosts may disagree.
    names = (*_IDENTITY, "TORCHELASTIC_RESTART_COUNT") if is_on_one_host else _IDENTITY
    return [env.get(name, "") for name in names]


def serves_store(env: Mapping[str, str]) -> bool:
    """Tell whether an agent listens on MASTER_PORT. If not, that is left to rank 0."""
    return env.get(AGENT_STORE) == "True"
