"""Notices an `__exit__` that never ran: Ctrl-C can strike at its first instruction, which no `try` covers.

A `with` statement looks `__exit__` up before it calls `__enter__`, and lets go of it as the statement ends.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

_looked_up = threading.local()


class WatchedExit:
    """A decorator for `__exit__`, which stays an ordinary method to those who call it."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., None]:
        if instance is None:
            return self._function
        _looked_up.method = weakref.ref(method := MethodType(self._function, instance))
        return method


def when_with_ends(instance: object, leave: Callable[[], None]) -> Any:
    """For `__enter__`. Calls `leave` as the `with` statement ends, if there is one and the result is still held."""
    method, ident = vars(_looked_up).pop("method", lambda: None)(), threading.get_ident()
    if method is None or method.__self__ is not instance:
        return None
    return weakref.ref(method, lambda _: leave() if threading.get_ident() == ident else None)
