"""Finds the user's line behind an op, and the library's line under it."""

from __future__ import annotations

import os
import re
import sys
import traceback
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType

import torch

from dispatchguard._torch.dispatch import INDUCTOR_MODULES, is_in_backward
from dispatchguard._util import clear_if_full
from dispatchguard.report.events import MAX_EVENTS, Location

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_BACKWARD_CALLER = os.path.join(_TORCH, "autograd", "graph.py")
_SCRIPT_FOLDERS = (os.path.dirname(sys.executable or "") or None, os.path.expanduser("~/.local/bin"))
# What pip, `trust_remote_code` and `torch.hub` fetch is not the user's to edit.
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|transformers_modules|torch/hub)/(.+)")
# IPython runs the code of `%time` and `%timeit` under these names in every cell, so the cell's own frame says more.
_TIMED_CODE = ("<timed ", "<magic-timeit>")

# A frame's owner is one of these, or the name of an installed package.
_HIDDEN, _USER, _SCRIPT = "", "(user)", "(script)"
# These start a program, and are no part of it.
_LAUNCHERS = {_SCRIPT, *"_pytest pytest pluggy xdist execnet absl click fire hydra typer gunicorn uvicorn".split()}

_owners: dict[str, str] = {}
_lines: dict[tuple[int, int], tuple[Location, str, CodeType]] = {}


@lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """Whether the file is outside torch, the standard library and this package."""
    if path.startswith((_TORCH, _OURS, "<frozen ", "<eval_with_key>")) or f"{os.sep}wrapt{os.sep}" in path:
        return False
    return not path.startswith(_STANDARD_LIBRARY) or "site-packages" in path


def users_line() -> tuple[Location, str]:
    """The innermost line of the user's own code, and that of a library under it, or "" if there is none."""
    installed: list[FrameType] = []
    own = _first_own_frame(sys._getframe(1), installed)
    if own is None:
        own = _first_own_frame(_frame_waiting_for_backward(), installed)
    if own is None:
        if not installed:
            return ("(backward)" if is_in_backward() else "(unknown)", 0), ""
        own = _programs_frame(installed)
    return _line_of(own)[0], _line_of(installed[0])[1] if installed and installed[0] is not own else ""


def callers() -> list[FrameType]:
    """The frames of the user's code and of libraries that led to this op, innermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if (waiting := _frame_waiting_for_backward()) is not None and waiting not in frames:
        frames += [frame for frame, _ in traceback.walk_stack(waiting)]
    return [frame for frame in frames if is_program_code(frame)]


def is_program_code(frame: FrameType) -> bool:
    return (owner := _owner_of(frame)) != _HIDDEN and owner not in _LAUNCHERS


def _frame_waiting_for_backward() -> FrameType | None:
    """The autograd thread has no Python caller, but the thread that called backward() is waiting for it."""
    if not is_in_backward():
        return None
    # No variable may hold this very frame, or the op's operands would live until the next collection.
    waiting = [frame for frame in sys._current_frames().values() if frame.f_code.co_filename == _BACKWARD_CALLER]
    return waiting[0] if len(waiting) == 1 else None


def _first_own_frame(frame: FrameType | None, installed: list[FrameType]) -> FrameType | None:
    """Adds to `installed` the libraries' frames that it passes."""
    while frame is not None:
        try:
            owner = _owners[frame.f_code.co_filename]
        except KeyError:
            owner = _owner_of(frame)
        if owner:
            if owner is _USER:
                return frame
            installed.append(frame)
        frame = frame.f_back
    return None


def _programs_frame(installed: list[FrameType]) -> FrameType:
    """Where the whole program is installed, the outermost package stands for the user's code."""
    for outer in reversed(installed):
        if (program := _owner_of(outer)) not in _LAUNCHERS:
            return next(frame for frame in installed if _owner_of(frame) == program)
    return installed[0]


def _owner_of(frame: FrameType) -> str:
    path = frame.f_code.co_filename
    if (owner := _owners.get(path)) is not None:
        return owner
    if path.startswith(_TIMED_CODE):
        return _HIDDEN
    if path.startswith("<") and is_users_file(path):
        # Generated code, such as a dataclass's `__init__`, has its module's globals. It has no line to show.
        home = frame.f_globals.get("__file__")
        return _HIDDEN if isinstance(home, str) and _owner_of_file(home) is not _USER else _USER
    clear_if_full(_owners, MAX_EVENTS)
    is_inductors = str(frame.f_globals.get("__name__")).startswith(INDUCTOR_MODULES)  # from its cache folder
    owner = _owners[path] = _HIDDEN if is_inductors else _owner_of_file(path)
    return owner


@lru_cache(maxsize=4096)
def _owner_of_file(path: str) -> str:
    if not is_users_file(path):
        return _HIDDEN
    if name := installed_name(path):
        return name.partition("/")[0]
    return _SCRIPT if os.path.dirname(path) in _SCRIPT_FOLDERS else _USER


@lru_cache(maxsize=4096)
def installed_name(path: str) -> str | None:
    """Such as "gpytorch/kernels/kernel.py", for a file that was installed or downloaded. None for any other."""
    if match := _INSTALLED.match(path):
        return match[1]
    if path.startswith("<"):
        return None
    folder = path = os.path.abspath(path)
    while folder != (folder := os.path.dirname(folder)):
        if (name := path[len(folder) + 1 :]) in _installed_into(folder):
            return name
    return None


@lru_cache(maxsize=256)
def _installed_into(folder: str) -> frozenset[str]:
    """The files that `pip install --target` put there. The user's own may lie beside them."""
    names: set[str] = set()
    with suppress(OSError, NameError):  # at interpreter exit, `open` may be gone
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info") and os.path.isfile(path := os.path.join(folder, entry, "RECORD")):
                with open(path, "rb") as record:
                    names.update(os.fsdecode(row.partition(b",")[0]) for row in record)
    return frozenset(names)


def _line_of(frame: FrameType) -> tuple[Location, str, CodeType]:
    """Cached, since `f_lineno` scans the function from its start. The entry holds the code, so its id stays its own."""
    code = frame.f_code
    if (known := _lines.get(key := (id(code), frame.f_lasti))) is None:
        clear_if_full(_lines, MAX_EVENTS)
        path, line = code.co_filename, frame.f_lineno or 0
        known = _lines[key] = (path, line), f"{installed_name(path) or os.path.basename(path)}:{line}", code
    return known
