"""The messages that a waiting receive may have been meant for."""

from collections import defaultdict
from collections.abc import Iterable

from distops.waits.facts import RECEIVE, Facts, Message, Wait, tag_text
from distops.waits.graph import Graph, Process

_MOST_MESSAGES = 5


def near_misses(graph: Graph, processes: Iterable[Process]) -> list[str]:
    """Describe the unreceived messages that differ in one thing from a receive that is awaited."""
    wanted: dict[int, list[tuple[Facts, Wait]]] = defaultdict(list)  # by receiver, and by sender
    for own in (graph.facts[each] for each in processes if isinstance(each, str)):
        for wait in (each for each in own.awaited if each.kind == RECEIVE):
            wanted[own.rank].append((own, wait))
            if len(wait.peers) == 1:
                wanted[own.members[wait.comm][wait.peers[0]]].append((own, wait))
    lines: dict[str, None] = {}
    for src, dst, message in _unreceived(graph) if wanted else ():
        for own, wait in wanted[dst] + wanted[src] if len(lines) < _MOST_MESSAGES else ():
            comm, receiver, tag = wait.comm, own.rank, wait.number
            senders = (own.members[comm][peer] for peer in wait.peers)
            wrong = [
                comm != message.comm,
                receiver != dst,
                src not in senders,
                tag not in (None, message.tag),
            ]
            if sum(wrong) == 1:
                where = " on another communicator" * wrong[0]
                where += f" to rank {dst}" * (wrong[1] or wrong[2])
                where += f" at {message.site}" * bool(message.site)
                sent = f"rank {src} sent tag {tag_text(message.tag)}{where}"
                lines[f"  {sent}, which nobody has received"] = None
    return list(lines)


def _unreceived(graph: Graph) -> list[tuple[int, int, Message]]:
    """Return the sender, the receiver and the message. Only a sender knows the line."""
    found: dict[tuple[int, int, int, int], Message] = {}  # by communicator, its ranks and number
    for own in graph.facts.values():
        for message in own.unexpected:
            dst = own.places[message.comm].rank
            found[message.comm, message.peer, dst, message.number] = message
    for own in graph.facts.values():
        for message in own.sent:
            src, there = own.places[message.comm].rank, graph.place(message.comm, message.peer)
            key = message.comm, src, message.peer, message.number
            if key in found or (there and message.number > there.arrived.get(src, 0)):
                found[key] = message
    ranks = {(c, p.rank): own.rank for own in graph.facts.values() for c, p in own.places.items()}
    return [
        (ranks[comm, src], ranks[comm, dst], message)
        for (comm, src, dst, _), message in sorted(found.items())
        if message.tag >= 0 and (comm, src) in ranks
    ]
