"""The timed calls, each in its library's fastest form. Only this differs between contestants."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version

import distops
from distops.bench.collectives import Collective
from distops.bench.timing import Action
from distops.dtypes import Array

COMPARED = ("allreduce", "allgather", "broadcast", "reduce_scatter", "alltoall")
OP = distops.ReduceOperation.SUM
ROOT_RANK = 0
WITHOUT_PAIR_ALGORITHMS = "distops 3+"
AS_MPI4PY = "distops.MPI"
GLOO = "gloo"


class Distops:
    def __init__(self) -> None:
        self.comm = distops.init()
        self.rank, self.size = self.comm.rank, self.comm.size
        self.version = distops.__version__

    def bind(self, collective: Collective, x: Array, out: Array) -> Action:
        return collective.bind(self.comm, x, out, OP, ROOT_RANK)

    def bind_dict(self, x: dict[str, Array]) -> Callable[[], dict[str, Array]]:
        allreduce = self.comm.allreduce
        return lambda: allreduce(x)


class Mpi:
    def __init__(self, wheel: str) -> None:
        import mpi4py

        mpi4py.rc.thread_level = "single"  # the default makes MPI take locks
        from mpi4py import MPI

        self.mpi = MPI
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.version = f"{version(wheel)} (mpi4py {version('mpi4py')})"

    def bind(self, collective: Collective, x: Array, out: Array) -> Action:
        mpi, world = self.mpi, self.mpi.COMM_WORLD
        # Given bare arrays, mpi4py would ask NumPy for a buffer and look up its type on each call.
        send, receive = (x.data, mpi.FLOAT), (out.data, mpi.FLOAT)
        if collective.name == "broadcast":
            bcast = world.Bcast
            return lambda: bcast(send)
        method = {
            "allreduce": world.Allreduce,
            "allgather": world.Allgather,
            "reduce_scatter": world.Reduce_scatter_block,
            "alltoall": world.Alltoall,
        }[collective.name]
        return lambda: method(send, receive)  # SUM is the default, and so is root 0 above

    def bind_dict(self, x: dict[str, Array]) -> Callable[[], dict[str, Array]]:
        """Return a call for each array. Unlike distops, MPI gets its results' memory for free."""
        allreduce, kind = self.mpi.COMM_WORLD.Allreduce, self.mpi.FLOAT
        out = {key: leaf.copy() for key, leaf in x.items()}
        buffers = [((x[key].data, kind), (out[key].data, kind)) for key in x]

        def call() -> dict[str, Array]:
            for send, receive in buffers:
                allreduce(send, receive)
            return out

        return call


class Gloo:
    """PyTorch's backend, which joins by the four usual variables. It sums only in place."""

    def __init__(self) -> None:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        self._from_numpy, self._group = torch.from_numpy, dist.group.WORLD
        self._options = dist.AllreduceOptions()
        self.rank, self.size, self.version = (
            dist.get_rank(),
            dist.get_world_size(),
            version("torch"),
        )

    def bind(self, collective: Collective, x: Array, out: Array) -> Action:
        """Return a sum of what is in `out`, without the checks of `dist.all_reduce`."""
        assert collective.name == "allreduce"
        allreduce, tensors, options = self._group.allreduce, [self._from_numpy(out)], self._options
        return lambda: allreduce(tensors, options).wait()


Library = Distops | Mpi | Gloo


def load(wheel: str) -> Library:
    """Join the job with an MPI's wheel, with "distops", or with one of the names above."""
    if wheel == GLOO:
        return Gloo()
    if wheel == AS_MPI4PY:
        library = Mpi("distops")  # under `distops run`, its `import mpi4py` gives distops' own
        library.version = distops.__version__
        return library
    if wheel == WITHOUT_PAIR_ALGORITHMS:
        # Larger machines run the algorithms for three or more ranks, which two cores cannot time.
        import_module("distops._core").use_pair_algorithms(False)
    elif wheel != "distops":
        return Mpi(wheel)
    return Distops()
