"""Running NCCL on fewer GPUs than ranks, for the benchmarks and the tests."""


def nccl_settings(rank: int) -> dict[str, str]:
    """Return the variables that let ranks share a GPU, by making each seem a host to NCCL."""
    return {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
    }
