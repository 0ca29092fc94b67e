"""Lets Ctrl-C through JAX's dispatch."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def interruptible(function: Function) -> Function:
    """`jit` compares static values by their `__eq__`, and turns an interrupt that lands there into a ValueError.

    For a pytree's metadata it keeps the interrupt as the cause. For a static argument it only quotes the traceback.
    """

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except ValueError as error:
            quotes_it = str(error).startswith("static arguments") and "\nKeyboardInterrupt" in str(error)
            if quotes_it or isinstance(error.__cause__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise

    return cast(Function, wrapper)
