"""Host values placed on a GPU in awkward layouts."""

import numpy as np


def fetch(cupy, array):
    assert isinstance(array, cupy.ndarray), f"got {type(array)}"
    return array.get()


def scattered(cupy, rng, x):
    """Return `x` with random strides and offset, and a check that the gaps were not written."""
    order = rng.permutation(x.ndim)
    steps = [int(rng.choice([1, 1, 1, -1, 2, -2])) for _ in order]
    spans = [x.shape[d] * abs(step) for d, step in zip(order, steps, strict=True)]
    starts = [int(rng.integers(2)) for _ in order]

    def view_of(memory):
        inner = memory[(1, *(slice(at, at + n) for at, n in zip(starts, spans, strict=True)), ...)]
        stepped = inner[(*(slice(None, None, step) for step in steps), ...)]
        return stepped.transpose(tuple(np.argsort(order).tolist()))

    # The gaps hold NaN or a number far from the data, so that reading one shows.
    host = np.empty([3, *(at + n for at, n in zip(starts, spans, strict=True))], x.dtype)
    host.view(np.uint8)[...] = 0xFF
    view_of(host)[...] = x
    memory = cupy.asarray(host)

    def check_gaps():
        now = memory.get()
        view_of(now)[...] = view_of(host)
        assert now.tobytes() == host.tobytes(), "memory beside the array was written"

    return view_of(memory), check_gaps


def shifted(cupy, x):
    """Return `x` one byte past an aligned address."""
    memory = cupy.asarray(np.frombuffer(b"\0" + x.tobytes(), np.uint8))
    return memory[1:].view(x.dtype).reshape(x.shape)
