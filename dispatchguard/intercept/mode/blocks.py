"""Whose code a `guard()` block covers. Coroutines and generators take turns on one thread, each with its own blocks."""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from dispatchguard._torch.dispatch import is_in_backward
from dispatchguard.intercept.engine import Engine

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_COROUTINE = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE
_ENTERING = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})

# The marks of the blocks that this task has entered, or that were open in the task that started it.
_inherited: ContextVar[frozenset[object]] = ContextVar("dispatchguard_blocks", default=frozenset())


class Block:
    """One entry into a guard. It is in force until it is left, except while the code that entered it is suspended."""

    def __init__(
        self, engine: Engine, caller: FrameType, owner: Any = None, outside: Callable[[], Engine] | None = None
    ) -> None:
        """`owner` is the public object. `outside` gives the engine for other code while this block is suspended."""
        self.engine, self.owner, self.outside = engine, owner, outside or (lambda: engine)
        self.mode: Any = None
        self.holds_compiler = False
        self.safety_net: object = None  # closes the block if `__exit__` does not
        frame = _opener(caller)
        self.frame_id = id(frame)  # a plain function's frame is not kept, as that would keep its variables
        self.frame = frame if frame is not None and frame.f_code.co_flags & (_GENERATOR | _COROUTINE) else None
        self._caller_id = id(caller) if caller.f_code.co_flags & (_GENERATOR | _COROUTINE) else None
        self.thread, self.began_in_backward = threading.get_ident(), is_in_backward()
        self.is_left = False  # though its mode may have had to stay
        self._mark = object()

    def was_entered_by(self, resumable: FrameType) -> bool:
        return id(resumable) == self._caller_id

    def is_suspended(self) -> bool:
        return self.frame is not None and self.frame.f_back is None  # a suspended frame has no caller

    def pass_on_to_tasks(self, open_blocks: Sequence[Block]) -> None:
        """Not from a generator, which shares its context with its consumer."""
        if self.frame is not None and self.frame.f_code.co_flags & _COROUTINE:
            _inherited.set(_inherited.get() & {block._mark for block in open_blocks} | {self._mark})

    def is_in_force(self) -> bool:
        return not self.is_left and (not self.is_suspended() or self._mark in _inherited.get())


def _opener(frame: FrameType | None) -> FrameType | None:
    """The frame with the `with` statement, past any context managers between. None for a fixture, which has none."""
    while frame is not None:
        driver: FrameType | None = frame
        while driver is not None and driver.f_code.co_flags & _GENERATOR:
            driver = driver.f_back
        if driver is None:
            return frame
        if driver.f_code.co_name not in _ENTERING:
            module = str(driver.f_globals.get("__name__"))
            return None if driver is not frame and ("pytest" in module or module.startswith("pluggy")) else frame
        frame = driver.f_back
    return None


def innermost_of(blocks: Sequence[Block]) -> Block | None:
    """The last entered of those in force, unless an earlier one's generator has been resumed from inside it."""
    in_force = [block for block in blocks if block.is_in_force()]
    if len(in_force) < 2 or all(block.frame is None for block in in_force[:-1]):
        return in_force[-1] if in_force else None
    distance = {id(frame): at for at, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe()))}
    chosen = in_force[0]
    for block in in_force[1:]:
        if chosen.frame is None or distance.get(block.frame_id, 0) <= distance.get(chosen.frame_id, len(distance)):
            chosen = block
    return chosen


def engine_of(blocks: Sequence[Block]) -> Engine:
    return block.engine if (block := innermost_of(blocks)) else blocks[-1].outside()
