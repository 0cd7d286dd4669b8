import pytest

from distops import CollectiveTimeout, MismatchError, PeerLostError
from distops.errors import is_secondary


def chained(error, *, cause=None, context=None):
    error.__context__ = context or cause
    if cause:
        error.__cause__ = cause
    return error


LOST = PeerLostError("gone", [1])


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (LOST, True),
        (MismatchError(), True),
        (chained(RuntimeError(), cause=LOST), True),
        (chained(PeerLostError(""), context=LOST), True),
        (ExceptionGroup("", [LOST, MismatchError()]), True),
        (KeyError(), False),
        (CollectiveTimeout("late", [1]), False),
        (chained(KeyError(), context=LOST), False),
        (chained(PeerLostError(""), context=KeyError()), False),
        (ExceptionGroup("", [LOST, KeyError()]), False),
        (ExceptionGroup("", [chained(KeyError(), cause=LOST), LOST]), True),
    ],
)
def test_secondary_errors(error, expected):
    assert is_secondary(error) is expected


def test_causes_that_form_a_loop():
    first, second = KeyError(), KeyError()
    chained(first, cause=chained(second, cause=first))
    assert not is_secondary(first)
