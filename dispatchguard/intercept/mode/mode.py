"""The dispatch mode behind `guard()`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dispatchguard._torch import dispatch
from dispatchguard._torch.dispatch import mode_depth, never_compiled, pop_mode, push_mode, set_key_excluded
from dispatchguard._torch.operators import Operator, OpOverload, operator_of
from dispatchguard.intercept.engine import Engine
from dispatchguard.policy.ops.call import NUMBERS, Call, with_wrapped_numbers
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.screen import covers_inner_ops

# The route, unless the op is unguarded; how to run a cleared call; the keys to switch on.
_Entry = tuple[Any, Any, tuple[Any, ...]]
_NO_KEYWORDS: dict[str, Any] = {}
_RESTORABLE = dispatch.AUTOCAST | dispatch.VERSION_COUNTING


class _Thread(threading.local):
    enclosing_keys: Any = None  # which of _RESTORABLE are on inside the op that is being opened, if one is


_thread = _Thread()


class GuardMode(dispatch.QuietMode):
    supports_higher_order_operators = True

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.serve([engine])

    def serve(self, engines: list[Engine]) -> None:
        """Takes the engines of the enclosing blocks, outermost first."""
        self.engines, self.engine = engines, engines[-1]
        self._table: dict[int, _Entry] = {}  # by the overload's id

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        try:
            route, run, keys = self._table[id(func)]
        except KeyError:
            if not isinstance(func, OpOverload):
                return self._higher_order(func, args, kwargs or {})
            route, run, keys = self._learn(func)
        if route is None:
            try:
                return run(*args, **kwargs)
            except RuntimeError:
                if not args or type(args[0]) not in NUMBERS:
                    raise
            return Call(operator_of(func), args, kwargs).run()  # a view of a wrapped scalar, as in torch.jit.trace
        # This mode is the lowest of the user's, so what remains is a fake, functional or proxy mode: nothing will run.
        if mode_depth():
            return Call(route.plan.op, args, kwargs).run()
        if types:
            return NotImplemented  # the subclass unwraps itself with this mode on
        if route.clears(args, kwargs):
            route.cleared += 1
            for key in keys:
                set_key_excluded(key, False)
            try:
                return run(*args, **kwargs) if kwargs else run(*args)
            except Exception as error:
                return self.engine.rescue(route, Call(route.plan.op, args, kwargs), self, error)
        for key in dispatch.LAZY_BITS:
            set_key_excluded(key, False)
        return self.engine.handle(route, Call(route.plan.op, args, kwargs), self)

    def _learn(self, func: Any) -> _Entry:
        op, engine = operator_of(func), self.engine
        route = engine.route(op)
        role = route.plan.role
        run: Any = op.run if op.takes_numbers or role is Role.UNGUARDED else op.run_boxed
        if role is Role.UNGUARDED:
            entry: _Entry = None, run, ()
        elif role in (Role.COMPOSITE_EXPLICIT, Role.COMPOSITE_IMPLICIT):
            if not covers_inner_ops(engine.policy, op):
                run = self._through_native(op)
            elif role is Role.COMPOSITE_IMPLICIT and op.is_view:
                run = _as_tracked_view(run)
            entry = route, run, dispatch.LAZY_BITS
        else:
            entry = route, self._through_native(op) if op.writes_lists else run, _lazy_bits_for(op, role)
        self._table[id(func)] = entry
        return entry

    def _through_native(self, op: Operator) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.native(Call(op, args, kwargs))

    def native(self, call: Call) -> Any:
        role = self.engine.route(call.op).plan.role
        decomposes = role is Role.COMPOSITE_IMPLICIT
        if (decomposes or role is Role.COMPOSITE_EXPLICIT) and _needs_opening(call):
            return self.opened(call, decomposes)
        if not decomposes and not call.op.writes_lists:
            return call.run()
        with dispatch.keys_allowed(_keys_inside(call, decomposes)):
            return call.run()

    def opened(self, call: Call, decomposes: bool = False) -> Any:
        keys, kernel = _keys_inside(call, decomposes), call.op.composite_kernel(decomposes)
        args = with_wrapped_numbers(call.op, call.args)
        if keys is dispatch.NO_KEYS:
            return self.guarded(partial(kernel, *args, **call.kwargs))
        with dispatch.keys_allowed(keys):
            return self.guarded(partial(kernel, *args, **call.kwargs), keys)

    def guarded(self, work: Callable[[], Any], keys: Any = dispatch.NO_KEYS) -> Any:
        outer, depth = _thread.enclosing_keys, mode_depth()
        try:
            _thread.enclosing_keys = keys
            push_mode(self)
            return work()
        finally:
            _thread.enclosing_keys = outer
            if mode_depth() > depth:
                pop_mode()

    def _higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Such an op insists on an empty mode stack, so the guard goes inside the functions that it is given."""
        import wrapt

        def guarded(function: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return self.guarded(partial(function, *args, **kwargs), None)

        def wrap(value: Any) -> Any:
            is_function = callable(value) and not isinstance(value, OpOverload | dispatch.HigherOrderOperator | type)
            return wrapt.FunctionWrapper(value, guarded) if is_function else value

        return func(*(args if mode_depth() else map(wrap, args)), **kwargs)


def _needs_opening(call: Call) -> bool:
    may_use_device = call.op.takes_device
    for _, tensor in call.tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            return False  # such tensors have kernels of their own
        may_use_device = may_use_device or not tensor.is_cpu
    return may_use_device


def _lazy_bits_for(op: Operator, role: Role) -> tuple[Any, ...]:
    """A handler starts with these keys off, and a kernel that makes a conjugate or negative view would go wrong.

    Only copies are handed zero tensors, and an elementwise kernel takes no imaginary part of a conjugate.
    """
    if role is Role.ALLOCATION:
        return ()
    if role is not Role.KERNEL:
        return dispatch.LAZY_BITS
    return dispatch.LAZY_BITS[: 1 if "pointwise" in op.tags and not op.has_kernel("Negative") else 2]


def _as_tracked_view(run: Callable[..., Any]) -> Callable[..., Any]:
    def tracked(*args: Any, **kwargs: Any) -> Any:
        if _thread.enclosing_keys is None:
            set_key_excluded(dispatch.Key.ADInplaceOrView, False)  # so that the view shares its base's version counter
        return run(*args, **kwargs)

    return tracked


def _keys_inside(call: Call, decomposes: bool) -> Any:
    """A handler starts with autocast and version counting off. Which would be on inside this op, but for the mode?"""
    op = call.op
    if not decomposes:
        # A list op leaves it to the ops inside to bump its members' versions.
        return dispatch.VERSION_COUNTING if op.writes_lists else dispatch.NO_KEYS
    # Only under inference_mode, or inside another op, does such an op arrive whole.
    if (keys := _thread.enclosing_keys) is dispatch.NO_KEYS:
        return keys
    return (dispatch.allowed_by_caller(_RESTORABLE) if keys is None else keys) - dispatch.keys_with_kernels(op)
