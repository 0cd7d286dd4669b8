"""What csrc/comm/tree.cpp leaves to Python of nested inputs: unusual keys and containers."""

import copy
import marshal
from collections import namedtuple
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

import numpy as np

from distops._core import rebuild as rebuild
from distops._core import walk as walk

CONTAINERS = (dict, list, tuple)


def leaves(tree: Any, argument: str = "x") -> dict[str, Any]:
    """Return the leaves by path, in the order that `rebuild` takes them."""
    return {path: node for path, node in walk(tree, argument) if not isinstance(node, CONTAINERS)}


def container_name(node: Any) -> str:
    name = next(kind.__name__ for kind in CONTAINERS if isinstance(node, kind))
    return f"{name} of {', '.join(node._fields)}" if hasattr(node, "_fields") else name


def builtin_key(key: Any) -> Any:
    """A time's `item()` would be a bare number in some units."""
    return key.item() if isinstance(key, np.generic) and key.dtype.kind not in "mM" else key


def key_text(key: Any) -> bytes:
    """Return the key's repr, but the same in every process, whose sets have orders of their own."""
    if isinstance(key, tuple):
        return b"(%s)" % b",".join(map(key_text, key))
    if isinstance(key, frozenset):
        return b"{%s}" % b",".join(sorted(map(key_text, key)))
    return ascii(builtin_key(key)).encode()


def portable_key(key: Any) -> Any:
    key = builtin_key(key)
    try:
        if key_text(marshal.loads(marshal.dumps(key))) == key_text(key):
            return key
    except ValueError:
        pass
    raise TypeError(
        f"the dict key {key!r} cannot be sent. Use strings, numbers or tuples of them as keys, "
        "or use broadcast_object."
    )


def dict_like(like: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Return `items` in a dict of the subclass of `like`, with its attributes."""
    fresh = copy.copy(like)
    if getattr(like, "__dict__", None) is like:
        fresh.__dict__ = fresh
    for key, value in items.items():
        replace_item(fresh, key, value)
    return fresh


def replace_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    """Many dicts mirror their keys as attributes, which must not keep the old value."""
    attributes = getattr(mapping, "__dict__", {})
    if key in attributes and attributes[key] is mapping[key]:
        attributes[key] = value
    slot = getattr(type(mapping), key, None) if isinstance(key, str) else None
    if isinstance(slot, MemberDescriptorType) and getattr(mapping, key, slot) is mapping[key]:
        slot.__set__(mapping, value)
    mapping[key] = value


@lru_cache(maxsize=256)
def named_tuple(names: tuple[str, tuple[str, ...]]) -> type:
    made = namedtuple("Tuple", names[1], rename=True)  # type: ignore[misc]
    made.__name__ = made.__qualname__ = names[0]  # which may be no identifier
    return made
