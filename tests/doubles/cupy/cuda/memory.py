from cupy._memory import PooledMemory

__all__ = ["PooledMemory"]
