"""A plan made ready for the shapes of the latest run: kernels, and the buffers that they fill.

Only the steps whose inputs have changed in shape are prepared again, and steps that are alike, as
in a model's repeated blocks, share that work. A step that takes a shape from data cannot be
prepared until that data exists, so it begins a new stage.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

from distops.arrays import Array, is_plain, may_overlap, on_gpu
from distops.cuda import to_host
from distops.network.evaluate import infer_with_values
from distops.network.graph import Node
from distops.network.ops.base import Kernel, Op, Setting
from distops.network.plan import Plan
from distops.network.spec import Spec

Values = list[Any]  # the arrays, by tensor
Action = Callable[[Values], Any]
_LINE = 64  # bytes in a cache line


@dataclass(eq=False)
class Step:
    index: int
    node: Node
    setting: Setting
    twin: int  # the index of the first step with the same op
    probes: list[int]  # the positions of the inputs whose values must be read from their arrays
    prepared_for: list[Spec] | None = None
    action: Action | None = None  # None where the outputs are known without running it


@dataclass(eq=False)
class Stage:
    steps: list[Step] = field(default_factory=list)
    actions: list[tuple[Step, Action]] = field(default_factory=list)
    probed: dict[int, Spec] = field(default_factory=dict)  # by position in the first step


class Prepared:
    """What an op gives for inputs of these specs."""

    def __init__(self, op: Op, setting: Setting, inputs: list[Spec]) -> None:
        self._op, self._setting, self._inputs = op, setting, inputs
        self.outputs = infer_with_values(op, inputs)
        self.is_known = all(spec.is_known for spec in self.outputs)

    @cached_property
    def kernel(self) -> Kernel:
        return self._op.prepare(self._setting, *self._inputs)


class Buffers:
    """Memory by key, which grows to the largest tensor that is asked of it."""

    def __init__(self, arrays: Any) -> None:
        self._arrays = arrays
        self._buffers: dict[Hashable, Array] = {}
        self._latest: dict[Hashable, tuple[Spec, Array]] = {}  # most tensors are like the last

    def room(self, key: Hashable, spec: Spec) -> Array:
        if (latest := self._latest.get(key)) and latest[0] == spec:
            return latest[1]
        buffer = self._buffers.get(key)
        if buffer is None or buffer.size < spec.nbytes:
            # Tensors that were placed earlier keep the old one. Growing by half bounds that waste.
            size = max(spec.nbytes, 0 if buffer is None else buffer.size * 3 // 2)
            buffer = self._buffers[key] = self._aligned(size)
        array: Array = buffer[: spec.nbytes].view(spec.dtype).reshape(spec.shape)
        self._latest[key] = spec, array
        return array

    def _aligned(self, size: int) -> Array:
        """NumPy aligns to 16 bytes, and vectors that span two cache lines are slower."""
        memory: Array = self._arrays.empty(size + _LINE, "uint8")
        return memory if on_gpu(memory) else memory[-memory.ctypes.data % _LINE :]


class Program:
    def __init__(self, plan: Plan, setting_of: Callable[[Node], Setting], arrays: Any) -> None:
        self._plan, self._arrays = plan, arrays
        self.specs = dict(plan.specs)
        scratch = Buffers(arrays).room
        self.stages = list(_stages(plan, lambda node: setting_of(node)._replace(scratch=scratch)))
        self._ready = 0  # how many stages, from the first, are prepared for the current specs
        self._results = set(plan.outputs.values())
        self._room = Buffers(arrays).room
        self._kept: Values = [plan.constants.get(tensor) for tensor in range(len(plan.names))]

    def begin(self, inputs: Mapping[int, Array]) -> Values:
        values = self._kept.copy()
        for tensor, array in inputs.items():
            values[tensor] = array
            if array.shape != self.specs[tensor].shape:
                self.specs[tensor] = Spec(self.specs[tensor].dtype, array.shape)
                self._ready = 0
        return values

    def prepare(self, number: int, values: Values) -> list[tuple[Step, Action]]:
        """Return what a stage must do in this run. The stages before it have run."""
        stage = self.stages[number]
        first = stage.steps[0]
        probed = {at: Spec.holding(to_host(values[first.node.inputs[at]])) for at in first.probes}
        if probed != stage.probed:
            stage.probed = probed
            self._ready = min(self._ready, number)
        if number >= self._ready:
            specs = self.specs
            shared: dict[Hashable, Prepared] = {}  # not kept, since kernels hold memory
            for step in stage.steps:
                inputs = [specs[tensor] for tensor in step.node.inputs]
                for at in step.probes:
                    inputs[at] = probed[at]
                if inputs != step.prepared_for:
                    step.prepared_for = None
                    with step.node.cited():
                        if (prepared := shared.get(key := (step.twin, *inputs))) is None:
                            prepared = shared[key] = Prepared(step.node.op, step.setting, inputs)
                        step.action = self._action(step.node, prepared, values)
                    step.prepared_for = inputs
            stage.actions = [(step, step.action) for step in stage.steps if step.action]
            self._ready = number + 1
        return stage.actions

    def offer(self, targets: Mapping[int, Array], values: Values) -> None:
        """Let the last step write straight to the caller's arrays, where that is safe.

        No other step may: they may be inputs that a later step reads, and a later step may fail.
        """
        given = [values[tensor] for tensor in self._plan.inputs.values()]
        for tensor in self._plan.steps[-1].outputs:
            if (target := targets.get(tensor)) is None or not is_plain(target):
                continue
            if not any(may_overlap(target, array) for array in given):
                values[tensor] = target

    def _action(self, node: Node, prepared: Prepared, values: Values) -> Action | None:
        outputs = dict(zip(node.outputs, prepared.outputs, strict=True))
        self.specs.update(outputs)
        fresh = {tensor: spec for tensor, spec in outputs.items() if tensor in self._results}
        if not fresh and prepared.is_known:
            for tensor, spec in outputs.items():
                values[tensor] = self._kept[tensor] = self._arrays.asarray(spec.array())
            return None
        kernel = prepared.kernel
        if node.op.is_view:
            return _viewing(kernel, node.inputs, node.outputs[0])
        for tensor, spec in outputs.items():
            if tensor not in fresh:
                values[tensor] = self._kept[tensor] = self._room(
                    self._plan.buffers.get(tensor, (tensor,)), spec
                )
        action = _calling(kernel, (*node.inputs, *node.outputs))
        return _allocating(action, fresh, self._arrays.empty) if fresh else action


def _stages(plan: Plan, setting_of: Callable[[Node], Setting]) -> Iterator[Stage]:
    # Those whose values `infer` gives once the inputs' shapes are known.
    inferred = {tensor for tensor in plan.constants if plan.specs[tensor].is_known}
    twins: dict[tuple[Op, str], int] = {}  # the text tells apart what == does not, such as -0.0
    stage = Stage()
    for index, node in enumerate(plan.steps):
        op, inputs = node.op, node.inputs
        probes = [at for at in op.value_inputs(len(inputs)) if inputs[at] not in inferred]
        if probes and stage.steps:
            yield stage
            stage = Stage()
        twin = twins.setdefault((op, repr(op)), index)
        stage.steps.append(Step(index, node, setting_of(node), twin, probes))
        is_small = all(plan.specs[tensor].is_small for tensor in node.outputs)
        if op.reads_only_shapes or (op.is_local and is_small and inferred.issuperset(inputs)):
            inferred.update(node.outputs)
    yield stage


def _calling(kernel: Kernel, tensors: Sequence[int]) -> Action:
    if len(tensors) == 1:  # for which itemgetter gives no tuple
        return lambda values: kernel(values[tensors[0]])
    fetch = itemgetter(*tensors)
    return lambda values: kernel(*fetch(values))


def _viewing(kernel: Kernel, inputs: Sequence[int], output: int) -> Action:
    view = _calling(kernel, inputs)

    def store(values: Values) -> None:
        values[output] = view(values)

    return store


def _allocating(action: Action, fresh: Mapping[int, Spec], empty: Callable[..., Array]) -> Action:
    def allocate_and_act(values: Values) -> None:
        for tensor, spec in fresh.items():
            if values[tensor] is None:
                values[tensor] = empty(spec.shape, spec.dtype)
        action(values)

    return allocate_and_act
