"""A random program, drawn from its seed alone.

It starts as one sequence of calls that all ranks agree on, which cannot deadlock. Most then get a
slip or two of the kinds that people make.
"""

import random
from typing import NamedTuple

WORLD, LAST = 0, 1  # communicators. The second serves only a barrier at the end.
ANY = -1

Members = tuple[int, ...]


class Step(NamedTuple):
    """Ranks are those of the whole job."""

    call: str  # collective, transfer, group or result
    comm: int
    dst: int | None = None
    src: int | None = None
    tag: int = 0
    is_long: bool = False  # too long to leave before it is read
    future: int | None = None  # that it makes, or reads


class Program(NamedTuple):
    seed: int
    comms: list[Members]
    steps: list[list[Step]]  # by rank

    @property
    def size(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        lines = [
            f"rank {r}, step {at}: {s}"
            for r, own in enumerate(self.steps)
            for at, s in enumerate(own)
        ]
        return "\n".join([f"seed {self.seed}, communicators {self.comms}", *lines])


def draw(seed: int) -> Program:
    rng = random.Random(seed)
    size = rng.choice((2, 2, 3, 3, 4, 5))
    comms = [tuple(range(size))] * 2
    steps: list[list[Step]] = [[] for _ in range(size)]
    for number in range(rng.randint(2, 6)):
        for rank, step in _event(rng, comms).items():
            is_submitted = step.call != "group" and rng.random() < 0.25
            steps[rank].append(step._replace(future=number if is_submitted else None))
    for own in steps:
        for step in [each for each in own if each.future is not None]:
            place = rng.randint(own.index(step) + 1, len(own))
            own.insert(place, Step("result", step.comm, future=step.future))
    for _ in range(rng.choice((0, 1, 1, 2))):
        _slip(rng, comms, steps, rng.randrange(size))
    return Program(seed, comms, [[*_possible(own), Step("collective", LAST)] for own in steps])


def _event(rng: random.Random, comms: list[Members]) -> dict[int, Step]:
    kind = rng.choice(
        ("collective", "collective", "group", "group", "pair", "pair", "pair", "ring")
    )
    if kind == "group":
        members = tuple(rng.sample(comms[WORLD], rng.randint(2, len(comms[WORLD]))))
        if members not in comms[LAST + 1 :]:
            comms.append(members)
            return dict.fromkeys(members, Step("group", len(comms) - 1))
    comm = rng.choice([WORLD, *range(LAST + 1, len(comms))])
    members = comms[comm]
    step = Step("transfer", comm, tag=rng.randrange(2), is_long=rng.random() < 0.4)
    if kind == "ring":
        ring = zip(members, members[1:] + members[:1], members[-1:] + members, strict=False)
        return {rank: step._replace(dst=dst, src=src) for rank, dst, src in ring}
    if kind == "pair":
        src, dst = rng.sample(members, 2)
        wanted = {
            "src": rng.choice((src, src, src, ANY)),
            "tag": rng.choice((step.tag,) * 4 + (ANY,)),
        }
        return {
            src: step._replace(dst=dst),
            dst: step._replace(src=wanted["src"], tag=wanted["tag"]),
        }
    return dict.fromkeys(members, Step("collective", comm))


def _slip(rng: random.Random, comms: list[Members], steps: list[list[Step]], rank: int) -> None:
    if not (own := steps[rank]):
        return
    at, kind = rng.randrange(len(own)), rng.choice(("swap", "swap", "swap", "omit", "change"))
    step = own[at]
    if kind == "swap":
        own.insert(rng.randrange(len(own)), own.pop(at))
    elif kind == "omit" or step.call != "transfer":
        del own[at]
    elif step.src is not None and rng.random() < 0.5:
        own[at] = step._replace(src=rng.choice(comms[step.comm]))
    else:
        own[at] = step._replace(tag=2)


def _possible(steps: list[Step]) -> list[Step]:
    """Leave out what uses a group or a future too soon, and read the futures that are left."""
    comms, unread, kept = {WORLD}, dict[int | None, Step](), []
    for step in steps:
        if step.call == "group":
            comms.add(step.comm)
        if step.comm in comms and (step.call != "result" or step.future in unread):
            kept.append(step)
            if step.call == "result":
                del unread[step.future]
            elif step.future is not None:
                unread[step.future] = Step("result", step.comm, future=step.future)
    return [*kept, *unread.values()]
