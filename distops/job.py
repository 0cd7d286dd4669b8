"""The environment that launchers write and `init()` reads."""

import os
import signal
import socket
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from distops import origin, slurm, torchrun
from distops.errors import BackendUnavailable
from distops.origin import Origin
from distops.system import addresses

MAX_RANKS = 1024  # on one host; csrc/shm/segment.h sizes its tables by this
ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)  # the signals that ask a job to end
GRACE_SECONDS = 30.0  # from one of them until its ranks are killed
UNNAMED = "mpi"  # the nonce of a job whose launcher gives it none
OWN_PORT = "DISTOPS_MASTER_PORT"  # our launcher's MASTER_PORT, which tells it from the user's

_ADDRESS = "DISTOPS_ADDRESS"
_FIRST_ON_HOST, _COUNT_ON_HOST = "DISTOPS_NODE_FIRST", "DISTOPS_NODE_SIZE"
_REPORT_SECONDS = 1.0  # how long a report waits for room in the launcher's queue


class Job(NamedTuple):
    """One process's place in a job."""

    nonce: str  # keeps the sockets of simultaneous jobs apart
    rank: int
    size: int
    has_liveness_sockets: bool = True  # only our own launcher keeps them
    under_mpi: bool = False  # started by mpiexec, or by srun with MPI
    address: str = ""  # "host:port" where its ranks meet, if it may span hosts without MPI
    meets_in_store: bool = False  # PyTorch's store is served there, as by torchrun, and not rank 0
    node_ranks: range | None = None  # those that this host's launcher started, if it is one of many

    @property
    def near(self) -> range:
        """The ranks that our launcher on this host has started."""
        return self.node_ranks or range(self.size)

    def environment(self) -> dict[str, str]:
        """Return the variables that make `current()` give this job."""
        return {
            "DISTOPS_JOB": self.nonce,
            "DISTOPS_RANK": str(self.rank),
            "DISTOPS_SIZE": str(self.size),
            "DISTOPS_UNDER_MPI": str(int(self.under_mpi)),
            _ADDRESS: self.address,
            _FIRST_ON_HOST: str(self.near.start),
            _COUNT_ON_HOST: str(len(self.near)),
        }

    def liveness_socket(self, rank: int) -> str:
        """Return the abstract address that the launcher keeps bound while `rank` runs.

        It is how ranks that share no memory yet learn that a peer will never come.
        """
        name = self.nonce
        if self.address and not self.has_liveness_sockets:  # a nonce may not tell such jobs apart
            name = _nonce_of([name, self.address])
        return f"\0distops-{name}-rank-{rank}"

    def exit_socket(self, rank: int) -> str:
        """Return the address that other hosts' launchers bind if `rank` is the first to end."""
        return f"{self.liveness_socket(rank)}-exited"

    def has_exited(self, rank: int) -> bool:
        """Tell whether the launcher has seen `rank` end."""
        if self.under_mpi or not self.has_liveness_sockets:
            return False
        if rank in self.near:  # only its own host sees its socket
            return not _is_bound(self.liveness_socket(rank))
        return _is_bound(self.exit_socket(rank))

    def is_lost(self, rank: int) -> bool:
        """Tell whether `rank` has ended, other than by a secondary failure after another rank."""
        return self.has_exited(rank) and not _is_bound(self.liveness_socket(rank) + "-secondary")

    def report_lost(self, ranks: Iterable[int]) -> None:
        """Tell the launcher that this rank saw `ranks` of the job go.

        A rank that then fails may exit before they do, and must not be taken for the cause.
        """
        self._report("lost", ranks)

    def report_late(self, ranks: Iterable[int]) -> None:
        """Tell the launcher that this rank gave up waiting for `ranks`, whose stacks it takes."""
        self._report("late", ranks)

    def report_abort(self, code: int) -> None:
        """Tell the launcher to end the job with `code`."""
        self._report("abort", [code])

    def report_recovered(self) -> None:
        """Tell the launcher that this rank has shrunk, so that its later failures are its own."""
        self._report("recovered", [])

    def report_starting_mpi(self) -> None:
        """Tell the launcher that this rank enters MPI_Init, which needs every rank."""
        self._report("starting", [])

    def report_finishing(self, code: int) -> None:
        """Tell the launcher that this rank will exit with `code` once MPI_Finalize lets it."""
        self._report("finishing", [code])

    def _report(self, kind: str, numbers: Iterable[int]) -> None:
        if not self.has_liveness_sockets:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.settimeout(_REPORT_SECONDS)
            line.connect(self.liveness_socket(self.rank))  # fails when there is no launcher
            line.send(" ".join([kind, *(f"{number:d}" for number in numbers)]).encode())


def _is_bound(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0


def new_nonce() -> str:
    return os.urandom(12).hex()


def launched() -> Job | None:
    """Return this process's job if our launcher, MPI's or srun started it.

    The others are those that PyTorch finds by itself.
    """
    launcher = Origin().launcher
    return None if launcher in (origin.TORCHRUN, origin.UNKNOWN) else _job_of(launcher)


def current() -> Job:
    """Return this process's job, which is of size 1 when no launcher started it.

    Only `joinable` is sure to give its address, which may take a look-up.
    """
    return _job_of(Origin().launcher) or Job(new_nonce(), 0, 1)


def joinable() -> Job:
    """Return `current()` with its address, or raise if that is not the whole job."""
    found, env = Origin(), os.environ
    launcher, place = found.launcher, current()
    if "WORLD_SIZE" in found.torch_variables():
        size = _number("WORLD_SIZE", least=1)
        if launcher is not origin.UNKNOWN and found.has_unknown_launcher():
            missing = " and ".join(name for name in origin.USUAL_VARIABLES if not env.get(name))
            raise BackendUnavailable(
                f"WORLD_SIZE={size} says that another launcher started this job, and distops "
                f"cannot join it without {missing}. Set {', '.join(origin.USUAL_VARIABLES)} on "
                f"every rank, or start it with `distops run -n {size} ...`, mpiexec or torchrun."
            )
    if launcher and not launcher.size:
        raise BackendUnavailable(
            f"{launcher.rank}={env[launcher.rank]} says that a launcher started this job, "
            "but no variable gives its size. Start it with `distops run`, mpiexec, srun or "
            "torchrun, or call distops.from_mpi(MPI.COMM_WORLD) in place of init()."
        )
    check_ranks_on_host(on_host(place)[1])
    if launcher is origin.SLURM and not place.under_mpi and slurm.has_several_nodes(env):
        return place._replace(address=addresses.join(*meeting_of_step()))
    if launcher is origin.UNKNOWN or (launcher is origin.TORCHRUN and not _has_one_agent()):
        is_served = launcher is origin.TORCHRUN and torchrun.serves_store(env)
        address = addresses.join(_text("MASTER_ADDR"), _master_port())
        return place._replace(address=address, meets_in_store=is_served)
    if launcher is None and origin.SLURM in found.present and (text := slurm.unused_tasks(env)):
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return place


def made_by_variables() -> str:
    """Say so if only the four usual variables make this job, since they may be left over."""
    if Origin().launcher is not origin.UNKNOWN:
        return ""
    *others, last = (f"{name}={os.environ[name]}" for name in origin.USUAL_VARIABLES)
    return (
        f"{', '.join(others)} and {last} make this process a rank of a job. Start its other "
        "ranks, or, if they are left over, unset them for a job of size 1."
    )


def meeting_of_step() -> tuple[str, int]:
    """Return the host and the port at which the tasks of srun meet."""
    env = os.environ
    users = {} if Origin().is_within_a_torch_job() else env
    host = users.get("MASTER_ADDR") or slurm.first_host(env)
    return host, _master_port() if users.get("MASTER_PORT") else slurm.port(env)


def on_host(place: Job) -> tuple[int, int]:
    """Return the local rank and size that the launcher gave, or those of a lone rank if none."""
    found, env = Origin(), os.environ
    launcher = found.mpiexec if place.under_mpi else found.launcher
    if place.under_mpi or launcher in (origin.SLURM, origin.TORCHRUN, origin.UNKNOWN):
        if launcher is origin.TORCHRUN and _has_one_agent():
            return place.rank, place.size
        return _stated_on_host(launcher) if launcher and env.get(launcher.local_rank) else (0, 1)
    return place.rank - place.near.start, len(place.near)


def _stated_on_host(launcher: origin.Launcher) -> tuple[int, int]:
    if launcher is origin.SLURM:  # which lists the host's ranks
        count = os.environ.get("SLURM_GTIDS", "").count(",") + 1
        return _number(launcher.local_rank, least=0), count
    is_unsure = not os.environ.get(launcher.local_size) or Origin().is_within_a_torch_job()
    if launcher is origin.UNKNOWN and is_unsure:  # they may be those of the launcher above
        return 0, 1
    return _place(launcher.local_rank, launcher.local_size)


def check_ranks_on_host(count: int) -> None:
    if count > MAX_RANKS:
        raise BackendUnavailable(
            f"the job has {count} ranks on one host, and the limit is {MAX_RANKS}. Start fewer, "
            "or spread them over more hosts."
        )


def _job_of(launcher: origin.Launcher | None) -> Job | None:
    if launcher is None or not launcher.size:
        return None
    env = os.environ
    rank, size = _place(launcher.rank, launcher.size)
    if launcher is origin.DISTOPS:
        ours = Job(env[launcher.sign], rank, size, under_mpi=env.get("DISTOPS_UNDER_MPI") == "1")
        if not (address := env.get(_ADDRESS)):
            return ours
        first, count = _number(_FIRST_ON_HOST, least=0), _number(_COUNT_ON_HOST, least=1)
        return ours._replace(address=address, node_ranks=range(first, first + count))
    if launcher in (origin.TORCHRUN, origin.UNKNOWN):
        identity = torchrun.identity(env, launcher is origin.TORCHRUN and _has_one_agent())
    elif launcher is origin.SLURM and not slurm.uses_mpi(_without_imitation()):
        identity = slurm.identity(env)
    else:
        return Job(UNNAMED, rank, size, has_liveness_sockets=False, under_mpi=True)
    return Job(_nonce_of(identity), rank, size, has_liveness_sockets=False)


def _without_imitation() -> dict[str, str]:
    imitated = origin.imitated(os.environ)
    return {name: value for name, value in os.environ.items() if name not in imitated}


def _has_one_agent() -> bool:
    return _number(origin.TORCHRUN.local_size, least=1) == _number(origin.TORCHRUN.size, least=1)


def _nonce_of(identity: list[str]) -> str:
    from hashlib import blake2b  # slow to import, and the launcher seldom needs it

    return blake2b(os.fsencode("\n".join(identity)), digest_size=12).hexdigest()


def _place(rank_name: str, size_name: str) -> tuple[int, int]:
    size, rank = _number(size_name, least=1), _number(rank_name, least=0)
    if rank >= size:
        raise ValueError(
            f"{rank_name} is {rank}, but {size_name} is {size}, and ranks count from 0. "
            "Correct them, or leave both to the launcher."
        )
    return rank, size


def _master_port() -> int:
    text = _text("MASTER_PORT")
    with suppress(ValueError):
        return addresses.check_port(int(text))
    raise ValueError(f"MASTER_PORT is {text!r}. Use a port from 1 to 65535, the same on all ranks.")


def _text(name: str) -> str:
    if text := os.environ.get(name):
        return text
    raise ValueError(
        f"{name} is not set, unlike the launcher's other variables: leave it to the launcher."
    )


def _number(name: str, least: int) -> int:
    text = os.environ.get(name)
    with suppress(ValueError):
        if (number := int(text or "")) >= least:
            return number
    value = "not set, unlike the launcher's other variables" if text is None else repr(text)
    raise ValueError(
        f"{name} is {value}. It must be a whole number, {least} or more: leave it to the launcher."
    )
