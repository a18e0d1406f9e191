"""One Python function that stands in for one kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from dispatchguard._torch.dispatch import KeySet, key_set, mode_depth, modes_lifted, never_compiled
from dispatchguard._torch.operators import find_operator
from dispatchguard._torch.registration import KERNEL_WAS_REMOVED, kernel_for
from dispatchguard.intercept.engine import thread
from dispatchguard.intercept.op_cache import OpCache
from dispatchguard.policy.ops.call import NUMBERS, Call, with_wrapped_numbers
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.screen import element_limit

if TYPE_CHECKING:
    from dispatchguard.intercept.hooks.table import HookTable

_TIDY_EVERY = 4095


class Hook:
    """Safe to call at any time: a thread may be on its way in when the hook is taken out."""

    __slots__ = ("_kernel", "_op", "_original", "_takes_numbers", "name", "route", "table")

    def __init__(self, table: HookTable, name: str) -> None:
        self.table = table
        self.name = name
        self.route: OpCache | None = None  # found at the first call, since a program uses few of the ops
        self._op: Any = None
        self._original: Callable[..., Any] = kernel_for(name, table.key) or self._no_kernel

    @never_compiled
    def run(self, *args: Any, **kwargs: Any) -> Any:
        if mode_depth():
            return self._run_under_modes(args, kwargs)
        route = self.route or self._prepare()
        if route is None or not route.clears_hooked(args, kwargs):
            if thread.moving_bytes:
                return self._kernel(*args, **kwargs)
            return self._handle(Call(self._op, args, kwargs))
        route.cleared = count = route.cleared + 1
        if not count & _TIDY_EVERY:
            self.table.tidy()
        try:
            if self._takes_numbers and (type(args[1]) in NUMBERS or type(args[0]) in NUMBERS):
                return self._kernel(*with_wrapped_numbers(self._op, args), **kwargs)
            return self._kernel(*args, **kwargs) if kwargs else self._kernel(*args)
        except Exception as error:
            return self._rescue(Call(self._op, args, kwargs), error)

    def _run_under_modes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # With a switched-off mode on the stack, torch sends every Python kernel's calls to the one registered last.
        # That is this hook, even once it is removed, so a Python original could never be reached.
        with modes_lifted():
            return self.run(*(args[1:] if args and isinstance(args[0], KeySet) else args), **kwargs)

    def _prepare(self) -> OpCache | None:
        if self._op is None:
            op = find_operator(self.name)
            self._kernel = partial(self._original, key_set(self.table.key))
            self._takes_numbers = op.takes_numbers and sum(not a.keyword_only for a in op.tensor_arguments) > 1
            self._op = op
        return self.table.route_for(self, self._op)

    def _handle(self, call: Call) -> Any:
        if (engine := self.table.engine_for(call)) is None:
            return self.native(call)
        route = engine.route(call.op)
        if route.plan.role is Role.ALLOCATION and prod(call.args[0]) > element_limit(engine.policy):
            self.table.distrust()  # now that so large a tensor exists, even trusted ops get a clear error
        return engine.handle(route, call, self)

    def _rescue(self, call: Call, error: Exception) -> Any:
        if KERNEL_WAS_REMOVED in str(error):
            return self._run_afresh(call)
        if (engine := self.table.engine_for(call)) is None:
            raise error
        return engine.rescue(engine.route(call.op), call, self, error)

    def _run_afresh(self, call: Call) -> Any:
        """The library that registered the original kernel is gone."""
        with self.table.changing(self.name):
            pass
        return call.run()

    def _no_kernel(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"Could not run '{self.name}' with arguments from the '{self.table.key}' backend.")

    def native(self, call: Call) -> Any:
        try:
            return self._kernel(*with_wrapped_numbers(call.op, call.args), **call.kwargs)
        except RuntimeError as error:
            if KERNEL_WAS_REMOVED not in str(error):
                raise
        return self._run_afresh(call)

    def opened(self, call: Call) -> Any:
        return call.op.composite_kernel(implicit=False)(*with_wrapped_numbers(call.op, call.args), **call.kwargs)

    def guarded(self, work: Callable[[], Any]) -> Any:
        return work()  # hooks see inner calls anyway
