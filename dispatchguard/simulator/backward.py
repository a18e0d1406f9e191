"""Makes autograd's engine work with a device that is written in Python."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from dispatchguard._torch import simulator as private

_raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after a call into Python's API
_set_aside: deque[BaseException] = deque(maxlen=8)


def set_aside_pending_error() -> None:
    """Take the exception that this thread is unwinding with, if any, for `backward()` to raise.

    When a hook or a dispatch mode raises, the engine asks the device for its type from a C++ destructor, with the
    exception still pending. A Python call that returns in that state fails, and the process would abort.
    """
    try:
        _raise_pending()
    except BaseException as error:
        _set_aside.append(error)


def patch() -> None:
    on_calling_thread = not _has_device_thread()

    def run(wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if not on_calling_thread:
                return wrapped(*args, **kwargs)
            with torch.autograd.set_multithreading_enabled(False):
                return wrapped(*args, **kwargs)
        except SystemError:  # the engine failed, and found no exception to show for it
            if not _set_aside:
                raise
        raise _set_aside.pop()

    private.wrap_backward(run)


def _has_device_thread() -> bool:
    """Autograd counts devices at the first backward pass of the process, and never again."""

    def probe() -> None:
        torch.empty((), dtype=torch.float32, device="mps", requires_grad=True).view(()).backward()

    # A new thread is free of the caller's modes and autograd settings.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).exception() is None
