"""The dispatch mode behind `guard()`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from dispatchguard._torch import dispatch
from dispatchguard._torch.dispatch import mode_depth, never_compiled, run_under, set_key_excluded
from dispatchguard._torch.operators import Operator, OpOverload, operator_of
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.op_cache import Clearance
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.composites import repeats_its_inner_calls
from dispatchguard.policy.decide import involves_device
from dispatchguard.policy.ops.call import NUMBERS, Call, with_wrapped_numbers
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.signatures import EXACT, SHAPE, KeyFunction, key_function
from dispatchguard.remedies.substitution import holding_ctrl_c
from dispatchguard.report.costs import count_call

_NO_KEYWORDS: dict[str, Any] = {}
_RESTORABLE = dispatch.AUTOCAST | dispatch.VERSION_COUNTING
_COMPOSITES = (Role.COMPOSITE_EXPLICIT, Role.COMPOSITE_IMPLICIT)
_REDISPATCH: Any = object()  # on the fast path, in place of a function: the call needs `GuardMode.redispatch`


class _Entry(NamedTuple):
    run: Callable[..., Any]
    shape: KeyFunction | None = None  # None: the op is unguarded
    metadata: Any = None
    path: Any = None  # the op's FastPath
    keys: tuple[Any, ...] = ()  # to switch on


class GuardMode(dispatch.QuietMode):
    """The dispatch mode of `guard()`: runs a call that its fast path knows, and hands any other to the engine.

    A mode is used since it covers one block on one thread, and ends with the block.
    """

    supports_higher_order_operators = True
    choose_engine: Callable[[], Engine] | None = None  # asked at each op while a block can be suspended

    def serve(self, engine: Engine) -> None:
        self.engine, self._entries = engine, engine.caches.mode_entries

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        count_call()
        if self.choose_engine is not None:
            self.serve(self.choose_engine())
        try:
            run, shape, metadata, path, keys = self._entries[id(func)]
        except KeyError:
            if not isinstance(func, OpOverload):
                return self._higher_order(func, args, kwargs or {})
            run, shape, metadata, path, keys = self._entry_for(operator_of(func))
        if shape is None:
            try:
                return run(*args, **kwargs)
            except RuntimeError:
                if not args or type(args[0]) not in NUMBERS:
                    raise
            return Call(operator_of(func), args, kwargs).run()  # a view of a wrapped scalar, as in torch.jit.trace
        if mode_depth():
            return self._pass_down(Call(operator_of(func), args, kwargs), types)
        if types:
            return NotImplemented  # the subclass unwraps itself with this mode on
        try:
            run = path.get(key := shape(args, kwargs)) or path.by_class(key, args, kwargs)
            if type(run) is dict:
                run = run.get(metadata(args, kwargs))
        except Exception as error:
            raise_if_from_user(error)
            run = None
        if run is None:
            for key in dispatch.LAZY_BITS:
                set_key_excluded(key, False)
            return self.engine.handle(Call(operator_of(func), args, kwargs).readable(), self)
        for key in keys:
            set_key_excluded(key, False)
        try:
            if run is _REDISPATCH:
                return self.redispatch(Call(operator_of(func), args, kwargs))
            return run(*args, **kwargs) if kwargs else run(*args)
        except Exception as error:
            return self.engine.retry_on_cpu(Call(operator_of(func), args, kwargs).readable(), self, error)

    def _entry_for(self, op: Operator) -> _Entry:
        cache = self.engine.caches[op]
        if (role := cache.rules.role) is Role.UNGUARDED:
            entry = _Entry(op.run)
        else:
            run = op.run if op.takes_numbers else op.run_boxed
            run = _as_tracked_view(run) if role is Role.COMPOSITE_IMPLICIT and op.is_view else run
            functions = key_function(op, SHAPE), key_function(op, EXACT)
            entry = _Entry(run, *functions, cache.mode_path, _lazy_bits_for(op, role))
        self._entries[id(op.overload)] = entry
        return entry

    def _pass_down(self, call: Call, types: Any) -> Any:
        """This mode is the lowest of the user's, so what remains is a fake, functional or proxy mode."""
        with dispatch.NoTorchFunction():
            if not types and not dispatch.is_faking() and involves_device(self.engine.policy, call):
                self.engine.track(self.engine.policy, None)  # make_fx runs real tensors, and only hooks are below it
        return call.run()

    def run_cleared(self, call: Call, engine: Engine, clearance: Clearance | None) -> Any:
        if clearance is None:
            return engine.run_on_device(call, self)
        op, cache = call.op, engine.caches[call.op]
        run = (self._entries.get(id(op.overload)) or self._entry_for(op)).run
        if cache.rules.role not in _COMPOSITES:
            needs_redispatch = op.writes_lists or (not op.takes_numbers and _has_numbers(call))
        elif repeats_its_inner_calls(op) and _may_use_device(call) and not _has_numbers(call):
            # If every call inside is cleared, then they will be for the same metadata again.
            watch = thread.watch()
            result = engine.run_on_device(call, self)
            if not watch.saw():
                cache.mode_path.admit(call, clearance._replace(is_exact=True), run)
            return result
        else:
            needs_redispatch = not repeats_its_inner_calls(op) or _may_use_device(call) or _has_numbers(call)
        cache.mode_path.admit(call, clearance, _REDISPATCH if needs_redispatch else run)
        return engine.run_on_device(call, self)

    def redispatch(self, call: Call) -> Any:
        role = self.engine.caches[call.op].rules.role
        is_implicit = role is Role.COMPOSITE_IMPLICIT
        if role in _COMPOSITES and _may_use_device(call):
            if call.op.writes_lists:  # member by member
                return holding_ctrl_c(partial(self.run_decomposed, call, is_implicit))
            return self.run_decomposed(call, is_implicit)
        if not is_implicit and not call.op.writes_lists:
            return call.run()
        with dispatch.keys_allowed(_keys_inside(call, is_implicit)):
            return call.run()

    def run_decomposed(self, call: Call, is_implicit: bool = False) -> Any:
        keys, kernel = _keys_inside(call, is_implicit), call.op.composite_kernel(is_implicit)
        args = with_wrapped_numbers(call.op, call.args)
        if keys is dispatch.NO_KEYS:
            return self.run_guarded(partial(kernel, *args, **call.kwargs))
        with dispatch.keys_allowed(keys):
            return self.run_guarded(partial(kernel, *args, **call.kwargs), keys)

    def run_guarded(self, work: Callable[[], Any], keys: Any = dispatch.NO_KEYS) -> Any:
        outer = thread.enclosing_keys
        try:
            thread.enclosing_keys = keys
            return run_under(self, work)
        finally:
            thread.enclosing_keys = outer

    def _higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Such an op insists on an empty mode stack, so the guard goes inside the functions that it is given."""
        import wrapt

        def guarded(function: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return self.run_guarded(partial(function, *args, **kwargs), None)

        def wrap(value: Any) -> Any:
            is_function = callable(value) and not isinstance(value, OpOverload | dispatch.HigherOrderOperator | type)
            return wrapt.FunctionWrapper(value, guarded) if is_function else value

        return func(*(args if mode_depth() else map(wrap, args)), **kwargs)


def _has_numbers(call: Call) -> bool:
    return any(type(call[argument.name]) in NUMBERS for argument in call.op.tensor_arguments)


def _may_use_device(call: Call) -> bool:
    may_use_device = call.op.takes_device
    with dispatch.NoTorchFunction():
        for _, tensor in call.tensors:
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
                return False  # such tensors have kernels of their own
            may_use_device = may_use_device or not tensor.is_cpu
    return may_use_device


def _lazy_bits_for(op: Operator, role: Role) -> tuple[Any, ...]:
    """A handler starts with these keys off, and a kernel that makes a conjugate or negative view would go wrong.

    Torch's ZeroTensor fallback passes a zero tensor on to `copy_` and `clone` alone, and no pointwise kernel calls
    `imag`, which is what makes a negative view.
    """
    if role is Role.ALLOCATION:
        return ()
    if role is not Role.KERNEL:
        return dispatch.LAZY_BITS
    return dispatch.LAZY_BITS[: 1 if "pointwise" in op.tags and not op.has_kernel("Negative") else 2]


def _as_tracked_view(run: Callable[..., Any]) -> Callable[..., Any]:
    def tracked(*args: Any, **kwargs: Any) -> Any:
        if thread.enclosing_keys is None:
            set_key_excluded(dispatch.Key.ADInplaceOrView, False)  # so that the view shares its base's version counter
        return run(*args, **kwargs)

    return tracked


def _keys_inside(call: Call, is_implicit: bool) -> Any:
    """A handler starts with autocast and version counting off. Which would be on inside this op, but for the mode?"""
    op = call.op
    if not is_implicit:
        # A list op leaves it to the ops inside to bump its members' versions.
        return dispatch.VERSION_COUNTING if op.writes_lists else dispatch.NO_KEYS
    # Only under inference_mode, or inside another op, does such an op arrive whole.
    if (keys := thread.enclosing_keys) is dispatch.NO_KEYS:
        return keys
    return (dispatch.allowed_by_caller(_RESTORABLE) if keys is None else keys) - dispatch.keys_with_kernels(op)
