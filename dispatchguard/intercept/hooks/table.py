"""The kernel hooks of one backend: which are in, and for whom."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from math import prod

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._torch.registration import Registration, overriding_quietly
from dispatchguard._util import fork_safe_lock
from dispatchguard.intercept import threads
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks import selection, sparse
from dispatchguard.intercept.hooks.hook import Hook
from dispatchguard.intercept.hooks.live_tensors import LiveTensorTracker
from dispatchguard.intercept.hooks.watchers import Watchers
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import OpCaches
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.fast_path import element_limit
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import ALLOCATIONS
from dispatchguard.policy.policy import Policy
from dispatchguard.report.recorder import Recorder

# A trusted op loses its hook after so many calls of such ops in which no hook has met a new signature.
QUIET_CALLS = 1000

_lock = fork_safe_lock()


class HookTable:
    def __init__(self, dispatch_key: str) -> None:
        self.key = dispatch_key
        self.process_engine: Engine | None = None
        self.trackers: dict[Policy, LiveTensorTracker] = {}  # replaced, never changed: threads read it with no lock
        self._hooks: dict[str, tuple[Hook, Registration]] = {}
        self._sparse: list[Registration] = []
        self._watchers = Watchers(self)
        self._on_first_use: Callable[[], object] | None = None
        self._trusts = True
        self._retired: set[str] = set()  # trusted ops that have lost their hooks
        self._settled: set[Hook] = set()  # those of trusted ops that must keep one
        self._quiet_calls = 0
        self._removals = 0

    @property
    def engines(self) -> list[Engine]:
        trackers = [tracker.engine for tracker in self.trackers.values()]
        return trackers if self.process_engine is None else [self.process_engine, *trackers]

    def set_engine(self, engine: Engine | None) -> None:
        """Guards the whole process with this engine, or with none."""
        with _lock:
            self.process_engine, self._on_first_use, self._retired = engine, None, set()
            self._trusts = engine is not None and engine.trusts
            self._keep_trackers(lambda tracker: tracker.has_live_tensors() or threads.are_sharing_a_guard())
            self._synchronise()
            if engine is not None and engine.checker is None:
                self._retire(self._hooks)

    def await_first_use(self, start: Callable[[], object]) -> None:
        """Hooks only the ops that can make a first tensor, and calls `start` at the first. That saves start-up time."""
        with _lock:
            self._on_first_use = start
            self._add(selection.factory_ops(self.key) - self._hooks.keys())
            self._watchers.follow(True, False)

    def note_first_use(self) -> None:
        if (start := self._on_first_use) is not None:
            start()  # it ends in `set_engine`

    def track(self, policy: Policy, tensor: Tensor | None = None) -> None:
        """Hooks every op, on every thread, while the tensor lives and for some seconds at least."""
        with _lock:
            if (tracker := self.trackers.get(policy)) is None:
                tracker = LiveTensorTracker(Engine(OpCaches(policy), Recorder(), self.track))
                self.trackers, self._retired = {**self.trackers, policy: tracker}, set()
                self._synchronise()
            tracker.add(tensor)

    def hook_trusted_ops(self, for_good: bool = False) -> None:
        self._quiet_calls = 0
        while self._settled:
            self._settled.pop().settle(False)
        if self._retired or for_good:
            with _lock:
                retired, self._retired = self._retired, set()
                self._trusts &= not for_good
                self.add_hooks(retired)

    def remove_idle(self) -> None:
        """Takes out the hooks that nothing has needed for a while."""
        with _lock:
            self._quiet_calls = 0
            if not threads.are_sharing_a_guard() and self._keep_trackers(lambda each: not each.is_idle(self._removals)):
                self._removals += 1
                self._synchronise()
            self._retire(name for name, (hook, _) in self._hooks.items() if hook.fast_path)

    def _keep_trackers(self, is_kept: Callable[[LiveTensorTracker], bool]) -> bool:
        """Returns whether any went."""
        before, self.trackers = self.trackers, {key: each for key, each in self.trackers.items() if is_kept(each)}
        return len(before) > len(self.trackers)

    def _retire(self, names: Iterable[str]) -> None:
        # A hook calls its kernel with the GIL held, which is all that keeps two threads from encoding at once.
        if (engine := self.process_engine) is None or not self._trusts or self.trackers or threads.has_others():
            return
        for name in [name for name in names if self.may_settle(name)]:
            hook = self._hooks[name][0]
            if (hook.op and engine.caches[hook.op].refusals) or (engine.checker and engine.checker.has_finding(name)):
                continue
            if not selection.is_hooked(engine.policy, True, self.key, name):
                self._retired.add(name)
                self._remove([name])
            elif hook.op is not None:
                self._settled.add(hook)
                hook.settle(True)

    def may_settle(self, name: str) -> bool:
        engine = self.process_engine
        return engine is not None and self._trusts and selection.needs_places_only(engine.policy, name)

    @contextmanager
    def unhooked(self, name: str) -> Iterator[None]:
        """Steps aside while an op gains or loses a kernel."""
        with _lock:
            self._remove([name])
            try:
                yield
            finally:
                for engine in self.engines:
                    engine.caches.forget(name)
                self.add_hooks([name])

    def refresh(self, name: str) -> None:
        with self.unhooked(name):
            pass

    def add_hooks(self, names: Iterable[str]) -> None:
        with _lock:
            self._add(self._wanted(names) - self._hooks.keys())

    def hooked_names(self) -> list[str]:
        return list(self._hooks)

    def _wanted(self, names: Iterable[str]) -> set[str]:
        names, policies = set(names) - self._retired, {engine.policy for engine in self.engines}
        return {name for policy in policies for name in names if selection.is_hooked(policy, False, self.key, name)}

    def _synchronise(self) -> None:
        policies = [engine.policy for engine in self.engines]
        if policies and not self._hooks and self.key == "MPS" and not threads.are_sharing_a_guard():
            # A hook that waited for an earlier non-blocking copy would hold the GIL that the copy needs to end.
            torch.mps.synchronize()
        wanted = self._wanted(selection.candidates(policies, self.key)) if policies else set()
        for hook, _ in self._hooks.values():
            hook.fast_path.clear()
        self._add(wanted - self._hooks.keys())
        self._remove(self._hooks.keys() - wanted)
        self._switch_sparse_hooks(policies)
        self._watchers.follow(bool(policies), bool(self.trackers))

    def _switch_sparse_hooks(self, policies: list[Policy]) -> None:
        while self._sparse and not policies:
            self._sparse.pop().remove()
        if policies and not self._sparse:
            places = sparse.sparse_ops(self.key)
            with overriding_quietly():
                self._sparse = [Registration(name, key, Hook(self, name, key).function) for name, key in places]
                self._sparse += sparse.refuse_other_layouts(self.key, policies[0].target.name)

    def _add(self, names: Iterable[str]) -> None:
        if names:
            with overriding_quietly():
                for name in names:
                    hook = Hook(self, name, self.key)
                    self._hooks[name] = hook, Registration(name, self.key, hook.function)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._hooks:
                hook, registration = self._hooks.pop(name)
                registration.remove()
                hook.fast_path.clear()

    def note_call(self, call: Call) -> None:
        self.note_first_use()
        engine = self.process_engine
        # Once so large a tensor exists, even trusted ops must raise a clear error.
        is_allocation = call.op.packet in ALLOCATIONS
        if engine and is_allocation and (1 << prod(call.args[0]).bit_length()) - 1 > element_limit(engine.policy):
            self.hook_trusted_ops(for_good=True)

    def engines_behind(self, hook: Hook) -> list[Engine]:
        return self.engines if self._hooks.get(hook.name, (None,))[0] is hook else []

    def engine_for(self, call: Call) -> Engine | None:
        """The innermost guard, unless the call has a dtype that only a tracker knows."""
        guard = scope.innermost()
        if guard is None or guard.policy.target.dispatch_key != self.key:
            guard = self.process_engine
        if not self.trackers or (guard is not None and guard.policy in self.trackers and len(self.trackers) == 1):
            return guard
        with NoTorchFunction():
            if guard is not None and (gap_of(guard.policy, call) or call.get("non_blocking")):
                return guard
            return next((tracker.engine for tracker in self.trackers.values() if tracker.handles(call)), guard)

    def count_call(self, hook: Hook) -> Callable[[], None] | None:
        is_temporary = self.process_engine is None or self.may_settle(hook.name)
        return self._count_quiet_call if is_temporary else None

    def _count_quiet_call(self) -> None:
        self._quiet_calls += 1
        if self._quiet_calls > QUIET_CALLS:
            self.remove_idle()


_tables: dict[str, HookTable] = {}


def all_tables() -> list[HookTable]:
    return list(_tables.values())


def table_for(dispatch_key: str) -> HookTable:
    return _tables.get(dispatch_key) or _tables.setdefault(dispatch_key, HookTable(dispatch_key))
