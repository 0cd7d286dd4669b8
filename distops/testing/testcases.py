"""Repeating a method of a `unittest.TestCase`, which pytest does not parametrize.

Pytest has no public way to, so the private names that it takes are kept to this file.
"""

import unittest
from typing import Any

import pytest
from _pytest import python
from _pytest.scope import Scope
from _pytest.unittest import TestCaseFunction

_CallSpec = vars(python).get("CallSpec") or vars(python)["CallSpec2"]  # renamed within pytest 9


class _Repeat(TestCaseFunction):
    def _getinstance(self) -> Any:
        """Pytest's own takes the item's name for the method's, and ours ends in an id."""
        case: type[unittest.TestCase] = self.cls
        return case(self.originalname)


def is_method(node: pytest.Item | pytest.Collector) -> bool:
    return type(node) is TestCaseFunction


def repeat(method: pytest.Item | pytest.Collector, parameter: str, ids: list[str]) -> list[_Repeat]:
    """Return an item for each of `ids`, whose `parameter` is that id's index."""
    return [
        _Repeat.from_parent(
            method.parent,
            name=f"{method.name}[{id_}]",
            originalname=method.name,
            callspec=_CallSpec(
                params={parameter: index},
                indices={parameter: index},
                _arg2scope={parameter: Scope.Function},
                _idlist=[id_],
            ),
            keywords={id_: True},
        )
        for id_, index in {id_: index for index, id_ in enumerate(ids)}.items()
    ]
