"""Tells when Python code that has not run before is about to, and when a call may ask torch for a dtype.

`sys.monitoring`, from Python 3.12, reports a line or a call before it runs, and costs nothing where it has been
switched off. It shows what is called but not the arguments. A dtype reaches a factory or a reduction by keyword only,
so the keywords in the bytecode say which calls can name one.
"""

from __future__ import annotations

import collections
import opcode
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from operator import methodcaller
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch

from dispatchguard._torch.dispatch import never_compiled
from dispatchguard._torch.operators import OpOverload
from dispatchguard.intercept import threads
from dispatchguard.intercept.state import NO_WORK, thread
from dispatchguard.policy.ops.roles import NEVER_ROUTED
from dispatchguard.report.location import is_users_file

_monitoring: Any = getattr(sys, "monitoring", None)
_UNRESERVED_TOOLS = (3, 4)
_KEYWORDS = frozenset({"dtype", "device", "generator"})
_OPERATORS = frozenset(
    number
    for name, number in opcode.opmap.items()
    if name.startswith(("BINARY_", "UNARY_", "COMPARE_", "CONTAINS_", "STORE_SUBSCR", "STORE_SLICE"))
)
_BUILT_IN = frozenset({BuiltinFunctionType, MethodDescriptorType})
# These call ops with arguments that they hold, and run no Python on the way.
_OPAQUE = frozenset({methodcaller, torch.ScriptFunction, torch.ScriptMethod})
_NAMED = _BUILT_IN | {type}
_HANDED_ON = _BUILT_IN | _OPAQUE | {partial}
_NATIVE = _HANDED_ON | {type}
# Nothing is reported of the code that a tracing tool runs, such as a debugger's prompt.
_DEBUGGING = frozenset({"settrace", "use_tool_id", "breakpoint"})
_OPS = f"{OpOverload.__module__}."  # how the module of a function in `torch.ops` begins
_MAX_SITES = 1 << 16
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# A new thread's state makes a Counter, and cannot be asked anything until it has.
_LEFT_ALONE = (_PACKAGE, "<frozen ", collections.__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Ask(Enum):
    """For how long a call needs the hooks that look for a dtype."""

    NEVER = 0
    NOW = 1
    FOR_GOOD = 2  # it may go on to any number of ops unseen, or hand a dtype to something that will
    THREAD = 3  # it starts a thread, which needs every hook


def is_available() -> bool:
    return _monitoring is not None


def _may_name_dtype(code: CodeType, offset: int) -> bool:
    """Whether the call has such a keyword, or `**`. An instruction that is not known here may have either."""
    raw = code.co_code
    call, before = opcode.opname[raw[offset]], opcode.opname[raw[offset - 2]]
    if call == "CALL_FUNCTION_EX" and sys.version_info < (3, 14):
        return bool(raw[offset + 1] & 1)
    if call == "LOAD_SUPER_ATTR" or (call == "CALL" and before != "KW_NAMES"):
        return False
    if (call, before) not in (("CALL", "KW_NAMES"), ("CALL_KW", "LOAD_CONST")):
        return True
    index, at = raw[offset - 1], offset - 4
    while raw[at] == opcode.EXTENDED_ARG:
        index, at = index | raw[at + 1] << 4 * (offset - 2 - at), at - 2
    return not _KEYWORDS.isdisjoint(code.co_consts[index])


def _has_operator(code: CodeType, line: int) -> bool:
    raw = code.co_code
    return any(not _OPERATORS.isdisjoint(raw[start:end:2]) for start, end, each in code.co_lines() if each == line)


def _is_torchs(function: Any) -> bool:
    owner = getattr(function, "__objclass__", None) or type(function.__self__)
    is_method = owner is not object and (issubclass(owner, torch.Tensor) or issubclass(torch.Tensor, owner))
    return is_method or str(getattr(function, "__module__", "")).partition(".")[0] == "torch"


def _starts_thread(function: Any) -> bool:
    return getattr(function, "__module__", None) == "_thread" and function.__name__.startswith("start_")


def _needs_watching(code: CodeType, function: Any, is_op: bool, is_open: bool) -> bool:
    """Whether the place may call an op next time, as `make(x)` does in a loop over functions.

    Libraries call Python functions through variables all the time, and watching those would cost what is saved. So
    a function of torch's is looked at where it is handed to them.
    """
    is_function = type(function) in (FunctionType, MethodType, *_BUILT_IN)
    is_named = is_function and getattr(function, "__name__", None) in code.co_names
    if "-packages" in code.co_filename or not is_users_file(code.co_filename):
        return is_op and not is_named
    return is_open or (is_function and not is_named)


class CallSites:
    """Watches the program's lines and calls while it is switched on.

    Args:
        on_new: called before a line or a call that can reach an op runs for the first time.
        on_ask: called before each call that may give an op a dtype or a generator that no other hook would see.
        needs_hooks: says whether a call of one of torch's functions is such, given the function's name and whether
            the call may have such a keyword.
    """

    def __init__(
        self, on_new: Callable[[], None], on_ask: Callable[[Ask], None], needs_hooks: Callable[[str, bool], bool]
    ) -> None:
        self.is_resting = False  # hooks are out, so waking them has a price
        self._on_new, self._on_ask, self._needs_hooks = on_new, on_ask, lru_cache(4096)(needs_hooks)
        self._tool: int | None = None
        # The places that can call one thing now and another later. Holding the code keeps its address its own.
        self._watched: dict[int, CodeType] = {}
        self._asks: dict[tuple[int, object, str | None], Ask] = {}  # by such a place and the function that it called

    @property
    def is_on(self) -> bool:
        return self._tool is not None

    def switch(self, on: bool) -> None:
        """It stays off before Python 3.12, under a debugger, and where other tools have taken the places."""
        if _monitoring is None:
            return
        events = _monitoring.events
        on = on and not sys.gettrace() and not _monitoring.get_tool(_monitoring.DEBUGGER_ID)
        if on and self._tool is None:
            self._needs_hooks.cache_clear()
            self._forget()
            for tool in [tool for tool in _UNRESERVED_TOOLS if _monitoring.get_tool(tool) is None][:1]:
                _monitoring.use_tool_id(tool, "dispatchguard")
                _monitoring.register_callback(tool, events.LINE, self._on_line)
                _monitoring.register_callback(tool, events.CALL, self._call_callback())
                _monitoring.set_events(tool, events.LINE | events.CALL)
                self._tool = tool
        elif not on and self._tool is not None:
            with suppress(ValueError):  # an earlier try got this far
                _monitoring.set_events(self._tool, 0)
                _monitoring.free_tool_id(self._tool)
            self._tool = None

    @never_compiled
    def _on_line(self, code: CodeType, line: int) -> object:
        """Calls are reported apart. This is for `a * b`, and for the first line of a native thread."""
        file = code.co_filename
        if file.startswith(_LEFT_ALONE) or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file):
            return _monitoring.DISABLE
        if thread.own_work() is not NO_WORK:
            return None
        if not self.is_resting or not threads.current.is_known or _has_operator(code, line):
            self._on_new()
        return _monitoring.DISABLE

    def _call_callback(self) -> Callable[..., object]:
        watched, look = self._watched, self._look

        @never_compiled
        def on_call(code: CodeType, offset: int, function: Any, first: Any) -> object:
            if type(function) in _NATIVE or type(first) in _HANDED_ON or id(code) + offset not in watched:
                return look(code, offset, function, first)
            return None  # what a Python function calls is reported in its turn

        return on_call

    def _look(self, code: CodeType, offset: int, function: Any, first: Any) -> object:
        place, has_keyword = id(code) + offset, False
        is_handed_on = type(first) in _HANDED_ON and type(function) not in _BUILT_IN
        is_kept = is_handed_on and (function is map or function is partial)
        function = first if is_handed_on else function
        while type(function) is partial:
            function, has_keyword = function.func, has_keyword or not _KEYWORDS.isdisjoint(function.keywords)
        named = function if type(function) in _NAMED else type(function)
        key = place, named.__qualname__ if named.__name__ else id(function), getattr(named, "__module__", None)
        if has_keyword or (ask := self._asks.get(key)) is None:
            if code.co_filename.startswith(_LEFT_ALONE):
                return _monitoring.DISABLE
            if thread.own_work() is not NO_WORK:
                return None
            is_open = has_keyword or _may_name_dtype(code, offset)
            is_op = type(function) in _OPAQUE or (type(function) in _BUILT_IN and _is_torchs(function))
            if is_op and key not in self._asks:
                self._on_new()
            ask = self._ask_of(function, is_op, is_open, sys._getframe(2))
            ask = Ask.FOR_GOOD if is_kept and ask is Ask.NOW else ask
            if ask is Ask.NEVER and not (is_handed_on or _needs_watching(code, function, is_op, is_open)):
                return _monitoring.DISABLE
            if len(self._asks) > _MAX_SITES:
                self._forget()
            self._watched[place] = code
            self._asks[key] = ask
        if ask is not Ask.NEVER:
            self._on_ask(ask)
        return None

    def _ask_of(self, function: Any, is_op: bool, is_open: bool, caller: FrameType) -> Ask:
        if type(function) in _OPAQUE or (function is methodcaller and is_open):
            return Ask.FOR_GOOD
        if type(function) in _BUILT_IN and function.__name__ in _DEBUGGING:
            return Ask.FOR_GOOD
        if type(function) in _BUILT_IN and _starts_thread(function) and caller.f_globals is not vars(threading):
            return Ask.THREAD  # by a name that was bound before the patch
        if not is_op:
            return Ask.NEVER
        name, module = function.__name__, str(getattr(function, "__module__", ""))
        if (namespace := module.removeprefix(_OPS)) not in (module, "aten"):
            return Ask.NEVER if namespace in NEVER_ROUTED else Ask.NOW  # it may take a dtype in any way
        if not name and isinstance(overload := caller.f_locals.get("self"), OpOverload):
            name = overload.__name__  # its native function has none
        return Ask.NOW if self._needs_hooks(name, is_open) else Ask.NEVER

    def _forget(self) -> None:
        self._asks.clear()
        self._watched.clear()
