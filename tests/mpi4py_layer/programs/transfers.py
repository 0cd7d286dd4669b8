"""Steps that send and receive buffers."""

from functools import partial
from typing import NamedTuple

from mpi4py import MPI
from mpi4py_layer.programs.completion import until
from mpi4py_layer.programs.layouts import draw_buffer, draw_signature, noise
from mpi4py_layer.programs.step import describe

MODES = ["send", "ssend", "bsend"]
WAYS_TO_RECEIVE = ["Recv", "Probe", "Iprobe", "Mprobe", "Improbe"]


class Message(NamedTuple):
    source: int
    dest: int
    tag: int
    unit: tuple
    length: int


def draw_messages(step):
    """Return the messages that this rank sends, and those that it gets, in the order sent."""
    rng, ranks = step.shared, range(step.size)
    messages = [
        Message(*rng.choices(ranks, k=2), rng.choice(step.tags[:3]), *draw_signature(rng))
        for _ in range(rng.randint(1, 2 * step.size))
    ]
    mine = [it for it in messages if it.source == step.rank]
    return mine, [it for it in messages if it.dest == step.rank]


def draw_receives(step, messages):
    """Return each message with a tag to ask for, in an order in which it is the one to match."""
    if step.own.random() < 0.4:
        return [(it, step.own.choice([it.tag, MPI.ANY_TAG])) for it in messages]
    turns = {(it.source, it.tag): step.own.random() for it in messages}
    return [(it, it.tag) for it in sorted(messages, key=lambda it: turns[it.source, it.tag])]


def room_for(step, unit, length):
    """Return a buffer that a message may well be too short for."""
    return draw_buffer(step, unit, length + step.own.choice([0, 0, 1, 2, length]))


def facts(status, buffer):
    counts = [status.Get_count(buffer.datatype), status.Get_count(MPI.BYTE)]
    if len(buffer.unit) == 1:  # in a struct of several types, MPICH may divide by zero
        counts.append(status.Get_elements(buffer.datatype))
    source = "PROC_NULL" if status.source == MPI.PROC_NULL else status.source
    tag = "ANY_TAG" if status.tag == MPI.ANY_TAG else status.tag
    return source, tag, ["UNDEFINED" if it == MPI.UNDEFINED else it for it in counts]


def report(step, buffer, status):
    step.log("got", facts(status, buffer), buffer.memory)


def send(step, message, method):
    """Return the buffer, and the request if the method gives one."""
    step.log(method, message)
    buffer = draw_buffer(step, message.unit, message.length)
    step.watch("sent", buffer.memory)
    return buffer, getattr(step.comm, method)(buffer.spec, message.dest, message.tag)


def receive(step, way, buffer, source, tag):
    """Return the status of a blocking receive, and that of its probe if it has one."""
    comm, probed, status = step.comm, MPI.Status(), MPI.Status()
    match way:
        case "Recv":
            comm.Recv(buffer.spec, source, tag, status)
            return [status]
        case "Probe":
            comm.Probe(source, tag, probed)
            comm.Recv(buffer.spec, probed.source, probed.tag, status)
        case "Iprobe":
            until(lambda: comm.Iprobe(source, tag, probed))
            comm.Recv(buffer.spec, probed.source, probed.tag, status)
        case "Mprobe":
            comm.Mprobe(source, tag, probed).Recv(buffer.spec, status)
        case "Improbe":
            until(lambda: comm.Improbe(source, tag, probed)).Irecv(buffer.spec).Wait(status)
    return [status, probed]


def receives_first(step):
    outgoing, incoming = draw_messages(step)
    for message, tag in draw_receives(step, incoming):
        step.log("Irecv", message, "any tag" * (tag != message.tag))
        buffer = room_for(step, message.unit, message.length)
        request = step.comm.Irecv(buffer.spec, message.source, tag)
        step.started(request, partial(report, step, buffer))
    if ready := step.shared.random() < 0.3:
        step.comm.Barrier()
    for message in outgoing:
        mode = step.own.choice(MODES + ["rsend"] * ready)
        _, request = send(step, message, step.own.choice([f"I{mode}", mode.capitalize()]))
        if request is not None:
            step.started(request)


def sends_first(step):
    outgoing, incoming = draw_messages(step)
    for message in outgoing:
        step.started(send(step, message, f"I{step.own.choice(MODES)}")[1])
    for message, tag in draw_receives(step, incoming):
        step.log(way := step.own.choice(WAYS_TO_RECEIVE), message, "any tag" * (tag != message.tag))
        buffer = room_for(step, message.unit, message.length)
        for status in receive(step, way, buffer, message.source, tag):
            report(step, buffer, status)


def persistent(step):
    outgoing, incoming = draw_messages(step)
    ready, sends, receives = step.shared.random() < 0.3, [], []
    for message, tag in draw_receives(step, incoming):
        step.log("Recv_init", message, "any tag" * (tag != message.tag))
        buffer = room_for(step, message.unit, message.length)
        receives.append((buffer, step.owns(step.comm.Recv_init(buffer.spec, message.source, tag))))
    for message in outgoing:
        mode = step.own.choice(MODES + ["rsend"] * ready)
        buffer, request = send(step, message, f"{mode.capitalize()}_init")
        sends.append((buffer, step.owns(request)))
    for _ in range(step.shared.randint(1, 3)):
        step.settle()
        for buffer, request in receives:
            request.Start()  # Startall may take them in any order
            step.started(request, partial(report, step, buffer))
        if ready:
            step.comm.Barrier()
        for buffer, request in sends:
            buffer.memory[:] = noise(step, buffer.memory.size)
            MPI.Prequest.Startall([request])
            step.started(request)


def wildcards(step):
    """Any rank's message may come first, but each rank's come in the order sent."""
    rng = step.shared
    root, unit, most = rng.randrange(step.size), *draw_signature(rng)
    any_tag = rng.random() < 0.6
    tags = step.tags if any_tag else step.tags[:1]
    messages = [
        Message(rng.randrange(step.size), root, rng.choice(tags), unit, rng.randint(0, most))
        for _ in range(rng.randint(1, 3 * step.size))
    ]
    for message in messages:
        if message.source == step.rank:
            step.started(send(step, message, f"I{step.own.choice(MODES)}")[1])
    if step.rank == root:
        _receive_from_any(step, unit, most, len(messages), MPI.ANY_TAG if any_tag else tags[0])
    if any_tag:
        step.comm.Barrier()  # or the root might take a message of a later step


def _receive_from_any(step, unit, most, messages, tag):
    model, arrivals = room_for(step, unit, most), []

    def note(buffer, status):
        arrivals.append((facts(status, buffer), describe(buffer.memory)))

    if step.own.random() < 0.4:
        for _ in range(messages):
            twin = model.copy()
            step.started(step.comm.Irecv(twin.spec, MPI.ANY_SOURCE, tag), partial(note, twin))
        step.settle()
    else:
        step.log(way := step.own.choice(WAYS_TO_RECEIVE))
        for _ in range(messages):
            twin = model.copy()
            for status in receive(step, way, twin, MPI.ANY_SOURCE, tag):
                note(twin, status)
    for arrival in sorted(arrivals, key=lambda it: it[0][0]):
        step.log("got", *arrival)


def exchange(step, dest, source):
    unit, length, status = *draw_signature(step.shared), MPI.Status()
    outgoing, tag = draw_buffer(step, unit, length), step.tags[0]
    if step.own.random() < 0.3:
        step.log("Sendrecv_replace")
        step.comm.Sendrecv_replace(outgoing.spec, dest, tag, source, tag, status)
        report(step, outgoing, status)
    else:
        incoming = room_for(step, unit, length)
        step.log("Sendrecv")
        step.comm.Sendrecv(outgoing.spec, dest, tag, incoming.spec, source, status=status)
        report(step, incoming, status)


def shift(step):
    by, is_ring = step.shared.randint(-2, 2), step.shared.random() < 0.5
    peers = [step.rank + by, step.rank - by]
    exchange(
        step, *(p % step.size if is_ring or 0 <= p < step.size else MPI.PROC_NULL for p in peers)
    )


def cancel(step):
    buffer = draw_buffer(step, *draw_signature(step.own))
    source = step.own.choice([MPI.ANY_SOURCE, *range(step.size)])
    request = step.comm.Irecv(buffer.spec, source, step.tags[0])
    step.log("came", request.Test(), step.comm.Iprobe(source, step.tags[0]))
    request.Cancel()
    step.started(
        request, lambda status: step.log("cancelled", status.Is_cancelled(), buffer.memory)
    )


STEPS = [receives_first, receives_first, sends_first, persistent, wildcards, shift, cancel]
