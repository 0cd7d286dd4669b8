"""The report of ranks that made different calls."""

from itertools import zip_longest
from typing import Any, NamedTuple

from distops.errors import MismatchError, name_ranks


class Account(NamedTuple):
    """What one rank says that it did."""

    call: str
    facts: dict[str, Any]  # "structure" is a list with a line for each node of a nested input
    site: str
    refusal: str | None


def mismatch_error(accounts: list[Account]) -> MismatchError:
    node = _first_difference([each.facts.get("structure", ()) for each in accounts])
    ranks_by_line: dict[str, list[int]] = {}
    for rank, account in enumerate(accounts):
        ranks_by_line.setdefault(_describe(account, node), []).append(rank)
    # Few ranks are easiest to compare one under the other; many would bury the odd one out.
    if len(accounts) <= 8:
        lines = [f"rank {rank}: {_describe(each, node)}" for rank, each in enumerate(accounts)]
    else:
        lines = [f"{name_ranks(ranks)}: {line}" for line, ranks in ranks_by_line.items()]

    refusers = [rank for rank, account in enumerate(accounts) if account.refusal]
    cause = f"{name_ranks(refusers)} could not make the call" if refusers else "the calls differ"
    advice = "All ranks must make the same call. Nothing was written; the communicator is usable."
    return MismatchError("\n  ".join([f"{cause}:", *lines]) + f"\n{advice}")


def _first_difference(structures: list[list[str]]) -> int | None:
    nodes = enumerate(zip_longest(*structures))
    return next((index for index, lines in nodes if len(set(lines)) > 1), None)


def _describe(account: Account, node: int | None) -> str:
    if account.refusal:
        return f"{account.call} at {account.site} raised {account.refusal}"
    facts = dict(account.facts)
    structure = facts.pop("structure", None)
    parts = [f"{name}={value}" for name, value in facts.items()]
    if structure:
        at = node or 0
        parts.insert(0, structure[at] if at < len(structure) else f"nothing after {structure[-1]}")
    return f"{account.call}({', '.join(parts)}) at {account.site}"
