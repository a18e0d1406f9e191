"""The kernel hooks of one backend: which are in, and for whom."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard._torch.registration import Registration, overriding_quietly
from dispatchguard._util import fork_safe_lock
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks import selection
from dispatchguard.intercept.hooks.hook import Hook
from dispatchguard.intercept.hooks.live_tensors import Keeper
from dispatchguard.intercept.hooks.watchers import Patches
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.op_cache import OpCache
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.screen import screen_for

_lock = fork_safe_lock()


class HookTable:
    def __init__(self, dispatch_key: str) -> None:
        self.key = dispatch_key
        self.process_engine: Engine | None = None
        self.keepers: dict[Policy, Keeper] = {}  # replaced, never changed, so that threads read it without the lock
        self._hooks: dict[str, tuple[Hook, Registration]] = {}
        self._patches = Patches(self)
        self._is_waiting = False
        self._removals = 0

    @property
    def engines(self) -> list[Engine]:
        return [engine for engine in (self.process_engine, *self.keepers.values()) if engine is not None]

    def serve(self, engine: Engine | None, device_is_unused: bool = False) -> None:
        """Guards the whole process with this engine, or with none.

        While no tensor is on the device, only the ops that can make the first need hooks. That saves start-up time.
        """
        with _lock:
            self.process_engine, self._is_waiting = engine, device_is_unused
            self.keepers = {policy: keeper for policy, keeper in self.keepers.items() if keeper.has_charges()}
            self._synchronise()

    def keep(self, policy: Policy, tensor: Tensor) -> None:
        """Looks after a tensor of a dtype that the device cannot compute in, on every thread, while it lives."""
        with _lock:
            if (keeper := self.keepers.get(policy)) is None:
                keeper = Keeper(policy, self.keep)
                self.keepers, self._is_waiting = {**self.keepers, policy: keeper}, False
                self._synchronise()
            keeper.take_charge(tensor)

    def wake(self) -> None:
        """The device is about to get its first tensor."""
        with _lock:
            if self._is_waiting:
                self._is_waiting = False
                self._synchronise()

    def distrust(self) -> None:
        with _lock:
            if self.process_engine is not None and self.process_engine.trusts:
                self.process_engine.trusts = False
                self._synchronise()

    def tidy(self) -> None:
        """Takes out the hooks of keepers that have long had nothing to keep."""
        if any(keeper.is_idle(self._removals) for keeper in self.keepers.values()):
            with _lock:
                self.keepers = {policy: k for policy, k in self.keepers.items() if not k.is_idle(self._removals)}
                self._removals += 1
                self._synchronise()

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Steps aside while an op gains or loses a kernel."""
        with _lock:
            self._remove([name])
            try:
                yield
            finally:
                for engine in self.engines:
                    engine.forget(name)
                self.cover([name])

    def cover(self, names: Iterable[str]) -> None:
        with _lock:
            self._add([name for name in names if name not in self._hooks and self._is_wanted(name, self.engines)])

    def hooked_names(self) -> list[str]:
        return list(self._hooks)

    def _is_wanted(self, name: str, engines: list[Engine]) -> bool:
        for engine in engines:  # noqa: SIM110 - this runs for each of a thousand ops at start-up
            if selection.is_hooked(engine.policy, engine.trusts, self.key, name):
                return True
        return False

    def _synchronise(self) -> None:
        engines = self.engines
        policies = [engine.policy for engine in engines]
        names = (
            ()
            if not engines
            else selection.factory_ops()
            if self._is_waiting
            else selection.candidates(policies, self.key)
        )
        wanted = {name for name in names if self._is_wanted(name, engines)}
        for hook, _ in self._hooks.values():
            hook.route = None
        self._add(wanted - self._hooks.keys())
        self._remove(self._hooks.keys() - wanted)
        self._patches.follow()

    def _add(self, names: Iterable[str]) -> None:
        if names:
            with overriding_quietly():
                for name in names:
                    hook = Hook(self, name)
                    self._hooks[name] = hook, Registration(name, self.key, hook.run)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._hooks:
                hook, registration = self._hooks.pop(name)
                registration.remove()
                hook.route = None

    def route_for(self, hook: Hook, op: Operator) -> OpCache | None:
        """Gives the hook a route whose screen speaks for every engine."""
        with _lock:
            self.wake()
            if not (engines := self.engines) or self._hooks.get(hook.name, (None,))[0] is not hook:
                return None
            first = engines[0]
            route = first.route(op)
            if others := [e.route(op) for e in engines if not e.policy.gaps.keys() <= first.policy.gaps.keys()]:
                routes = [route, *others]
                route = OpCache(route.plan, lambda args, kwargs: all(each.clears(args, kwargs) for each in routes))
            is_trusted = all(engine.trusts for engine in engines) and selection.is_trusted(first.policy, hook.name)
            lean = is_trusted and not route.refused
            route.clears_hooked = screen_for(first.policy, route.plan, trusted=True) if lean else route.clears
            hook.route = route
            return route

    def engine_for(self, call: Call) -> Engine | None:
        """The innermost guard, unless the call has a dtype that only a keeper knows."""
        guard = scope.innermost()
        if guard is None or guard.policy.target.dispatch_key != self.key:
            guard = self.process_engine
        if not self.keepers or (guard is not None and gap_of(guard.policy, call)):
            return guard
        return next((keeper for keeper in self.keepers.values() if keeper.claims(call)), guard)


_tables: dict[str, HookTable] = {}


def all_tables() -> list[HookTable]:
    return list(_tables.values())


def table_for(dispatch_key: str) -> HookTable:
    return _tables.get(dispatch_key) or _tables.setdefault(dispatch_key, HookTable(dispatch_key))
