"""Running a plan."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from distops.arrays import Array, Shape, as_kind
from distops.comm.communicator import Communicator
from distops.errors import DistopsError, MismatchError, in_call
from distops.network.bindings import bind_inputs, bind_out
from distops.network.device import Device
from distops.network.graph import Node
from distops.network.ops.base import Group
from distops.network.plan import Plan, describe, infer
from distops.network.spec import Spec

_CALL = "engine.run"


class Engine:
    """A built network on one rank. `Network.build` makes it."""

    def __init__(self, plan: Plan, comm: Communicator, device: Device) -> None:
        self._device = device
        self._plan = plan
        self._comm = comm
        # Made in the order of first use, in which build has shown that all members arrive.
        self._subgroups = {
            members: comm.group(members)
            for members in _groups(plan.steps)
            if members != tuple(range(comm.size))
        }
        self._last_sized: tuple[list[Shape] | None, Mapping[int, Spec]] = (None, {})

    @property
    def inputs(self) -> dict[str, Spec]:
        """The dtype and shape of each input, with -1 for dynamic lengths."""
        return {name: self._plan.specs[tensor] for name, tensor in self._plan.inputs.items()}

    @property
    def outputs(self) -> dict[str, Spec]:
        """The dtype and shape of each output on this rank, with -1 for dynamic lengths."""
        return {name: self._plan.specs[tensor] for name, tensor in self._plan.outputs.items()}

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return every output by name: fresh arrays, or those that `out` names.

        The ranks that share a collective must all call it. If one cannot go on, those that
        would wait for it raise MismatchError, and `out` is untouched.
        """
        plan, device = self._plan, self._device
        out = {} if out is None else out
        for group in self._subgroups.values():
            group.timeout = self._comm.timeout
        with ExitStack() as selection:
            try:
                values, from_torch = bind_inputs(plan, inputs)
                kind = device.result_kind(from_torch)
                selection.enter_context(device.selected(kind))
                for name, at in plan.inputs.items():
                    values[at] = device.take(values[at], f"inputs[{name!r}]")
                specs = self._sized(values)
                targets = bind_out(plan, out, specs, device.is_gpu)
            except Exception as error:
                self._release_peers(plan.steps, error)
                in_call(error, _CALL, plan.rank)
                raise
            values.update(plan.constants)
            self._run_steps(values, specs, targets)
            for tensor, target in targets.items():
                if values[tensor] is not target:
                    target[...] = values[tensor]
            return {
                name: out[name] if tensor in targets else as_kind(values[tensor], kind)
                for name, tensor in plan.outputs.items()
            }

    def __str__(self) -> str:
        return describe(self._plan)

    def _sized(self, inputs: Mapping[int, Array]) -> Mapping[int, Spec]:
        """Return every tensor's spec for these inputs, with no dynamic length left."""
        shapes = [array.shape for array in inputs.values()]
        last_shapes, specs = self._last_sized
        if shapes != last_shapes:
            known = self._plan.specs
            given = {at: Spec(known[at].dtype, array.shape) for at, array in inputs.items()}
            specs = infer(self._plan.steps, {**known, **given})
            self._last_sized = shapes, specs
        return specs

    def _run_steps(
        self, values: dict[int, Array], specs: Mapping[int, Spec], targets: Mapping[int, Array]
    ) -> None:
        steps = self._plan.steps
        for index, step in enumerate(steps):
            # Only the last step may write to the caller's arrays: they may be inputs that a later
            # step reads, and a later step may fail.
            direct = targets if step is steps[-1] else {}
            try:
                for at in step.outputs:
                    dtype, shape = specs[at]
                    values[at] = (
                        direct[at] if at in direct else self._device.arrays.empty(shape, dtype)
                    )
            except Exception as error:
                self._release_peers(steps[index:], error)
                raise
            members = step.op.members
            try:
                step.op.run(
                    [values[at] for at in step.inputs],
                    [values[at] for at in step.outputs],
                    self._subgroups.get(members, self._comm),
                )
            except Exception as error:
                # A collective fails on all its members, so its own group knows already.
                self._release_peers([s for s in steps[index:] if s.op.members != members], error)
                if members and isinstance(error, MismatchError | ValueError):
                    raise self._mismatch(step, specs[step.inputs[0]], error) from None
                raise

    def _release_peers(self, abandoned: Sequence[Node], error: Exception) -> None:
        """Fail the next collective of every group that still expects this rank.

        Its members then do the same for their other groups. Everyone goes in the plan's order, so
        this cannot deadlock, and a run that succeeds pays nothing for it.
        """
        for members in _groups(abandoned):
            reason = ValueError(f"rank {self._plan.rank} of the network stopped: {error}")
            with suppress(ValueError, DistopsError):
                self._subgroups.get(members, self._comm)._refuse(_CALL, reason)

    def _mismatch(self, step: Node, spec: Spec, error: Exception) -> MismatchError:
        numbering = " Below, ranks count within that group." * (step.op.members in self._subgroups)
        return MismatchError(
            f"{_CALL} on rank {self._plan.rank} stopped at {step}. Every rank of the group must "
            f"reach it with the same shape; this one has {spec}.{numbering}\n{error}"
        )


def _groups(steps: Sequence[Node]) -> list[Group]:
    """Return the groups that `steps` use, in the order of first use."""
    return list(dict.fromkeys(step.op.members for step in steps if step.op.members))
