"""One Python function that stands in for one kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, Protocol

from dispatchguard._torch.dispatch import KeySet, key_set, mode_depth, modes_lifted, never_compiled
from dispatchguard._torch.operators import Operator, find_operator, wrapped_number
from dispatchguard._torch.registration import KERNEL_WAS_REMOVED, kernel_for
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.wrapped_numbers import TENSOR_OVERLOADS, call_tensor_overload
from dispatchguard.intercept.op_cache import FastPath, key_of
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.ops.call import NUMBERS, Call, with_wrapped_numbers
from dispatchguard.policy.ops.roles import ALLOCATIONS
from dispatchguard.policy.ops.signatures import EXACT, SIGNATURE, compile_function, key_function, key_source

# A call that has been seen before runs these lines and no other Python.
_FAST_PATH = """def generated(*args, **kwargs):
    try:
        {}
        run = known(key)
        if type(run) is dict:
            run = run.get(metadata(args, kwargs))
    except Exception as error:
        raise_if_from_user(error)
        run = None
    if run is None or mode_depth():
        return handle(args, kwargs)
    try:
        return run(*args, **kwargs) if kwargs else run(*args)
    except Exception as error:
        return retry(args, kwargs, error)
"""
# A program uses few of the ops, so a hook gets its own code at its first call.
_FIRST_CALL = never_compiled(compile_function("def generated(*args, **kwargs): return handle(args, kwargs)", {}))


@cache
def _fast_path_of(op: Operator) -> tuple[CodeType, dict[str, Any]]:
    statements, names = key_source(op, SIGNATURE)
    function = never_compiled(compile_function(_FAST_PATH.format("\n        ".join(statements)), {}))
    helpers = {"metadata": key_function(op, EXACT), "mode_depth": mode_depth, "raise_if_from_user": raise_if_from_user}
    return function.__code__, names | helpers


class Table(Protocol):
    """What a hook needs of the table that holds it."""

    process_engine: Engine | None

    def engines_for(self, hook: Hook, call: Call) -> list[Engine]:
        """All that must agree before calls like this one take the fast path."""

    def engine_for(self, call: Call) -> Engine | None:
        """The one that handles it."""

    def count_call(self, hook: Hook) -> Callable[[], None] | None:
        """For a hook that may be taken out once things are quiet: what its fast path must call."""

    def note_unclear(self, hook: Hook, engine: Engine, call: Call) -> None: ...

    def refresh(self, name: str) -> None: ...


class Hook:
    """Safe to call at any time: a thread may be on its way in when the hook is taken out."""

    def __init__(self, table: Table, name: str, dispatch_key: str) -> None:
        self.name = name
        self.fast_path = FastPath()
        self.function = FunctionType(_FIRST_CALL.__code__, {"handle": self._handle}, name)
        self.op: Any = None
        self._table, self._key = table, dispatch_key
        self._original: Callable[..., Any] = kernel_for(name, dispatch_key) or self._no_kernel

    def _prepare(self) -> None:
        op = find_operator(self.name)
        is_rewritten = self.name in TENSOR_OVERLOADS and op.has_kernel(self._key) and self._key == "MPS"
        self._kernel = (
            partial(call_tensor_overload, self.name) if is_rewritten else partial(self._original, key_set(self._key))
        )
        code, names = _fast_path_of(op)
        self.function.__globals__.update(names, known=self.fast_path.get, retry=self._retry)
        self.op, self.function.__code__ = op, code

    def _handle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.op is None:
            self._prepare()
        if mode_depth():
            # With a switched-off mode on the stack, torch sends every Python kernel's calls to the one registered last.
            # That is this hook, even once it is removed, so a Python original could never be reached.
            with modes_lifted():
                return self.function(*(args[1:] if args and isinstance(args[0], KeySet) else args), **kwargs)
        if thread.own_work().is_unguarded and self.op.packet not in ALLOCATIONS:
            return self.redispatch(Call(self.op, args, kwargs))
        call = Call(self.op, args, kwargs).readable()
        is_clear = self._learn(call)
        if (engine := self._table.engine_for(call)) is None:
            return self.redispatch(call)
        if is_clear and engine is self._table.process_engine:
            return engine.run_on_device(call, self)
        self._table.note_unclear(self, engine, call)
        return engine.handle(call, self)

    def _learn(self, call: Call) -> bool:
        """Puts calls like this one on the fast path, if they need nothing."""
        engines, grains = self._table.engines_for(self, call), set()
        for engine in engines:
            if (grain := engine.clearance(call)) is None:
                return False
            engine.caches[call.op].lend_to(self.fast_path)
            grains.add(grain)
        if EXACT in grains:
            self.fast_path.add_exact(key_of(call, SIGNATURE), key_of(call, EXACT), self._runner(call))
        elif grains:
            self.fast_path.add(key_of(call, SIGNATURE), self._runner(call))
        return bool(grains)

    def _runner(self, call: Call) -> Callable[..., Any]:
        op, kernel, count = self.op, self._kernel, self._table.count_call(self)
        numbers = [each.position for each in op.tensor_arguments if type(call[each.name]) in NUMBERS]
        run: Callable[..., Any] = kernel
        if numbers == [1]:  # as in `x * 2`
            run = lambda first, number, *rest, **kwargs: kernel(first, wrapped_number(number), *rest, **kwargs)  # noqa: E731
        elif numbers:
            run = lambda *args, **kwargs: kernel(*with_wrapped_numbers(op, args), **kwargs)  # noqa: E731
        return run if count is None else lambda *args, **kwargs: count() or run(*args, **kwargs)

    def _retry(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        call = Call(self.op, args, kwargs)
        if KERNEL_WAS_REMOVED in str(error):
            return self._run_afresh(call)
        if (engine := self._table.engine_for(call)) is None:
            raise error
        return engine.retry_on_cpu(call, self, error)

    def _run_afresh(self, call: Call) -> Any:
        """The library that registered the original kernel is gone."""
        self._table.refresh(self.name)
        return call.run()

    def _no_kernel(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"Could not run '{self.name}' with arguments from the '{self._key}' backend.")

    def redispatch(self, call: Call) -> Any:
        try:
            return self._kernel(*with_wrapped_numbers(call.op, call.args), **call.kwargs)
        except RuntimeError as error:
            if KERNEL_WAS_REMOVED not in str(error):
                raise
        return self._run_afresh(call)

    def run_decomposed(self, call: Call) -> Any:
        return call.op.composite_kernel(implicit=False)(*with_wrapped_numbers(call.op, call.args), **call.kwargs)

    def run_guarded(self, work: Callable[[], Any]) -> Any:
        return work()  # hooks see inner calls anyway
