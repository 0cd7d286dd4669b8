"""Running one op on the host, for values that are known before a run."""

from collections.abc import Sequence

import numpy as np

from distops.arrays import Array
from distops.network.ops.base import Op, Setting
from distops.network.spec import Spec

_HOST = Setting(np)


@np.errstate(all="ignore")
def evaluate(op: Op, specs: Sequence[Spec], arrays: Sequence[Array]) -> list[Array]:
    """Return the outputs of a local op for `arrays`, which `specs` describe."""
    kernel = op.prepare(_HOST, *specs)
    if op.is_view:
        return [kernel(*arrays)]
    outputs = [np.empty(spec.shape, spec.dtype) for spec in op.infer(*specs)]
    kernel(*arrays, *outputs)
    return outputs


def infer_with_values(op: Op, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """Return the outputs' specs, with the values that follow from those of small inputs."""
    outputs = op.infer(*inputs)
    if op.reads_only_shapes:
        return outputs
    if op.is_local and all(spec.is_small for spec in outputs):
        open_inputs = {at for at, spec in enumerate(inputs) if not spec.is_known}
        if not open_inputs:
            return tuple(map(Spec.holding, evaluate(op, inputs, [s.array() for s in inputs])))
        moved = op.moved_inputs(len(inputs))
        has_values = any(inputs[at].data is not None for at in moved)
        if has_values and all(at in moved and inputs[at].is_small for at in open_inputs):
            return _partly_known(op, inputs, moved)
        if op.is_pointwise and all(spec.data is not None for spec in inputs):
            return (_pointwise(op, inputs),)
    return tuple(Spec(spec.dtype, spec.shape) for spec in outputs)


def _partly_known(op: Op, inputs: Sequence[Spec], moved: Sequence[int]) -> tuple[Spec, ...]:
    """Move the values, and then marks that stand where values are unknown."""
    arrays = [spec.array() for spec in inputs]
    values = evaluate(op, inputs, arrays)
    for at in moved:
        arrays[at] = _marks(inputs[at]).astype(inputs[at].dtype)
    return tuple(
        Spec.holding(value, tuple(np.flatnonzero(marks).tolist()))
        for value, marks in zip(values, evaluate(op, inputs, arrays), strict=True)
    )


def _pointwise(op: Op, inputs: Sequence[Spec]) -> Spec:
    """An element is known where those of all the inputs are."""
    (values,) = evaluate(op, inputs, [spec.array() for spec in inputs])
    marks = np.zeros(values.shape, bool)
    for spec in inputs:
        marks |= _marks(spec)
    return Spec.holding(values, tuple(np.flatnonzero(marks).tolist()))


def _marks(spec: Spec) -> Array:
    """Return which elements are unknown."""
    marks = np.full(spec.shape, spec.data is None)
    marks.flat[list(spec.unknown)] = True
    return marks
