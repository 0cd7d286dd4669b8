"""Running a plan."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from distops._core import StandardFloatMode
from distops.arrays import Array, as_kind
from distops.comm import extension
from distops.comm.communicator import Communicator
from distops.errors import DistopsError, MismatchError, in_call
from distops.network.bindings import bind_inputs, bind_out, check_out_names
from distops.network.describe import describe, to_dot
from distops.network.device import Device
from distops.network.graph import Node
from distops.network.ops.base import AfterExchangeError, Group, Setting
from distops.network.plan import Plan
from distops.network.program import Program, Step, Values
from distops.network.spec import Port, Spec

_CALL = "engine.run"


@dataclass
class _Progress:
    done: int = -1  # the index of the latest step that a run has finished


class Engine:
    """A built network on one rank. `Network.build` makes it."""

    def __init__(self, plan: Plan, comm: Communicator, device: Device) -> None:
        self._device = device
        self._plan = plan
        self._comm = comm
        # Made in the order of first use, in which build has shown that all members arrive. A group
        # of one is always the engine's own, so that a local run keeps no thread out of `comm`.
        self._subgroups = {
            members: extension.inner_group(comm, members)
            for members in _groups(plan.steps)
            if len(members) == 1 or members != tuple(range(comm.size))
        }
        with_peers = (at for at, step in enumerate(plan.steps) if len(step.op.members) > 1)
        self._last_exchange = max(with_peers, default=None)
        if comm.size > 1:
            extension.take_turns(self, comm)
        if device.index is not None:
            extension.run_on_gpu(self, device.index)
        self._programs: dict[int, Program] = {}
        self._one_run = threading.Lock()  # as local runs share buffers

    @property
    def inputs(self) -> dict[str, Port]:
        """The dtype and shape of each input, with -1 for dynamic lengths."""
        return {name: self._plan.specs[tensor].port for name, tensor in self._plan.inputs.items()}

    @property
    def outputs(self) -> dict[str, Port]:
        """The dtype and shape of each output on this rank, with -1 for dynamic lengths."""
        return {name: self._plan.specs[tensor].port for name, tensor in self._plan.outputs.items()}

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return every output by name: fresh arrays, or those that `out` names.

        The ranks that share a collective must all call it. If one cannot go on, those that
        would wait for it raise MismatchError, and `out` is untouched. A run is one call in the
        communicator's order, so only an engine with no peers serves several threads.
        """
        comm, progress = self._comm, _Progress()
        run = partial(self._run, inputs, {} if out is None else out, progress)
        if self._last_exchange is None:
            extension.await_turn(comm)
            with self._one_run:
                return run()
        try:
            return extension.in_one_turn(comm, _CALL, run)
        except BaseException as error:
            if not isinstance(error, Exception) and progress.done < self._last_exchange:
                extension.abort(comm)  # as Ctrl-C does inside a collective
            raise

    def to_dot(self) -> str:
        """Return this rank's steps as a graph in Graphviz's DOT language."""
        return to_dot(self._plan)

    def __str__(self) -> str:
        return describe(self._plan)

    def _run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], progress: _Progress
    ) -> dict[str, Any]:
        plan, device = self._plan, self._device
        for group in self._subgroups.values():
            if group.timeout != self._comm.timeout:
                group.timeout = self._comm.timeout
        with StandardFloatMode(), np.errstate(all="ignore"), ExitStack() as selection:
            try:
                given, from_torch = bind_inputs(plan, inputs)
                check_out_names(plan, out)
                kind = device.result_kind(from_torch)
                selection.enter_context(device.selected(kind))
                for name, at in plan.inputs.items():
                    given[at] = device.take(given[at], f"inputs[{name!r}]")
                program = self._program()
            except Exception as error:
                self._stop(0, error)
            values, targets = self._run_stages(program, given, out, progress)
            for tensor, target in targets.items():
                if values[tensor] is not target:
                    target[...] = values[tensor]
            return {
                name: out[name] if tensor in targets else as_kind(values[tensor], kind)
                for name, tensor in plan.outputs.items()
            }

    def _program(self) -> Program:
        """Runs on different streams may overlap, so each stream has buffers of its own."""
        stream = self._device.stream()
        if stream not in self._programs:
            self._programs[stream] = Program(self._plan, self._setting, self._device.arrays)
        return self._programs[stream]

    def _setting(self, step: Node) -> Setting:
        return Setting(self._device.arrays, self._subgroups.get(step.op.members, self._comm))

    def _run_stages(
        self,
        program: Program,
        given: Mapping[int, Array],
        out: Mapping[str, Any],
        progress: _Progress,
    ) -> tuple[Values, Mapping[int, Array]]:
        values = program.begin(given)
        targets: Mapping[int, Array] = {}
        for number, stage in enumerate(program.stages):
            try:
                actions = program.prepare(number, values)
                if out and stage is program.stages[-1]:
                    targets = bind_out(self._plan, out, program.specs, self._device.is_gpu)
                    program.offer(targets, values)
            except Exception as error:
                self._stop(stage.steps[0].index, error)
            for step, action in actions:
                try:
                    action(values)
                except Exception as error:
                    self._stop_in(step, program, values, error)
                progress.done = step.index
        return values, targets

    def _stop(self, index: int, error: Exception) -> NoReturn:
        """Raise an error that was found before the step at `index`."""
        self._release_peers(self._plan.steps[index:], error)
        raise in_call(error, _CALL, self._plan.rank)

    def _stop_in(self, step: Step, program: Program, values: Values, error: Exception) -> NoReturn:
        node, members = step.node, step.node.op.members
        if isinstance(error, AfterExchangeError):
            error.cause.add_note(f"It happened in {node}.")
            self._stop(step.index + 1, error.cause)
        if not members or any(values[tensor] is None for tensor in node.outputs):
            error.add_note(f"It happened in {node}.")
            self._stop(step.index, error)
        # A collective fails on all its members, so its own group knows already.
        later = self._plan.steps[step.index :]
        self._release_peers([each for each in later if each.op.members != members], error)
        if isinstance(error, MismatchError | ValueError):
            raise self._mismatch(node, program.specs[node.inputs[0]], error) from None
        raise error

    def _release_peers(self, abandoned: Sequence[Node], error: Exception) -> None:
        """Fail the next collective of every group that still expects this rank.

        Its members then do the same for their other groups. Everyone goes in the plan's order, so
        this cannot deadlock, and a run that succeeds pays nothing for it.
        """
        for members in _groups(abandoned):
            reason = ValueError(f"rank {self._plan.rank} of the network stopped: {error}")
            with suppress(ValueError, DistopsError):
                extension.refuse(self._subgroups.get(members, self._comm), _CALL, reason)

    def _mismatch(self, step: Node, spec: Spec, error: Exception) -> MismatchError:
        numbering = " Below, ranks count within that group." * (step.op.members in self._subgroups)
        return MismatchError(
            f"{_CALL} on rank {self._plan.rank} stopped at {step}. Every rank of the group must "
            f"reach it with the same shape; this one has {spec}.{numbering}\n{error}"
        )


def _groups(steps: Sequence[Node]) -> list[Group]:
    """Return the groups that `steps` use, in the order of first use."""
    return list(dict.fromkeys(step.op.members for step in steps if step.op.members))
