"""Steps with the lower-case calls."""

import zlib

import numpy as np
from mpi4py import MPI
from mpi4py_layer.programs.completion import until
from mpi4py_layer.programs.transfers import MODES, draw_messages, draw_receives


def draw_object(step, depth=2, may_be_large=True):
    rng = step.own
    number = rng.randrange(10**6)
    leaves = [None, number, number / 8, f"text {number}", np.arange(number % 5) + number]
    if may_be_large and rng.random() < 0.05:
        return step.values.bytes(200_000)
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    parts = [draw_object(step, depth - 1, may_be_large) for _ in range(rng.randrange(4))]
    return rng.choice([parts, tuple(parts), dict(enumerate(parts))])


def shown(value):
    text = " ".join(repr(value).split())
    return text if len(text) < 200 else f"{len(text)}:{zlib.crc32(text.encode()):08x}"


def move_objects(step):
    name = step.shared.choice(["bcast", "gather", "scatter", "allgather", "alltoall"])
    objects = [draw_object(step) for _ in range(step.size)]
    root = [] if name.startswith("all") else [step.shared.randrange(step.size)]
    step.log(name, *root)
    given = objects if name in ("scatter", "alltoall") else objects[0]
    step.log("got", shown(getattr(step.comm, name)(given, *root)))


def reduce_objects(step):
    name = step.shared.choice(["reduce", "allreduce", "scan", "exscan"])
    number = step.own.randrange(1, 1000)
    choices = [
        *[(it, number) for it in ("SUM", "PROD", "MIN", "MAX", "BAND", "BOR", "BXOR")],
        *[(it, number % 2) for it in ("LAND", "LOR", "LXOR")],
        *[(it, (number % 3, step.rank)) for it in ("MINLOC", "MAXLOC")],
        *[("SUM", it) for it in ([number], f"{number},", np.arange(3) * number, number / 8)],
        ("function", (number,)),
    ]
    op, value = step.shared.choice(choices)
    root = [step.shared.randrange(step.size)] * (name == "reduce")
    step.log(name, op, value, *root)
    op = (lambda a, b: (*a, "then", *b)) if op == "function" else getattr(MPI, op)
    step.log("got", shown(getattr(step.comm, name)(value, op, *root)))


def send_objects(step):
    comm, (outgoing, incoming) = step.comm, draw_messages(step)
    may_be_large = step.shared.random() < 0.5  # which mpi4py's irecv would truncate
    for message in outgoing:
        step.log(method := f"i{step.own.choice(MODES)}", "to", message.dest, message.tag)
        value = draw_object(step, may_be_large=may_be_large)
        step.started(getattr(comm, method)(value, message.dest, message.tag))
    for message, tag in draw_receives(step, incoming):
        way = step.own.choice(["recv", "mprobe", "improbe"] + ["irecv"] * (not may_be_large))
        step.log(way, "from", message.source, message.tag)
        status = MPI.Status()
        value = _receive(comm, way, message.source, tag, status)
        step.log("got", status.source, status.tag, shown(value))


def _receive(comm, way, source, tag, status):
    match way:
        case "recv":
            return comm.recv(None, source, tag, status)
        case "irecv":
            return comm.irecv(None, source, tag).wait(status)
        case "mprobe":
            return comm.mprobe(source, tag).recv(status)
        case "improbe":
            return until(lambda: comm.improbe(source, tag)).irecv().wait(status)


def shift_objects(step):
    by = step.shared.randrange(step.size)
    dest, source = (step.rank + by) % step.size, (step.rank - by) % step.size
    step.log("got", shown(step.comm.sendrecv(draw_object(step), dest, step.tags[0], None, source)))


STEPS = [move_objects, move_objects, reduce_objects, send_objects, shift_objects]
