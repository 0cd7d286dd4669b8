"""Finding a job by torchrun's variables, whether torchrun or something else has set them."""

from collections.abc import Mapping

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"

# No two jobs of one first host hold a port at once.
_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_PORT")
# Hosts may spell the address differently, and an agent counts only the restarts that it caused.
_OF_A_HOST = ("MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT")


def identity(env: Mapping[str, str], is_on_one_host: bool) -> list[str]:
    """Return what tells the job from others, and is equal on all its ranks."""
    return [env.get(name, "") for name in _IDENTITY + _OF_A_HOST * is_on_one_host]


def serves_store(env: Mapping[str, str]) -> bool:
    """Tell whether an agent listens on MASTER_PORT. If not, that is left to rank 0."""
    return env.get(AGENT_STORE) == "True"
