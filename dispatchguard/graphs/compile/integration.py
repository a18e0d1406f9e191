"""Joins torch.compile while a guard is active, without ever importing it.

Dynamo reuses compiled code until one of its checks fails, so each cache entry gets a check of ours: that the rules in
force are those that it was compiled under.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import wrapt

from dispatchguard._torch import dynamo
from dispatchguard._torch.patching import Args, Kwargs, Patch
from dispatchguard._util import fork_safe_lock
from dispatchguard.intercept.active import active_engine, tracked_policies
from dispatchguard.policy.policy import Policy

_STAMP = "_dispatchguard_stamped"
_COMPILERS = ("fw_compiler", "bw_compiler", "inference_compiler")

_lock = fork_safe_lock()


def _active_policy() -> Policy | None:
    return engine.policy if (engine := active_engine()) else None


def _add_policy_guard(guard_manager: Any, policy: Policy | None) -> None:
    if not getattr(guard_manager, _STAMP, False):
        setattr(guard_manager, _STAMP, True)
        dynamo.add_check(guard_manager, lambda _: _active_policy() is policy, "dispatchguard's rules are the same")


def _build_guards(build: Callable[..., None], manager: Any, args: Args, kwargs: Kwargs) -> None:
    build(*args, **kwargs)
    _add_policy_guard(dynamo.attribute(manager, "guard_manager"), _active_policy())


def _lower(lower: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
    policy, kept = _active_policy(), tracked_policies()
    if policy is None and not kept:
        return lower(*args, **kwargs)
    from dispatchguard.graphs.compile.graph_pass import Compilation

    if policy is not None and _minds_strided_products(policy):
        kwargs = kwargs | {name: _unpadded(kwargs[name]) for name in _COMPILERS if kwargs.get(name)}
    return Compilation(policy, kept).lower(lower, args, kwargs)


def _minds_strided_products(policy: Policy) -> bool:
    """Inductor pads the rows of a wide product, and such a rule would then copy it on every call."""
    return any("out" in rule.when and rule.action == "contiguous" for rule in policy.rules_naming("aten.mm.out"))


def _unpadded(compiler: Callable[..., Any]) -> Any:
    def compile_unpadded(compile_graph: Callable[..., Any], _: object, args: Args, kwargs: Kwargs) -> Any:
        with dynamo.without_padding():
            return compile_graph(*args, **kwargs)

    return wrapt.FunctionWrapper(compiler, compile_unpadded)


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
        is_on = self._holders > 0 or bool(self._patches and tracked_policies())
        for patch in self._patches:
            patch.switch(is_on)
        if is_on and (latest := dynamo.last_compiled()) is not self._last_seen:
            self._last_seen = latest
            for guard_manager in dynamo.guard_managers():
                _add_policy_guard(guard_manager, None)  # what has no stamp was compiled with the patches off


_switch = _Switch()
acquire, release = partial(_switch.hold, 1), partial(_switch.hold, -1)


@cache
def _await_imports() -> None:
    on_import = wrapt.register_post_import_hook
    checks, lowering = (
        f"{dynamo.GUARDS_MODULE}:CheckFunctionManager.__init__",
        f"{dynamo.AOT_MODULE}:aot_module_simplified",
    )
    on_import(lambda _: _switch.add(Patch(checks, _build_guards)), dynamo.GUARDS_MODULE)
    on_import(lambda _: _switch.add(Patch(lowering, _lower)), dynamo.AOT_MODULE)
