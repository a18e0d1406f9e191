"""Finds the user's line behind an op."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import FrameType

import torch

from dispatchguard._torch.dispatch import is_in_backward
from dispatchguard.report.events import Location

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_BACKWARD_CALLER = os.path.join(_TORCH, "autograd", "graph.py")


@lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    if path.startswith((_TORCH, _OURS, "<frozen ", "<eval_with_key>")) or f"{os.sep}wrapt{os.sep}" in path:
        return False
    return not path.startswith(_STANDARD_LIBRARY) or "site-packages" in path


def _first_users_line(frame: FrameType | None) -> Location | None:
    while frame is not None:
        if is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def users_line() -> Location:
    """The innermost line outside torch, the standard library and this package."""
    if found := _first_users_line(sys._getframe(1)):
        return found
    if not is_in_backward():
        return "(unknown)", 0
    # The autograd thread has no Python caller, but the thread that called backward() is waiting for it.
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_filename == _BACKWARD_CALLER]
    return (_first_users_line(waiting[0]) if len(waiting) == 1 else None) or ("(backward)", 0)
