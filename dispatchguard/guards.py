"""`guard()`, `enable()` and `disable()`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

from dispatchguard import backend, settings
from dispatchguard._torch.dispatch import context_decorator, never_compiled
from dispatchguard._util import fork_safe_lock
from dispatchguard.graphs.compile import integration
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.table import all_tables, table_for
from dispatchguard.intercept.mode import scope
from dispatchguard.policy.policy import Policy, policy_for
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.report import Report, at_exit
from dispatchguard.report.recorder import Recorder
from dispatchguard.settings import Source

F = TypeVar("F", bound=Callable[..., Any])


def _verifying_engine() -> type[Engine]:
    from dispatchguard.verification.verifier import VerifyingEngine  # a guard without verify never imports it

    return VerifyingEngine


class Guard:
    """A set of options and the report of what was done under them. It can be entered any number of times."""

    def __init__(self, device: str | torch.device, options: settings.Settings) -> None:
        self.report = Report()
        self._device = device
        self._options = options
        self._recorder = Recorder(self.report, *at_exit.requested_reports())
        self._policy = self._current_policy()  # a bad rule file fails here, before any op runs
        self._policy.check_allowed(options.allow)
        self._engine: Engine | None = None

    def _current_policy(self) -> Policy:
        return policy_for(local_target(backend_named(self._device)), self._options.rules, self._options.ignore)

    def engine(self) -> Engine | None:
        """None on a machine without the device, where there is nothing to guard."""
        if self._engine is None:
            if self._policy.target != local_target(backend_named(self._device)):  # the simulator has come since
                self._policy = self._current_policy()
            if key := self._policy.target.dispatch_key:
                kind = _verifying_engine() if self._options.verify else Engine
                self._engine = kind(self._policy, self._recorder, table_for(key).keep, self._options)
        return self._engine

    @never_compiled
    def __enter__(self) -> Guard:
        engine = self.engine()
        if engine is not None:
            self.report.resume_clock()
            integration.hold(1)
            scope.enter(engine)
        return self

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        if self._engine is not None:
            scope.leave(self._engine)
            integration.hold(-1)
            self.report.stop_clock()

    def __call__(self, function: F) -> F:
        if not inspect.iscoroutinefunction(function):
            return context_decorator(lambda: self, function)

        @functools.wraps(function)
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(F, guarded)


def guard(
    device: str | torch.device = "mps",
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    allow: str | Iterable[str] = (),
) -> Guard:
    """Guards a block or a function, on the calling thread.

    `rules` are paths or names of shipped packs, tried before the device's own. `ignore` lifts rules by id.
    `strict` raises GuardError where the CPU would have been used, except for the ops and rule ids in `allow`.
    `verify` checks each new kind of call against the CPU. An option left out is taken from the environment.
    """
    return Guard(device, settings.resolve(rules, ignore, strict, verify, allow))


class _Process:
    """The guard over the whole process."""

    def __init__(self) -> None:
        self.guard: Guard | None = None
        self._is_active = False
        self._lock = fork_safe_lock()
        backend.on_change(lambda: self.set(self.guard))

    def set(self, new: Guard | None, device_is_unused: bool = False) -> None:
        with self._lock:
            engine = new.engine() if new else None
            served = table_for(engine.policy.target.dispatch_key or "") if engine else None
            for table in all_tables():
                table.serve(engine if table is served else None, device_is_unused)
            if change := (engine is not None) - self._is_active:
                integration.hold(change)
            self.guard, self._is_active = new, engine is not None


process = _Process()


def enable(
    device: str | torch.device = "mps",
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: bool | None = None,
    allow: str | Iterable[str] = (),
) -> Guard:
    """Guards every thread until `disable()`, with the options of `guard()`. A second call replaces the first."""
    new = guard(device, rules, ignore, strict, verify, allow)
    process.set(new)
    return new


def disable() -> None:
    """Ends what `enable()` or the environment began. Tensors that need the guard stay usable."""
    process.set(None)
