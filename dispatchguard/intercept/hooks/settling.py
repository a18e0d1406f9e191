"""When hooks may rest, and when they must wake: the part of a `Demand` that changes as a program runs."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from dispatchguard._torch.dispatch import NoTorchFunction, is_in_backward
from dispatchguard.intercept import threads
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks import selection
from dispatchguard.intercept.hooks.call_sites import Ask, CallSites
from dispatchguard.intercept.hooks.quiet import Quiet
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.fast_path import element_limit
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import ALLOCATIONS
from dispatchguard.policy.ops.shapes import result_shape, sized_result


class Settling:
    """Follows the calls, and from Python 3.12 the code, of a program under one `enable()`.

    Args:
        engine: that of `enable()`, if there is one.
        want: changes fields of the demand.
    """

    def __init__(self, engine: Engine | None, want: Callable[..., None]) -> None:
        self.quiet = Quiet()
        self.sites = CallSites(self._note_new_code, self.note_ask, self._needs_hooks)
        self._engine, self._want = engine, want
        self._is_asked_for_good = False

    def watch(self, may_watch: bool) -> bool:
        """Starts or stops watching the program's code. Returns `Demand.sees_calls`."""
        was_on = self.sites.is_on
        self.sites.switch(may_watch)
        is_asked = self._is_asked_for_good or self.quiet.is_asked
        return was_on and self.sites.is_on and self.quiet.has_settled and not is_asked

    def wake(self) -> None:
        """Something new suggests a new phase, so the trusted ops are hooked again to check their calls in it."""
        self.quiet.restart()
        if self.sites.is_resting:
            unchecked = self._engine is None or self._engine.checker is None
            self._want(sees_calls=False, **{} if unchecked else {"quiet": frozenset()})

    def note_thread(self) -> None:
        self.quiet.restart()
        self._want(has_threads=True, quiet=frozenset(), sees_calls=False)

    def note_unannounced_thread(self) -> None:
        """On a thread that was started unseen, while another may be inside a kernel that has no hook."""
        was_resting = self.sites.is_resting
        self.note_thread()
        if was_resting:
            threads.let_others_move_on()

    def note_ask(self, ask: Ask) -> None:
        if ask is Ask.THREAD:
            return self.note_thread()
        self._is_asked_for_good |= ask is Ask.FOR_GOOD
        self.quiet.note_ask()
        if self.sites.is_resting:
            self._want(sees_calls=False)

    def note_call(self, engine: Engine, call: Call) -> None:
        """For a call that no fast path knows."""
        with NoTorchFunction():
            is_huge, has_gap = self._is_huge(engine, call), self.sites.is_on and gap_of(engine.policy, call)
        if is_huge:
            self._want(trusts=False)  # once such a tensor exists, even trusted ops must raise a clear error
        if has_gap:
            self.note_ask(Ask.NOW)
        if call.op.packet not in ALLOCATIONS and self.quiet.is_new(call) | self.quiet.ends_steady_shapes(call):
            self.wake()

    def _is_huge(self, engine: Engine, call: Call) -> bool:
        size: Any = call.args[0] if call.op.packet in ALLOCATIONS else None
        if size is None and self.sites.is_on:  # the allocation inside it may have no hook
            size = result_shape(call, sized_result(call.op))
        return size is not None and (1 << prod(size).bit_length()) - 1 > element_limit(engine.policy)

    def _note_new_code(self) -> None:
        if threads.current.is_known or is_in_backward():
            self.wake()
        elif self.sites.is_resting and threads.has_others():
            self.note_unannounced_thread()  # it counts for good only if it goes on to call an op
        elif not threads.is_on_housekeeper():
            self.wake()

    def _needs_hooks(self, function: str, has_keyword: bool) -> bool:
        if self._engine is None or (key := self._engine.policy.target.dispatch_key) is None:
            return True
        return selection.hides_its_arguments(self._engine.policy, key, function, has_keyword)
