"""Joins torch.compile while a guard is active, without ever importing it.

Dynamo reuses compiled code until one of its checks fails, so each cache entry gets a check of ours: that the rules in
force are those that it was compiled under.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import wrapt

from dispatchguard._torch import dynamo
from dispatchguard._util import fork_safe_lock
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.table import all_tables
from dispatchguard.intercept.hooks.watchers import Args, Kwargs, Patch
from dispatchguard.intercept.mode import scope
from dispatchguard.policy.policy import Policy

_STAMP = "_dispatchguard_stamped"

_lock = fork_safe_lock()


def active_engine() -> Engine | None:
    if (engine := scope.innermost()) is not None:
        return engine
    return next((table.process_engine for table in all_tables() if table.process_engine is not None), None)


def _active_policy() -> Policy | None:
    return engine.policy if (engine := active_engine()) else None


def _kept_policies() -> list[Policy]:
    return [policy for table in all_tables() for policy, keeper in table.keepers.items() if keeper.has_charges()]


def _add_policy_guard(guard_manager: Any, policy: Policy | None) -> None:
    if guard_manager is not None and not getattr(guard_manager, _STAMP, False):
        setattr(guard_manager, _STAMP, True)
        dynamo.add_check(guard_manager, lambda _: _active_policy() is policy, "dispatchguard's rules are the same")


def _build_guards(build: Callable[..., None], manager: Any, args: Args, kwargs: Kwargs) -> None:
    build(*args, **kwargs)
    _add_policy_guard(getattr(manager, "guard_manager", None), _active_policy())


def _lower(lower: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    policy, kept = _active_policy(), _kept_policies()
    if policy is None and not kept:
        return lower(*args, **kwargs)
    from dispatchguard.graphs.compile.graph_pass import Compilation

    return Compilation(policy, kept).lower(lower, args, kwargs)


class _Switch:
    def __init__(self) -> None:
        self._holders = 0
        self._patches: list[Patch] = []
        self._last_seen: object = None

    def hold(self, change: int) -> None:
        """Counts guards as they begin (1) and end (-1)."""
        _await_imports()
        with _lock:
            self._holders += change
            self._follow()

    def add(self, patch: Patch) -> None:
        with _lock:
            self._patches.append(patch)
            self._follow()

    def _follow(self) -> None:
        is_on = self._holders > 0 or bool(self._patches and _kept_policies())
        for patch in self._patches:
            patch.switch(is_on)
        if is_on and (latest := dynamo.last_compiled()) is not self._last_seen:
            self._last_seen = latest
            for guard_manager in dynamo.guard_managers():
                _add_policy_guard(guard_manager, None)  # what has no stamp was compiled with the patches off


_switch = _Switch()
hold = _switch.hold


@cache
def _await_imports() -> None:
    on_import = wrapt.register_post_import_hook
    on_import(lambda module: _switch.add(Patch(dynamo.guard_building(module), _build_guards)), dynamo.GUARDS_MODULE)
    on_import(lambda module: _switch.add(Patch(dynamo.aot_entry(module), _lower)), dynamo.AOT_MODULE)
