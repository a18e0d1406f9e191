"""Makes autograd's engine work with a device that is written in Python."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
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
    def run(wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            # Autograd has no thread for a device that came after its first pass. And one that still wants the GIL
            # when the interpreter ends aborts the process.
            with torch.autograd.set_multithreading_enabled(False):
                return wrapped(*args, **kwargs)
        except SystemError:  # the engine failed, and found no exception to show for it
            if not _set_aside:
                raise
        raise _set_aside.pop()

    private.wrap_backward(run)
