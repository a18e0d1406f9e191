"""Registers a Python function in place of a kernel, and takes it out again."""

from __future__ import annotations

import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from dispatchguard._torch import private
from dispatchguard._torch.operators import has_kernel, hooks_without_kernel

# Not torch.library.Library, which walks the stack for each instance and refuses a second kernel for a key.
_library = private("_C._dispatch_library")
_computed_kernel = private("_C._dispatch_get_computed_kernel_for_dispatch_key")
kernels_listed = private("_C._dispatch_dump")

KERNEL_WAS_REMOVED = "has been invalidated"
_GRACE_SECONDS = 30.0


class _Removed(NamedTuple):
    kernel: Any
    namespace: int  # the id of its function's globals, by which a frame shows that it is running
    when: float


# Freeing a kernel that a thread is running, or is waiting for the GIL to run, segfaults. So it is kept here first.
_removed: list[_Removed] = []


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


def free_removed_kernels(is_only_thread: bool) -> None:
    """Frees those that no thread can be in. Another thread shows no frame until it has the GIL, so it is given time."""
    latest = time.monotonic() - (0 if is_only_thread else _GRACE_SECONDS)
    if _removed and _removed[0].when <= latest:
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        running = {id(frame.f_globals) for stack in stacks for frame, _ in stack}
        _removed[:] = [each for each in _removed if each.when > latest or each.namespace in running]


class Registration:
    """A Python function as an op's kernel for one key. A change that is interrupted is made whole by the next."""

    def __init__(
        self, qualified_name: str, dispatch_key: str, function: Callable[..., Any], with_keyset: bool = False
    ) -> None:
        self.is_in: bool | None = False  # None: a change was interrupted
        self._place, self._function, self._with_keyset = (qualified_name, dispatch_key), function, with_keyset
        self._library = _library("IMPL", qualified_name.partition("::")[0], "")

    def install(self) -> Registration:
        if not self.is_in:
            self.remove()
            self.is_in = None
            name, key = self._place
            if not has_kernel(name, key):
                hooks_without_kernel.add(self._place)
            self._library.impl(
                name.partition("::")[2], getattr(torch.DispatchKey, key), self._function, self._with_keyset
            )
            self.is_in = True
        return self

    def remove(self) -> None:
        if self.is_in is not False:
            self.is_in = None
            _removed.append(_Removed(kernel_for(*self._place), id(self._function.__globals__), time.monotonic()))
            self._library.reset()
            hooks_without_kernel.discard(self._place)
            self.is_in = False
