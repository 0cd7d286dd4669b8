"""The report of ranks that made different calls."""

from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

from distops._core import Fault, call_site
from distops.arrays import describe as describe_array
from distops.comm import trees
from distops.enums import as_collective_reduction
from distops.errors import MismatchError, name_ranks
from distops.transport.contract import Transport

_SHOWN = ("root", "axis", "stack", "counts", "exclusive", "dim")
_ROOTS_ONLY = ("broadcast", "scatter")  # the others' arguments need not match


class Description(NamedTuple):
    """What one rank says that it did."""

    call: str
    facts: dict[str, Any]  # "structure" is a list with a line for each node of a nested input
    site: str
    error: str | None


def describe(
    call: str, arguments: dict[str, Any], facts: dict[str, Any] | None, error: Exception | None
) -> tuple[Any, ...]:
    """Return this rank's description as plain data. `facts` are those that a composite signed."""
    if error is not None:
        return call, {}, call_site(), f"{type(error).__name__}: {error}"
    shown: dict[str, Any] = {}
    if call in _ROOTS_ONLY:
        arguments = {"root": arguments.get("root")}
    if "x" in arguments:
        nodes = trees.walk(arguments["x"], "x")
        nodes.sort(key=lambda each: each[0])
        shown["structure"] = [f"x{path}={_describe_node(node)}" for path, node in nodes]
    if "op" in arguments and "op" not in (facts or ()):
        shown["op"] = as_collective_reduction(arguments["op"]).name
    shown |= {name: str(arguments[name]) for name in _SHOWN if arguments.get(name) is not None}
    return call, shown | (facts or {}), call_site(), None


def _describe_node(node: Any) -> str:
    if isinstance(node, trees.CONTAINERS):
        return trees.container_name(node)
    if isinstance(node, bool):  # it is counted, as NumPy's is not
        return "Python bool"
    return "None" if node is None else describe_array(node)


def in_step(transport: Transport, numbered: list[tuple[int, Any]]) -> list[Any]:
    """Return the ranks' descriptions, if they are of one call.

    A signal handler can raise in a rank just as its call ends. Its refusal then meets the others'
    next call, and no later pair of calls would belong together.
    """
    numbers, described = zip(*numbered, strict=True)
    if behind := [rank for rank, number in enumerate(numbers) if number < max(numbers)]:
        transport.fail(Fault.ABANDONED, behind)
        transport.poll(())
    return list(described)


def raise_mismatch(described: list[Any]) -> NoReturn:
    descriptions = [Description(*each) for each in described]
    node = _first_difference([each.facts.get("structure", ()) for each in descriptions])
    ranks_by_line: dict[str, list[int]] = {}
    for rank, description in enumerate(descriptions):
        ranks_by_line.setdefault(_line(description, node), []).append(rank)
    # Few ranks are easiest to compare one under the other; many would bury the odd one out.
    if len(descriptions) <= 8:
        lines = [f"rank {rank}: {_line(each, node)}" for rank, each in enumerate(descriptions)]
    else:
        lines = [f"{name_ranks(ranks)}: {line}" for line, ranks in ranks_by_line.items()]

    refusers = [rank for rank, description in enumerate(descriptions) if description.error]
    cause = f"{name_ranks(refusers)} could not make the call" if refusers else "the calls differ"
    advice = "All ranks must make the same call. Nothing was written; the communicator is usable."
    raise MismatchError("\n  ".join([f"{cause}:", *lines]) + f"\n{advice}")


def _first_difference(structures: list[list[str]]) -> int | None:
    nodes = enumerate(zip_longest(*structures))
    return next((index for index, lines in nodes if len(set(lines)) > 1), None)


def _line(description: Description, node: int | None) -> str:
    if description.error:
        return f"{description.call} at {description.site} raised {description.error}"
    facts = dict(description.facts)
    structure = facts.pop("structure", None)
    parts = [f"{name}={value}" for name, value in facts.items()]
    if structure:
        at = node or 0
        parts.insert(0, structure[at] if at < len(structure) else f"nothing after {structure[-1]}")
    return f"{description.call}({', '.join(parts)}) at {description.site}"
