"""Nested lists, tuples and dicts of arrays and numbers."""

import copy
import marshal
from collections import OrderedDict, namedtuple
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

CONTAINERS = (dict, list, tuple)
# Of containers inside one another. `walk` checks it, which keeps the recursion of the rest safe.
MAX_DEPTH = 100


def walk(tree: Any, argument: str = "x") -> Iterator[tuple[str, Any]]:
    """Yield every node with its path, such as "['w'][0]", in an order that ignores dicts' own."""
    return _walk(tree, "", argument, {})


def _walk(node: Any, path: str, argument: str, above: dict[int, str]) -> Iterator[tuple[str, Any]]:
    """`above` has the paths of the containers that `node` lies in, by their ids."""
    yield path, node
    if isinstance(node, CONTAINERS):
        if id(node) in above:
            raise ValueError(
                f"{argument}{path} is {argument}{above[id(node)]}, so that {container_name(node)} "
                "holds itself. Take that item out, or use broadcast_object or allgather_object."
            )
        if len(above) == MAX_DEPTH:
            raise ValueError(
                f"{argument} is nested more than {MAX_DEPTH} deep, which is the limit, under "
                f"{argument}{list(above.values())[3]}. Flatten it."
            )
        above[id(node)] = path
        children = _children(node)
        if isinstance(node, dict):
            children = sorted(children, key=lambda child: child[0])
            for (step, _), (following, _) in pairwise(children):
                if step == following:
                    raise TypeError(
                        f"two keys of one dict both print as {step}, so ranks cannot match them. "
                        "Use strings or numbers as keys."
                    )
        for step, child in children:
            yield from _walk(child, path + step, argument, above)
        del above[id(node)]


def leaves(tree: Any, argument: str = "x") -> dict[str, Any]:
    return {path: node for path, node in walk(tree, argument) if not isinstance(node, CONTAINERS)}


def places(tree: Any) -> dict[str, tuple[Any, Any]]:
    """Return the container and the key of every node but the top, by path."""
    containers = ((path, node) for path, node in walk(tree) if isinstance(node, CONTAINERS))
    return {path + _step(key): (node, key) for path, node in containers for key, _ in _items(node)}


def container_name(node: Any) -> str:
    return next(kind.__name__ for kind in CONTAINERS if isinstance(node, kind))


def rebuild(template: Any, values: Mapping[str, Any], path: str = "") -> Any:
    """Return containers like those of `template` around `values`, which are by path."""
    if not isinstance(template, CONTAINERS):
        return values[path]
    children = [rebuild(child, values, path + step) for step, child in _children(template)]
    if isinstance(template, dict):
        fresh = copy.copy(template)  # keeps a subclass and its attributes
        for key, child in zip(template, children, strict=True):
            fresh[key] = child
        return fresh
    if hasattr(template, "_make"):
        return template._make(children)
    return children if isinstance(template, list) else tuple(children)


def outline(tree: Any) -> Any:
    """Return the containers of `tree` as plain data, for ranks that do not have it."""
    if not isinstance(tree, CONTAINERS):
        return None
    children = [outline(child) for _, child in _children(tree)]
    if isinstance(tree, dict):
        kind = "OrderedDict" if isinstance(tree, OrderedDict) else "dict"
        return kind, children, [_portable(_builtin(key)) for key in tree]
    if hasattr(tree, "_fields"):
        return "namedtuple", children, (type(tree).__name__, tree._fields)
    return container_name(tree), children, None


def from_outline(data: Any) -> Any:
    """Return a template for `rebuild`."""
    if data is None:
        return None
    kind, children, names = data
    children = [from_outline(child) for child in children]
    if kind == "namedtuple":
        return namedtuple(*names, rename=True)(*children)
    if names is None:
        return children if kind == "list" else tuple(children)
    return (dict if kind == "dict" else OrderedDict)(zip(names, children, strict=True))


def _children(node: Any) -> Iterable[tuple[str, Any]]:
    return [(_step(key), child) for key, child in _items(node)]


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _step(key: Any) -> str:
    return f"[{_builtin(key)!r}]"


def _builtin(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _portable(key: Any) -> Any:
    try:
        if repr(marshal.loads(marshal.dumps(key))) == repr(key):
            return key
    except ValueError:
        pass
    raise TypeError(
        f"the dict key {key!r} cannot be sent. Use strings, numbers or tuples of them as keys, "
        "or use broadcast_object."
    )
