"""Runs every kind of function inside a context, and an async generator inside it only while it takes a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from dispatchguard._torch.dispatch import context_decorator

F = TypeVar("F", bound=Callable[..., Any])


def decorated(context: AbstractContextManager[Any], function: F) -> F:
    async def within(start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context:
            return await start(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await within(function, *args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, given = inner.asend, None
        while True:
            try:
                value = await within(resume, given)
            except StopAsyncIteration:
                return
            try:
                resume, given = inner.asend, (yield value)
            except GeneratorExit:
                await within(inner.aclose)
                raise
            except BaseException as error:
                resume, given = inner.athrow, error

    bodies = function, type(function).__call__
    if any(map(inspect.iscoroutinefunction, bodies)):
        return cast(F, functools.wraps(function)(coroutine))
    if any(map(inspect.isasyncgenfunction, bodies)):
        return cast(F, functools.wraps(function)(async_generator))
    return context_decorator(lambda: context, function)
