"""What is wrong with a model, said in one screen however large it is."""

from collections import defaultdict
from typing import NamedTuple

_NAMES = 3  # on a line
_REASONS = 3  # for one operator
_ROWS, _COLUMNS = 15, 80  # for the lines with reasons
_COUNTS = 300  # characters of the last line, which counts the rest


class Place(NamedTuple):
    kind: str  # such as "input" or "Conv node"
    name: str
    caller: "Place | None" = None  # the node whose function or branch it lies in

    def nesting(self) -> list["Place"]:
        """Return this place and those around it, innermost first."""
        places = [self]
        while caller := places[-1].caller:
            places.append(caller)
        return places

    def __str__(self) -> str:
        return " in ".join(f"{place.kind} {place.name!r}" for place in self.nesting())


class Problems:
    def __init__(self) -> None:
        # By kind of place, and then by what is wrong there.
        self._places: dict[str, dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))

    def add(self, place: Place, why: str) -> None:
        self._places[place.kind][why].append(place)

    def lines(self) -> list[str]:
        """Give each operator's first reason before any one's second, while there is room."""
        groups = [
            (turn, kind, why, places)
            for kind, by_reason in self._places.items()
            for turn, (why, places) in enumerate(by_reason.items())
        ]
        lines, room = [], _ROWS
        rest: dict[str, int] = defaultdict(int)
        for turn, kind, why, places in sorted(groups, key=lambda group: group[0]):
            line = f"{_named(kind, places)}: {shortened(why, 300)}"
            rows = (len(line) + 2) // _COLUMNS + 1
            if turn < _REASONS and rows <= room:
                lines.append(line)
                room -= rows
            else:
                rest[kind] += len(places)
        return [*lines, _counted(rest)] if rest else lines


def shortened(text: str, most: int = 60) -> str:
    """Cut out the middle, since names differ in their ends and a reason ends in the way out."""
    text, kept = text.replace("\n", " "), (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def _amount(count: int, kind: str) -> str:
    return f"{count} {shortened(kind)}{'s' * (count != 1)}"


def _named(kind: str, places: list[Place]) -> str:
    def name(place: Place) -> str:
        outer = place.nesting()[-1]
        within = f" in {shortened(outer.kind)} {shortened(repr(outer.name))}"
        return shortened(repr(place.name)) + (within if place.caller else "")

    if len(places) == 1:
        return f"{shortened(kind)} {name(places[0])}"
    names = [*map(name, places[:_NAMES]), *["..."] * (len(places) > _NAMES)]
    return f"{_amount(len(places), kind)} ({', '.join(names)})"


def _counted(counts: dict[str, int]) -> str:
    words: list[str] = []
    left = sum(counts.values())
    for kind in sorted(counts, key=lambda kind: -counts[kind]):
        if len(", ".join(words)) > _COUNTS:
            words.append(_amount(left, "other part"))
            break
        words.append(_amount(counts[kind], kind))
        left -= counts[kind]
    return f"Also refused: {', '.join(words)}."
