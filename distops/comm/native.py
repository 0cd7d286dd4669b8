"""Declaring the methods whose calls the core takes. See csrc/comm/method.h."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from distops._core import Communicator, declare_method

Method = TypeVar("Method", bound=Callable[..., Any])


def native(method: Method) -> Method:
    """The core makes the call, if it has one of that name. Otherwise the body is a composite."""
    signature = inspect.signature(method)
    _, *parameters = (
        each.replace(annotation=each.empty, default=_literal(each.default))
        for each in signature.parameters.values()
    )
    text = signature.replace(parameters=parameters, return_annotation=signature.empty)
    doc = f"{method.__name__}{text}\n--\n\n{inspect.getdoc(method)}"
    descriptor = declare_method(method, doc)
    setattr(Communicator, method.__name__, descriptor)  # where pickle will look for it
    return cast(Method, descriptor)


def _literal(default: object) -> object:
    """`inspect` reads only literals from a builtin's signature."""
    is_literal = default is inspect.Parameter.empty or isinstance(default, int | str | None)
    return default if is_literal else repr(default)
