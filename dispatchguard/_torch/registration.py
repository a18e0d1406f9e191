"""Registers a Python function in place of a kernel, and takes it out again."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dispatchguard._torch import private
from dispatchguard._torch.operators import has_kernel, hooks_without_kernel

# Not torch.library.Library, which walks the stack for each instance and refuses a second kernel for a key.
_library = private("_C._dispatch_library")
_computed_kernel = private("_C._dispatch_get_computed_kernel_for_dispatch_key")

KERNEL_WAS_REMOVED = "has been invalidated"

# Freeing a hook that another thread is about to enter segfaults, so none is ever freed.
_retired: list[Any] = []


@contextmanager
def overriding_quietly() -> Iterator[None]:
    with warnings.catch_warnings(module=warnings):  # else it looks in `sys.modules`, which is empty at exit
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        yield


def has_dispatch_key(name: str) -> bool:
    return hasattr(torch.DispatchKey, name)


def kernel_for(qualified_name: str, dispatch_key: str) -> Callable[..., Any] | None:
    """What the dispatcher would run now, as a function of a key set and the op's arguments."""
    try:
        return _computed_kernel(qualified_name, getattr(torch.DispatchKey, dispatch_key)).call_boxed
    except RuntimeError:
        return None


class Registration:
    def __init__(
        self, qualified_name: str, dispatch_key: str, function: Callable[..., Any], with_keyset: bool = False
    ) -> None:
        self._place = qualified_name, dispatch_key
        if not has_kernel(*self._place):
            hooks_without_kernel.add(self._place)
        namespace, _, name = qualified_name.partition("::")
        self._library = _library("IMPL", namespace, "")
        self._library.impl(name, getattr(torch.DispatchKey, dispatch_key), function, with_keyset)

    def remove(self) -> None:
        _retired.append(kernel_for(*self._place))
        self._library.reset()
        hooks_without_kernel.discard(self._place)
