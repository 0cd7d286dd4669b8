"""`distops run --nnodes`: what one of a job's several launchers does beyond a lone one."""

import itertools
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from distops import job as jobs
from distops import mpi4py_alias
from distops.errors import DistopsError
from distops.launcher import rendezvous, replace_gloo, resources
from distops.launcher.events import Aborted, Event, Signalled, Vanished, exit_code
from distops.launcher.failures import Supervisor
from distops.launcher.node_ranks import NodeRanks
from distops.launcher.nodes import Nodes
from distops.launcher.ranks import SILENCE_SECONDS, Ranks
from distops.launcher.run import TIMED_OUT, Launch
from distops.launcher.settings import MAX_TOTAL_RANKS, Settings
from distops.launcher.signals import Copies
from distops.system import addresses

# Each launcher acts on these by itself, so all must have the same.
_COMMON = ("timeout", "grace", "restarts", "keep_going", "trace")
# A job file's values of these serve the launchers' own communicator too.
_OF_THE_LINK = ("DISTOPS_TOKEN", "DISTOPS_INTERFACE", "DISTOPS_TIMEOUT", "DISTOPS_HOST_ID", "FI_")
_NOTICE_SECONDS = 10.0  # until a launcher says that it waits for the others
_VOTE_SECONDS = 10.0  # for the others to come to the same point
_TRACE_SECONDS = 120.0  # for the hosts' records to travel


class _Node(NamedTuple):
    host: str
    ranks: int
    options: dict[str, object]


class _Plan(NamedTuple):
    """What node 0 chooses for an attempt."""

    nonce: str
    port: int  # where distops' ranks meet
    master_port: int  # for other libraries


class _Outcome(NamedTuple):
    """How an attempt looked from one node, which hears of its own ranks first."""

    is_last: bool
    code: int
    failed: list[int]
    abort: Aborted | None


class NodeLaunch(Launch):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.nnodes and settings.node_rank is not None and settings.master_addr
        variables = settings.environment
        os.environ.update({k: variables[k] for k in variables if k.startswith(_OF_THE_LINK)})
        self._master = settings.master_addr
        self._address = addresses.join(self._master, settings.master_port)
        self._nodes = Nodes(self._address, settings.node_rank, settings.nnodes, self._is_impatient)
        self._hosts: list[str] = []
        self._layout: list[range] = []
        self._missed: set[int] = set()  # the nodes whose loss has been told
        self._ports = ExitStack()
        self._copies = Copies()
        self._relayed: list[signal.Signals] = []
        self._ends_everywhere = False  # a signal that ends the job has reached the other hosts
        self._is_together = False  # with the others, at the end of the last attempt
        self._others_code = 0

    def _attempts(self) -> int:
        try:
            with self._ports:
                return self._meet() or super()._attempts()
        finally:
            if self._is_together:
                self._nodes.link.finish(None, self._nodes.patience(SILENCE_SECONDS))
            else:
                self._nodes.link.leave(1.0)

    def _meet(self) -> int:
        """Learn each node's ranks and return 0, or else return the code to exit with."""
        if code := self._await_others():
            return code
        settings = self._settings
        options = {name: getattr(settings, name) for name in _COMMON}
        options["trace"] = settings.trace is not None  # only one of them writes it
        options |= _stand_ins(settings)
        nodes = self._vote_of_all(_Node(socket.gethostname(), settings.ranks, options))
        _check_options(nodes)
        ends = [0, *itertools.accumulate(node.ranks for node in nodes)]
        if ends[-1] > MAX_TOTAL_RANKS:
            raise DistopsError(
                f"the nodes have {ends[-1]} ranks in all, and the limit is {MAX_TOTAL_RANKS}. "
                "Give them a smaller -n."
            )
        self._hosts = [node.host for node in nodes]
        self._layout = list(itertools.starmap(range, itertools.pairwise(ends)))
        self._console.expect(self._layout[self._nodes.own])
        self._deadline = time.monotonic() + settings.timeout  # now the same on all hosts
        return 0

    def _await_others(self) -> int:
        link, notice_at = self._nodes.link, time.monotonic() + _NOTICE_SECONDS
        others = f"the other launchers of --nnodes {self._nodes.count} at {self._address}"
        while not link.has_met:
            if link.error:
                raise DistopsError(
                    f"node {self._nodes.own} did not meet {others}. Here each launcher counts as "
                    f"one rank:\n{link.error}"
                )
            self._take_signals()
            if self._endings:
                return exit_code(-self._endings[0])
            if (now := time.monotonic()) >= self._deadline:
                self._say(f"{others} did not all come within the job's timeout")
                return TIMED_OUT
            if now >= notice_at:
                notice_at = self._deadline
                self._say(f"node {self._nodes.own} is waiting for {others}. {link.hint}".strip())
            select.select([self._signals.descriptor], [], [], 0.02)
        return 0

    def _vote_of_all(self, value: object) -> list[Any]:
        votes = self._nodes.vote(value, _VOTE_SECONDS)
        if lost := self._nodes.lost:
            raise DistopsError(
                f"{self._name_node(min(lost))} was lost before the ranks started. See what its "
                "launcher says, and start all of them again."
            )
        return list(votes.values())

    def _start(self, environment: dict[str, str], will: list[str]) -> Ranks:
        settings, node, plan = self._settings, self._nodes.own, None
        self._ports.close()
        if node == 0:
            ports = (self._ports.enter_context(rendezvous.free_port()) for _ in range(2))
            plan = _Plan(jobs.new_nonce(), *ports)
        elif will:  # or launchers that are killed together would all write one shared file
            will = [*will[:-1], os.devnull]
        nonce, port, master_port = self._vote_of_all(plan)[0]
        own, address = self._layout[node], addresses.join(self._master, port)
        if will:  # the subreaper has no records of other hosts' ranks
            will = [*will, str(own.start), str(own.stop)]
        first = jobs.Job(nonce, own[0], self._layout[-1].stop, address=address, node_ranks=own)
        users = rendezvous.chosen(environment)
        usual = rendezvous.variables(users, self._master, master_port, node, len(own))
        places = [
            place._replace(variables=place.variables | usual)
            for place in resources.of_host(first, environment)
        ]
        options = self._options(environment) | {"stdin": node == 0, "will": will}
        return NodeRanks(
            settings.program, places, self._console.take, self._nodes, self._layout, **options
        )

    def _hear(self, job: Supervisor, ranks: Ranks, event: Event) -> None:
        if isinstance(event, Vanished) and (node := self._node_of(event.rank)) not in self._missed:
            self._missed.add(node)
            self._say(f"{self._name_node(node)} is out of reach")
        super()._hear(job, ranks, event)
        if isinstance(event, Signalled):  # at once, or the exits that follow would seem failures
            sig = signal.Signals(event.sig)
            self._ends_everywhere |= sig in jobs.ENDING
            if self._copies.is_new(sig, event.node):
                self._relayed.append(sig)
                if sig in jobs.ENDING and not self._endings:
                    self._say(f"the launcher of {self._name_node(event.node)} got {sig.name}")
                self._pass_on(job, ranks)

    def _new_signals(self) -> list[signal.Signals]:
        signals, self._relayed = self._relayed, []
        for sig in super()._new_signals():
            # A host that shuts down says so with these, and --keep-going is to outlive it.
            if not (self._settings.keep_going and sig in (signal.SIGTERM, signal.SIGHUP)):
                self._nodes.link.post(Signalled(self._nodes.own, int(sig)))
                self._ends_everywhere |= sig in jobs.ENDING
            if self._copies.is_new(sig, self._nodes.own):
                signals.append(sig)
        return signals

    def _pass_on(self, job: Supervisor, ranks: Ranks) -> float:
        seconds = super()._pass_on(job, ranks)
        if job.is_interrupted and not self._ends_everywhere and isinstance(ranks, NodeRanks):
            ranks.leave()
        return seconds if ranks.running else 0

    def _is_last(self, job: Supervisor, ranks: Ranks, restart: int) -> bool:
        is_last = super()._is_last(job, ranks, restart)
        job.killed = [rank for rank in job.killed if rank not in job.vanished]  # they may run on
        if isinstance(ranks, NodeRanks) and ranks.has_left:
            return True
        own = _Outcome(is_last, self._exit_code(job), job.failed, job.abort)
        # A first signal is left for the next attempt's ranks, but a second shortens the wait.
        meanwhile: Callable[[], object] = self._take_signals if self._endings else list
        votes: dict[int, _Outcome] = self._nodes.vote(own, _VOTE_SECONDS, meanwhile)
        failed = [rank for each in votes.values() for rank in each.failed]
        job.adopt(failed, [each.abort for each in votes.values()])
        if self._nodes.lost and not is_last:
            self._say(f"there is no restart without {self._name_node(min(self._nodes.lost))}")
        if not (self._nodes.lost or any(each.is_last for each in votes.values())):
            return False
        self._is_together = True
        for node, (_, code, *_) in votes.items():
            if code and not self._exit_code(job):  # as when the time ran out on its clock alone
                self._others_code = code
                self._say(f"the job ended with code {code} on {self._name_node(node)}")
        return True

    def _exit_code(self, job: Supervisor) -> int:
        return super()._exit_code(job) or self._others_code

    def _merged(self, folder: Path, file: Path) -> str:
        from distops.launcher import trace

        link, own = self._nodes.link, self._nodes.own
        writer, parcels = 0, {}  # even if it has left, since all the others may have too
        if self._is_together:
            writer = min(set(range(self._nodes.count)) - self._nodes.lost)
            records = {path.name: path.read_bytes() for path in folder.iterdir()}
            # A launcher that was given up may still hold up the others' records.
            seconds = self._nodes.patience(_TRACE_SECONDS) if self._nodes.lost else _TRACE_SECONDS
            parcels = link.finish(records, seconds)
        if own != writer:
            return f"The trace is left to {self._name_node(writer)}."
        leads = dict.fromkeys(self._layout[own], 0)
        for node in parcels.keys() - {own}:
            leads |= dict.fromkeys(self._layout[node], link.lead_of(node))
            for name, content in (parcels[node] or {}).items():
                (folder / name).write_bytes(content)
        return trace.merge(folder, file, leads)

    def _node_of(self, rank: int) -> int:
        return next(node for node, ranks in enumerate(self._layout) if rank in ranks)

    def _name_rank(self, rank: int, size: int) -> str:
        return f"{super()._name_rank(rank, size)}, on {self._name_node(self._node_of(rank))},"

    def _name_node(self, node: int) -> str:
        return f"node {node} ({self._hosts[node]})" if self._hosts else f"node {node}"


def _stand_ins(settings: Settings) -> dict[str, bool]:
    """Return what the ranks get, by option or by variable. Ranks that differ would never meet."""
    variables = {**os.environ, **settings.environment}
    gloo, mpi4py = settings.replace_gloo, settings.mpi4py
    return {
        "replace_gloo": replace_gloo.is_inherited(variables) if gloo is None else gloo,
        "no_mpi4py": not (mpi4py_alias.is_wanted(variables) if mpi4py is None else mpi4py),
    }


def _check_options(nodes: Iterable[_Node]) -> None:
    first, *others = nodes
    for number, node in enumerate(others, 1):
        for name, value in node.options.items():
            if value != first.options[name]:
                raise DistopsError(
                    f"--{name.replace('_', '-')} is {first.options[name]} on node 0 ({first.host}) "
                    f"and {value} on node {number} ({node.host}). Give all launchers the same."
                )
