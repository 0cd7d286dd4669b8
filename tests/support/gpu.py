"""Where tests get a GPU: from the double of CuPy, unless `make test-gpu` asks for real ones."""

import os
from pathlib import Path

IS_REAL = os.environ.get("DISTOPS_TEST_GPU") == "1"
# DISTOPS_TEST_GPU=double runs on the double what CI has no time for, as real GPUs always do.
IS_THOROUGH = "DISTOPS_TEST_GPU" in os.environ
DOUBLES = Path(__file__).parents[1] / "doubles"


def environment():
    """The variables that give a subprocess the CuPy that the `cupy` fixture gives."""
    if IS_REAL:
        return {}
    paths = [str(DOUBLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def nccl_settings(rank):
    """The variables that let NCCL serve ranks that share a GPU, by making each seem a host."""
    return {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }
