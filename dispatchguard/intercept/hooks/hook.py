"""One Python function that stands in for one kernel."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from functools import cache, partial, reduce
from types import CodeType, FunctionType
from typing import Any, Protocol

from dispatchguard._torch.dispatch import KeySet, key_set, mode_depth, modes_lifted, never_compiled
from dispatchguard._torch.operators import Operator, find_operator, has_kernel, wrapped_nonzero, wrapped_number
from dispatchguard._torch.registration import KERNEL_WAS_REMOVED, kernel_for
from dispatchguard.intercept import threads
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.wrapped_numbers import TENSOR_OVERLOADS, call_tensor_overload
from dispatchguard.intercept.op_cache import Clearance, FastPath, key_of
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.ops.call import NUMBERS, Call, with_wrapped_numbers
from dispatchguard.policy.ops.roles import ALLOCATIONS
from dispatchguard.policy.ops.signatures import (
    EXACT,
    PLACES,
    SHAPE,
    Grain,
    compile_function,
    key_function,
    key_source,
)
from dispatchguard.remedies.substitution import holding_ctrl_c
from dispatchguard.report.costs import count_call

# A call that has been seen before runs these lines and no other Python.
_FAST_PATH = """def generated(*args, **kwargs):
    count_call()
    try:
        {}
        run = known(key) or by_class(key, args, kwargs)
        if type(run) is dict:
            run = run.get(metadata(args, kwargs))
    except Exception as error:
        raise_if_from_user(error)
        run = None
    if run is None or mode_depth() or not current.is_known:
        return handle(args, kwargs)
    try:
        return run(*args, **kwargs) if kwargs else run(*args)
    except Exception as error:
        return retry(args, kwargs, error)
"""
_BY_CLASS = " or by_class(key, args, kwargs)"
# A program uses few of the ops, so a hook gets its own code at its first call.
_FIRST_CALL = never_compiled(compile_function("def generated(*args, **kwargs): return handle(args, kwargs)", {}))
_kept_at_exit: list[Any] = []


@cache
def _fast_path_of(op: Operator, grain: Grain) -> tuple[CodeType, dict[str, Any]]:
    statements, names = key_source(op, grain)
    source = _FAST_PATH.format("\n        ".join(statements))
    function = never_compiled(compile_function(source.replace(_BY_CLASS, "") if grain is PLACES else source, {}))
    helpers = {"metadata": key_function(op, EXACT), "mode_depth": mode_depth, "raise_if_from_user": raise_if_from_user}
    return function.__code__, names | helpers | {"current": threads.current, "count_call": count_call}


def _counted(run: Callable[..., Any], count: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: count() or run(*args, **kwargs)


def _whole(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return holding_ctrl_c(partial(kernel, *args, **kwargs))


def _has_lost_kernel(error: Exception) -> bool:
    """Whether a hook's own original is gone, and not one that a kernel written in Python holds."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return KERNEL_WAS_REMOVED in str(error) and all(file == __file__ or file.endswith("generated") for file in files)


class Table(Protocol):
    """What a hook needs of the table that holds it."""

    def note_call(self, call: Call) -> None:
        """Is told of each call that the fast path does not know."""

    def engines_behind(self, hook: Hook) -> list[Engine]:
        """The engines that must all clear a call before it takes the fast path."""

    def engine_for(self, call: Call) -> Engine | None:
        """The engine that is to handle the call, or None if the call is left to torch."""

    def count_call(self, hook: Hook) -> Callable[[], None] | None:
        """For a hook that may be taken out once things are quiet: what its fast path must call."""

    def may_settle(self, name: str) -> bool:
        """Whether the op is trusted, and so loses its hook or its signatures once things are quiet."""

    def hook_in(self, name: str) -> Hook | None:
        """That op's hook, ready to be called, if it is in."""

    def refresh(self, name: str) -> None: ...


class Hook:
    """Stands in for one kernel: runs a call that its fast path knows, and hands any other to an engine.

    It is safe to call at any time, since a thread may be on its way in when the hook is taken out.
    """

    def __init__(self, table: Table, name: str, dispatch_key: str) -> None:
        self.name, self.key = name, dispatch_key
        self.fast_path = FastPath()
        self.function = FunctionType(_FIRST_CALL.__code__, {"handle": self._handle}, name)
        self.op: Any = None
        self.is_settled = False
        self._table = table
        # A dense op's composite kernel would make its result in the layout of a compressed operand, as in `addmm`.
        is_missing = dispatch_key.startswith("SparseCsr") and not has_kernel(name, dispatch_key)
        self._original: Callable[..., Any] = (not is_missing and kernel_for(name, dispatch_key)) or self._no_kernel

    def prepare(self) -> None:
        op = find_operator(self.name)
        is_rewritten = self.name in TENSOR_OVERLOADS and op.has_kernel(self.key) and self.key != "PrivateUse1"
        self.kernel: Callable[..., Any] = (
            partial(call_tensor_overload, self.name) if is_rewritten else partial(self._original, key_set(self.key))
        )
        is_nested = self.name == "aten::convolution" and self.key == "MPS" and not op.has_kernel(self.key)
        if is_nested and (inner := self._table.hook_in("aten::_convolution")):
            # That hook is for traced graphs, and need not judge this call again. The four flags are cuDNN's.
            self.kernel = lambda *args: inner.kernel(*args, False, False, False, False)
        if op.writes_lists and not op.has_kernel(self.key):  # it runs member by member
            self.kernel = partial(_whole, self.kernel)
        code, names = _fast_path_of(op, SHAPE)
        path = self.fast_path
        self.function.__globals__.update(names, known=path.get, by_class=path.by_class, retry=self._retry)
        self.op, self.function.__code__ = op, code

    def settle(self, is_settled: bool) -> None:
        """Switches to a cheaper key of flags and `is_cpu`, or back. The first miss switches back."""
        if self.op is not None:
            self.is_settled = is_settled
            self.function.__code__ = _fast_path_of(self.op, PLACES if is_settled else SHAPE)[0]

    def _handle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_settled:
            self.settle(False)
        result = self._slow_path(args, kwargs)
        if sys.is_finalizing():
            # Torch no longer ties a Python object to its tensor then, and asserts if one dies ahead of the other.
            _kept_at_exit.append((args, kwargs, result))
        return result

    def _slow_path(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.op is None:
            self.prepare()
        if mode_depth():
            # With a switched-off mode on the stack, torch sends every Python kernel's calls to the one registered last.
            # That is this hook, even once it is removed, so a Python original could never be reached.
            with modes_lifted():
                return self.function(*(args[1:] if args and isinstance(args[0], KeySet) else args), **kwargs)
        if thread.own_work().is_unguarded and self.op.packet not in ALLOCATIONS:
            return self.redispatch(Call(self.op, args, kwargs))
        call = Call(self.op, args, kwargs).readable()
        self._table.note_call(call)
        return self._judge(call)

    def _judge(self, call: Call) -> Any:
        engine = self._table.engine_for(call)
        return self.run_cleared(call, None, None) if engine is None else engine.handle(call, self)

    def run_cleared(self, call: Call, engine: Engine | None, clearance: Clearance | None) -> Any:
        engines = self._table.engines_behind(self)
        clearances = [clearance if each is engine else each.clearance(call, self) for each in engines]
        if engines and None not in clearances:
            for each in engines:
                each.caches[call.op].lend_to(self.fast_path)
            run = self._runner(call)
            if self._table.may_settle(self.name) and not any(tensor.is_cpu for _, tensor in call.tensors):
                self.fast_path.add(key_of(call, PLACES), run)
            if (count := self._table.count_call(self)) is not None:
                run = _counted(run, count)
            self.fast_path.admit(call, reduce(Clearance.meet, filter(None, clearances)), run)
        return self.redispatch(call) if engine is None else engine.run_on_device(call, self)

    def _runner(self, call: Call) -> Callable[..., Any]:
        op, kernel = self.op, self.kernel

        def with_second_wrapped(first: Any, number: Any, **kwargs: Any) -> Any:  # as in `x * 2`
            return kernel(first, wrapped_nonzero(number) if number else wrapped_number(number), **kwargs)

        def with_any_wrapped(*args: Any, **kwargs: Any) -> Any:
            return kernel(*with_wrapped_numbers(op, args), **kwargs)

        numbers = [each.position for each in op.tensor_arguments if type(call[each.name]) in NUMBERS]
        is_binary = numbers == [1] and sum(not each.keyword_only for each in op.arguments.values()) == 2
        return with_second_wrapped if is_binary else with_any_wrapped if numbers else kernel

    def _retry(self, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        call = Call(self.op, args, kwargs).readable()
        if _has_lost_kernel(error):
            return self._run_afresh(call)
        try:
            if (engine := self._table.engine_for(call)) is None:
                raise error
            return engine.retry_on_cpu(call, self, error)
        finally:
            del error  # its traceback may hold this frame, and that cycle would keep the user's tensors alive

    def _run_afresh(self, call: Call) -> Any:
        """The library that registered the original kernel is gone."""
        self._table.refresh(self.name)
        return call.run()

    def _no_kernel(self, *args: Any, **kwargs: Any) -> Any:
        backend = self.key.replace("PrivateUse1", "MPS")  # as the simulator calls itself
        raise NotImplementedError(f"Could not run '{self.name}' with arguments from the '{backend}' backend.")

    def redispatch(self, call: Call) -> Any:
        try:
            return self.kernel(*with_wrapped_numbers(call.op, call.args), **call.kwargs)
        except RuntimeError as error:
            if not _has_lost_kernel(error):
                raise
        return self._run_afresh(call)

    def run_decomposed(self, call: Call) -> Any:
        return call.op.composite_kernel(implicit=False)(*with_wrapped_numbers(call.op, call.args), **call.kwargs)

    def run_guarded(self, work: Callable[[], Any]) -> Any:
        return work()  # hooks see inner calls anyway
