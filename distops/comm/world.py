"""The job's communicator."""

import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

from distops import job
from distops.arguments import as_flag, as_int, as_rank
from distops.comm import children, meetings, shutdown
from distops.comm.blame import attribute
from distops.comm.communicator import Communicator
from distops.comm.meetings import Settings
from distops.comm.timeouts import DEFAULT_TIMEOUT, as_timeout, default_timeout
from distops.errors import BackendUnavailable, CollectiveTimeout, in_call
from distops.origin import SLURM, Origin
from distops.transport.alone import Alone
from distops.transport.contract import Agreeing, share
from distops.transport.shm.bootstrap import agree_on_settings
from distops.waits import watch

_TRANSPORTS = ("auto", "shm", "mpi")
_VARIABLE = "DISTOPS_TRANSPORT"

_lock = threading.Lock()
_world: Communicator | None = None
_parents: Communicator | None = None  # in a forked child, what `_world` was in its parent
_joins: Counter[str] = Counter()  # by job, since each join needs a meeting of its own


def init(
    transport: str = "auto", *, timeout: float | None = None, exact_order: bool = False
) -> Communicator:
    """Return the job's communicator, the same one until it is closed.

    Without a launcher it has size 1. `timeout` is the seconds that a call waits for a peer: by
    default DISTOPS_TIMEOUT, or 600. DISTOPS_TRANSPORT decides what "auto" means. With
    `exact_order`, float sums across hosts and on GPUs are the fold in rank order too. A later call
    raises ValueError if it asks for a transport or an `exact_order` that is not in force.
    """
    global _world
    with _lock:
        if (comm := _latest()) and not comm.closed:
            try:
                _check_in_force(comm, transport, exact_order)
                seconds = comm.timeout if timeout is None else as_timeout(timeout)
            except Exception as error:
                raise in_call(error, "init", comm.rank) from None
            if seconds != comm.timeout:
                comm.timeout = seconds
            return comm
        try:
            place = job.joinable()
        except Exception as error:
            raise in_call(error, "init") from None
        try:
            _world = _join(place, _settings(transport, timeout, exact_order))
        except Exception as error:
            attribute(error, "init", place.rank, range(place.size))
            raise
        return _world


def from_mpi(
    comm: Any, transport: str = "auto", *, timeout: float | None = None, exact_order: bool = False
) -> Communicator:
    """Return a new communicator with the ranks of an mpi4py one. All of them call this.

    It works on a private duplicate, so the program's own MPI calls are not disturbed.
    """
    from distops.transport.mpi import library

    rank, world_ranks = job.current().rank, []
    try:
        settings = _settings(transport, timeout, exact_order)
        mpi = sys.modules.get("mpi4py.MPI")
        is_ours = hasattr(comm, "_connect")  # of distops.MPI
        if not (is_ours or (mpi and isinstance(comm, mpi.Intracomm))) or not comm:
            raise TypeError(f"comm is {comm!r}. Pass an mpi4py intracommunicator, not COMM_NULL.")
        if is_ours:
            rank = comm.rank
            return _duplicate(comm._connect("from_mpi"), settings)
        world = library.load().COMM_WORLD
        rank = comm.rank
        _warn_if_apart(world.size)
        groups = comm.Get_group(), world.Get_group()
        world_ranks = groups[0].Translate_ranks(None, groups[1])
        for group in groups:
            group.Free()
        place = job.current()._replace(rank=world.rank, size=world.size)
        answer_for(place)
        with _joining_over_mpi("from_mpi", place, world_ranks, settings):
            return _over_mpi(comm, settings, world_ranks)
    except Exception as error:
        if isinstance(error, CollectiveTimeout) and error.held_up_by is not None and world_ranks:
            error.ranks = [world_ranks.index(each) for each in error.ranks]
        in_call(error, "from_mpi", rank)
        raise


def connect(
    address: str,
    rank: int,
    size: int,
    *,
    token: str | bytes | None = None,
    timeout: float | None = None,
    exact_order: bool = False,
) -> Communicator:
    """Return a new communicator of `size` processes that something else has started.

    All of them call this. `address` is rank 0's "host:port", where it listens while they join.
    `token` is their secret: by default DISTOPS_TOKEN, or that in the user's home folder.
    """
    try:
        if (size := as_int(size, "size")) < 1:
            raise ValueError(f"size is {size}. Pass the number of processes, 1 or more.")
        rank = as_rank(rank, size, "rank")
        seconds = default_timeout() if timeout is None else as_timeout(timeout)
        settings = Settings("auto", seconds, as_flag(exact_order, "exact_order"))
        secret = None if token is None else _as_secret(token)
    except Exception as error:
        raise in_call(error, "connect") from None
    try:
        answer_for(job.Job(f"connect {address}", rank, size, has_liveness_sockets=False))
        transport = meetings.join_at(address, rank, size, secret, settings)
    except Exception as error:
        in_call(error, "connect", rank)
        raise
    return Communicator(transport, range(size), settings.exact_order)


def _as_secret(token: object) -> bytes:
    if not isinstance(token, str | bytes):
        raise TypeError(f"token is of type {type(token).__name__}. Pass a string or bytes.")
    if not (secret := os.fsencode(token).strip()):
        raise ValueError("token is empty. Pass a secret, or None for the default.")
    return secret


def join_apart(timeout: float) -> Communicator:
    """Return a new communicator of the job, which has nothing to do with the one of `init()`."""
    with _lock:
        return _join(job.joinable(), _settings("auto", timeout, exact_order=False))


def prepare_join(name: str, timeout: float) -> Callable[[float], Communicator]:
    """As `join_apart`, for the call of that name. All that waits is left to the function.

    Any thread may call that, with the seconds that it may wait.
    """
    place, settings = job.joinable(), _settings("auto", timeout, exact_order=False)
    return _prepare(place, settings, name)


def answer_for(place: job.Job) -> None:
    """Let the job's ranks, and `distops status`, ask this process what it waits for."""
    # A bare mpiexec gives no name, but its ranks on a host are mostly children of one process.
    name = f"{place.nonce} {os.getppid()}" if place.nonce == job.UNNAMED else place.nonce
    watch.start(name, place.rank, place.size, shutdown.enrolled)


def leave() -> None:
    """Close the job's communicator, if one is open."""
    if comm := _latest():
        comm.close()


def solo() -> Communicator:
    """Return a communicator of this process alone, for engines."""
    return Communicator(Alone(DEFAULT_TIMEOUT), [0])


def _latest() -> Communicator | None:
    comm = _world
    while comm is not None and comm._successor is not None:
        comm = comm._successor
    return comm


def _over_mpi(comm: Any, settings: Settings, world_ranks: Iterable[int]) -> Communicator:
    from distops.transport.mpi import control

    shutdown.guard_mpi()
    return Communicator(control.join(comm, *settings), world_ranks, settings.exact_order)


def _joining_over_mpi(
    call: str, place: job.Job, members: Sequence[int], settings: Settings
) -> watch.Joining:
    members = [rank for rank in members if 0 <= rank < place.size]  # not those that MPI spawned
    key = f"mpi {members}"
    return watch.joining_job(call, key, "mpi", place.rank, place.size, members, settings.timeout)


def _duplicate(comm: Communicator, settings: Settings) -> Communicator:
    transport = comm._open().subgroup(range(comm.size), "from_mpi")
    try:
        if comm.size > 1:
            exchange = partial(share, cast(Agreeing, transport))
            agree_on_settings(exchange, settings.transport, settings.exact_order)
        if settings.transport == "mpi" and not job.current().under_mpi:
            raise _no_mpiexec()
        if settings.exact_order and comm.local_size < comm.size:
            raise ValueError(
                "exact_order is True, which distops.MPI's communicators do not keep between "
                "hosts. Use distops.init(exact_order=True) and its groups."
            )
    except BaseException:
        transport.close()
        raise
    transport.timeout = settings.timeout
    return Communicator(transport, comm.world_ranks, settings.exact_order)


def _warn_if_apart(mpi_size: int) -> None:
    if mpi_size < (place := job.current()).size and not place.under_mpi:
        warnings.warn(
            f"from_mpi on rank {place.rank}: the job has {place.size} ranks, but MPI sees "
            f"{mpi_size}, since no mpiexec started it. Use `distops run --mpi`, or leave out "
            "--no-mpi4py.",
            RuntimeWarning,
            stacklevel=3,
        )


def _join(place: job.Job, settings: Settings) -> Communicator:
    return _prepare(place, settings, "")(settings.timeout)


def _prepare(place: job.Job, settings: Settings, name: str) -> Callable[[float], Communicator]:
    wants_mpi = settings.transport == "mpi"
    if (place.size > 1 or wants_mpi) and (
        stand_in := children.stand_in(place, _parents, settings.timeout)
    ):
        return lambda _: stand_in
    answer_for(place)
    if place.under_mpi and place.size > 1:
        return lambda _: _over_world(place, settings)
    if wants_mpi and place.size == 1:
        if not place.under_mpi and (outer := Origin().mpiexec) and outer is not SLURM:
            raise _no_mpiexec()  # MPI_Init would join the job around this one
        return lambda _: _over_world(place, settings)
    children.occupy(place)
    _joins[place.nonce + name] += 1
    return partial(
        _without_mpi, place, settings, name or "init", f"{name}#{_joins[place.nonce + name]}"
    )


def _without_mpi(
    place: job.Job, settings: Settings, call: str, key: str, seconds: float
) -> Communicator:
    members, name = range(place.size), place.nonce if place.size > 1 else "alone"
    with watch.joining_job(call, name + key, name, place.rank, place.size, members, seconds):
        transport = meetings.join_job(place, key, settings._replace(timeout=seconds))
    transport.timeout = settings.timeout
    if settings.transport == "mpi":
        transport.close()
        raise _no_mpiexec()
    return Communicator(transport, members, settings.exact_order)


def _over_world(place: job.Job, settings: Settings) -> Communicator:
    from distops.transport.mpi import library

    with _joining_over_mpi("init", place, range(place.size), settings):
        return _over_mpi(library.world(place.size, settings.timeout), settings, range(place.size))


def _no_mpiexec() -> BackendUnavailable:
    return BackendUnavailable(
        "the transport is 'mpi', but no mpiexec started this job. Use `distops run --mpi`."
    )


def _check_in_force(comm: Communicator, transport: str, exact_order: bool) -> None:
    """A default asks for nothing, so a library's bare init() suits any program."""
    asked = []
    if _as_transport(transport, "transport") not in ("auto", comm.transport):
        asked.append(f"transport={transport!r}")
    if as_flag(exact_order, "exact_order") and not comm._gpus.exact_order:
        asked.append("exact_order=True")
    if asked and comm.transport != children.TRANSPORT:
        raise ValueError(
            f"this call asks for {' and '.join(asked)}, but an earlier init() made the job's "
            f"communicator, with transport {comm.transport!r} and exact_order="
            f"{comm._gpus.exact_order}. Ask in the first call, or let every rank call "
            "distops.init().close() before this one."
        )


def _settings(transport: str, timeout: float | None, exact_order: bool) -> Settings:
    if _as_transport(transport, "transport") == "auto":
        transport = _as_transport(os.environ.get(_VARIABLE) or "auto", _VARIABLE)
    seconds = default_timeout() if timeout is None else as_timeout(timeout)
    return Settings(transport, seconds, as_flag(exact_order, "exact_order"))


def _as_transport(transport: str, source: str) -> str:
    if transport not in _TRANSPORTS:
        raise ValueError(f"{source} is {transport!r}. Use one of: {', '.join(_TRANSPORTS)}.")
    return transport


def _after_fork() -> None:
    global _lock, _world, _parents
    _lock, _world, _parents = threading.Lock(), None, _latest() or _parents


os.register_at_fork(after_in_child=_after_fork)
