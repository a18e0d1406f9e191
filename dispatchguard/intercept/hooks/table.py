"""The kernel hooks of one backend: for whom they are in."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction, is_in_backward
from dispatchguard._torch.registration import free_removed_kernels
from dispatchguard._util import fork_safe_lock
from dispatchguard.intercept import threads
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks import call_sites
from dispatchguard.intercept.hooks.call_sites import Ask
from dispatchguard.intercept.hooks.demand import ALLOCATING, Demand, candidates, may_rest, names_between, plan
from dispatchguard.intercept.hooks.hook import Hook
from dispatchguard.intercept.hooks.live_tensors import LiveTensorTracker
from dispatchguard.intercept.hooks.registry import Registry
from dispatchguard.intercept.hooks.settling import Settling
from dispatchguard.intercept.hooks.watchers import Watchers
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import OpCaches, on_invalidation
from dispatchguard.intercept.state import thread
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import ALLOCATIONS
from dispatchguard.policy.policy import Policy
from dispatchguard.report.recorder import Recorder

_lock = fork_safe_lock()


class HookTable:
    """Turns what happens in the process into a `Demand`, and has the registry meet it.

    An event only changes facts, and `_meet_demand` works the hooks out from those. So a change that Ctrl-C cuts short
    is finished by doing it again.
    """

    def __init__(self, dispatch_key: str) -> None:
        self.key = dispatch_key
        self.process_engine: Engine | None = None
        self.trackers: dict[Policy, LiveTensorTracker] = {}  # replaced, never changed: threads read it with no lock
        self.demand = Demand(dispatch_key)
        self._met: tuple[Demand, list[Engine]] | None = self.demand, []  # what the hooks are for; None in a change
        self._unplanned: set[str] = set()  # ops whose kernels have changed since
        self._is_meeting = False
        self._registry = Registry(dispatch_key, self)
        self._watchers = Watchers(self)
        self._settling = Settling(None, self._want)
        on_invalidation.append(lambda: self._settling.wake())
        self._on_first_use: Callable[[], object] = int

    @property
    def engines(self) -> list[Engine]:
        trackers = [tracker.engine for tracker in self.trackers.values()]
        return trackers if self.process_engine is None else [self.process_engine, *trackers]

    def hooked_names(self) -> list[str]:
        return self._registry.hooked_names()

    def set_engine(self, engine: Engine | None) -> None:
        """Guards the whole process with this engine, or with none."""

        def change() -> None:
            self._keep_trackers(lambda tracker: tracker.has_live_tensors())
            self._settling.watch(False)
            self.process_engine, self._settling = engine, Settling(engine, self._want)
            demand = Demand(self.key, engine.policy if engine else None, has_threads=threads.has_others())
            demand = demand._replace(checks_all=engine is not None and engine.options.verify == "all")
            if engine and engine.trusts and torch.get_default_dtype() not in engine.policy.gaps:
                demand = demand._replace(trusts=True)
                demand = demand if engine.checker else demand._replace(quiet=self._resting(demand, candidates(demand)))
            self.demand = demand

        self._change(change)

    def await_first_use(self, start: Callable[[], object]) -> None:
        """Hooks only the ops that can make a first tensor, and calls `start` at the first. That saves start-up time."""
        self._on_first_use = start
        self._want(awaits_first_use=True)

    def note_first_use(self) -> None:
        if self.demand.awaits_first_use:
            self._on_first_use()  # it ends in `set_engine`

    def track(self, policy: Policy, tensor: Tensor | None = None) -> None:
        """Hooks every op, on every thread, while the tensor lives and for some seconds at least."""
        with _lock:
            if (tracker := self.trackers.get(policy)) is None:
                tracker = LiveTensorTracker(Engine(OpCaches(policy), Recorder(), self.track))
                self._change(partial(setattr, self, "trackers", {**self.trackers, policy: tracker}))
            tracker.add(tensor)
            self._settling.note_ask(Ask.FOR_GOOD)  # code that has made one can make another, and show nothing new

    def note_thread(self) -> None:
        """A second thread is about to run."""
        self._settling.note_thread()

    def end_trust(self) -> None:
        self._want(trusts=False)
        self._settling.watch(False)

    def remove_idle(self) -> None:
        """Takes out the hooks that nothing has needed for a while."""

        def change() -> None:
            self._keep_trackers(lambda tracker: not tracker.is_idle())
            quiet = self._resting(self.demand, self.demand.quiet.union(self._settling.quiet.names()))
            has_threads = threads.has_others()
            sees_calls = self._settling.watch(self.demand.trusts and not (has_threads or self.trackers))
            self.demand = self.demand._replace(quiet=quiet, has_threads=has_threads, sees_calls=sees_calls)
            self._unplanned.update(filter(self._is_unsettled, quiet))

        self._change(change)

    def unhooked(self, name: str, work: Callable[[], Any]) -> Any:
        """Steps aside while an op's kernel is read, added or removed."""
        with _lock:
            try:
                self._registry.forget(name)
                return work()
            finally:
                self._change(partial(self._forget, name))

    def refresh(self, name: str) -> None:
        self.unhooked(name, int)

    def add_hooks(self, names: Iterable[str]) -> None:
        self._change(partial(self._unplanned.update, list(names)))

    def hook_in(self, name: str) -> Hook | None:
        hook = self._registry.hook_of(name) if self._registry.is_in(name) else None
        if hook is not None and hook.op is None:
            hook.prepare()
        return hook

    def _forget(self, name: str) -> None:
        for engine in self.engines:
            engine.caches.forget(name)
        self._unplanned.add(name)

    def _keep_trackers(self, is_kept: Callable[[LiveTensorTracker], bool]) -> None:
        if not threads.are_sharing_a_guard():
            self.trackers = {policy: tracker for policy, tracker in self.trackers.items() if is_kept(tracker)}

    def _resting(self, demand: Demand, names: Iterable[str]) -> frozenset[str]:
        return frozenset(name for name in names if may_rest(demand, name) and not self._is_suspect(name))

    def _is_suspect(self, name: str) -> bool:
        engine, hook = self.process_engine, self._registry.hook_of(name)
        if engine is None or (engine.checker and engine.checker.has_finding(name)):
            return True
        return bool(hook and hook.op and engine.caches[hook.op].refusals)

    def _is_unsettled(self, name: str) -> bool:
        """A light hook turns itself into a full one at a call that it does not know."""
        return (hook := self._registry.hook_of(name)) is not None and not hook.is_settled

    def _want(self, **facts: Any) -> None:
        if self.demand._replace(**facts) != self.demand:
            self._change(lambda: setattr(self, "demand", self.demand._replace(**facts)))

    def _change(self, change: Callable[[], object]) -> None:
        """Whatever a signal handler raises meanwhile is raised only once the hooks are as the facts want them."""
        with _lock:
            if self._is_meeting:  # a handler or a finalizer has cut in, and the loop below will see what it changes
                change()
                return
            try:
                self._is_meeting = True
                change()
                self._meet_demand()
                self._is_meeting = False
            except BaseException:
                try:
                    change()
                    self._meet_demand()
                finally:
                    self._is_meeting = False
                raise

    def _meet_demand(self) -> None:
        while (wanted := self._wanted()) != self._met or self._unplanned:
            (demand, engines), unplanned, met, self._met = wanted, set(self._unplanned), self._met, None
            free_removed_kernels(not (threads.has_others() or is_in_backward()))
            is_small = met is not None and met[1] == engines and met[0].awaits_first_use == demand.awaits_first_use
            names = names_between(met[0], demand) if met and is_small else self._start_over(demand)
            self._registry.apply({name: plan(demand, name).level for name in names | unplanned})
            self._watchers.follow(bool(demand.policies) or demand.awaits_first_use, bool(demand.tracked))
            self._settling.sites.is_resting = demand.sees_calls or bool(demand.quiet)
            self._unplanned -= unplanned
            self._met = wanted

    def _wanted(self) -> tuple[Demand, list[Engine]]:
        return self.demand._replace(tracked=tuple(self.trackers)), self.engines

    def _start_over(self, demand: Demand) -> set[str]:
        """Makes ready for other engines, and returns every op whose hook that can change."""
        self._registry.clear_fast_paths()
        if not demand.policies:
            self._registry.forget_all()
            return candidates(demand)
        threads.warn_without_gil()
        if self.key == "MPS" and not self._registry.known_names() and not threads.are_sharing_a_guard():
            # A hook that waited for an earlier non-blocking copy would hold the GIL that the copy needs to end.
            torch.mps.synchronize()
        self._registry.cover_layouts(demand.policies[0].target.name)
        return candidates(demand) | self._registry.known_names()

    def note_call(self, call: Call) -> None:
        self.note_first_use()
        if self._met is None:  # a second Ctrl-C has cut the change short again
            self._change(int)
        if not threads.current.is_known:
            threads.meet_current()
            if threads.has_others():
                self._settling.note_unannounced_thread()
        if (engine := self.process_engine) is None or not self.demand.trusts or thread.is_in_trial():
            return
        if call.op.packet in ALLOCATIONS or not self.trackers:  # else every op is hooked, and many calls come this way
            self._settling.note_call(engine, call)
            if self.may_settle(name := call.op.qualified_name):
                self._count(name)

    def may_settle(self, name: str) -> bool:
        return may_rest(self.demand, name)

    def engines_behind(self, hook: Hook) -> list[Engine]:
        return self.engines if self._registry.has_dense(hook) else []

    def engine_for(self, call: Call) -> Engine | None:
        """The innermost guard's engine, or a tracker's for a float64 tensor that outlived its guard."""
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
        is_temporary |= hook.name in ALLOCATING and self.demand.trusts and call_sites.is_available()
        return partial(self._count, hook.name) if is_temporary else None

    def _count(self, name: str) -> None:
        if self._settling.quiet.count(name):
            self.remove_idle()


_tables: dict[str, HookTable] = {}


def all_tables() -> list[HookTable]:
    return list(_tables.values())


@atexit.register
def _stop_watching() -> None:
    """Python would go on reporting lines while it empties the modules that answer."""
    for table in all_tables() if call_sites.is_available() else ():
        table.end_trust()


def table_for(dispatch_key: str) -> HookTable:
    return _tables.get(dispatch_key) or _tables.setdefault(dispatch_key, HookTable(dispatch_key))
