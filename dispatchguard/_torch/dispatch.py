"""The dispatch mode stack and the thread-local state around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any, TypeVar, cast

from torch.utils._contextlib import context_decorator as context_decorator
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch import private
from dispatchguard._torch.operators import Operator

HigherOrderOperator = private("_ops.HigherOrderOperator")
ExcludeKeys = private("_C._ExcludeDispatchKeyGuard")
NoTorchFunction = private("_C.DisableTorchFunction")
_CallersKeys = private("_C._RestorePythonTLSSnapshot")
set_key_excluded = private("_C._dispatch_tls_set_dispatch_key_excluded")
mode_depth = private("_C._len_torch_dispatch_stack")
mode_at = private("_C._get_dispatch_stack_at")
push_mode = private("_C._push_on_torch_dispatch_stack")
_pop = private("_C._pop_torch_dispatch_stack")
lifts_only_cpu_tensors = private("_C._only_lift_cpu_tensors")
lift_only_cpu_tensors = private("_C._set_only_lift_cpu_tensors")
_included_keys = private("_C._dispatch_tls_local_include_set")
_excluded_keys = private("_C._dispatch_tls_local_exclude_set")
_ForceKeys = private("_C._ForceDispatchKeyGuard")
_graph_task_id = private("_C._current_graph_task_id")
current_autograd_node = private("_C._current_autograd_node")
tracing_state = private("_C._get_tracing_state")
_set_tracing_state = private("_C._set_tracing_state")
is_multithreading_enabled = private("_C._is_multithreading_enabled")
set_multithreading_enabled = private("_C._set_multithreading_enabled")
_infrastructure_mode = private("_C._get_dispatch_mode")
_FAKE = private("_C._TorchDispatchModeKey.FAKE")
dispatch_key_for_device = private("_C._dispatch_key_for_device")
_frames = private("_C._dynamo.eval_frame")

Key = private("_C.DispatchKey")
KeySet = private("_C.DispatchKeySet")


def key_set(*names: str) -> Any:
    keys = KeySet(Key.Undefined)
    for name in names:
        keys = keys.add(getattr(Key, name))
    return keys


NO_KEYS = key_set()
_AUTOCAST_KEYS = [name for name in dir(Key) if name.startswith("Autocast")]
AUTOCAST = key_set(*_AUTOCAST_KEYS)
AUTOGRAD = key_set("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
VERSION_COUNTING = key_set("ADInplaceOrView")
MODES = key_set("Python", "PythonTLSSnapshot")
ABOVE_KERNELS = AUTOCAST | AUTOGRAD | VERSION_COUNTING

TRACER = private("_C._dispatch_key_parse")("Tracer")
LAZY_BITS = (Key.Conjugate, Key.Negative, Key.ZeroTensor)

INDUCTOR_MODULES = "torch._inductor."  # how the names of its generated modules begin

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class QuietMode(TorchDispatchMode):
    """A mode that neither imports Dynamo nor stops torch.compile."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def never_compiled(function: F) -> F:
    """Tells Dynamo to leave this function, and all that it calls, alone. This costs nothing per call."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def keys_allowed(keys: Any) -> Any:
    """A context in which these dispatch keys are not excluded."""
    return _ForceKeys(_included_keys(), _excluded_keys() - keys)


def allowed_by_caller(keys: Any) -> Any:
    """Those of `keys` that were on where the op now in a mode's handler was called."""
    with _CallersKeys():
        return keys - _excluded_keys()


@cache
def keys_with_kernels(op: Operator) -> Any:
    """The autocast and version-counting keys that this op handles itself, and switches off for what it calls."""
    return key_set(*filter(op.has_kernel, (*_AUTOCAST_KEYS, "ADInplaceOrView")))


def mode_stack() -> list[Any]:
    """This thread's modes, bottom first."""
    return [mode_at(at) for at in range(mode_depth())]


def set_mode_stack(modes: Iterable[Any]) -> None:
    """One loop in C, which no signal handler can interrupt."""
    list(chain(map(_pop, [None] * mode_depth()), map(push_mode, modes)))


def run_under(mode: Any, work: Callable[[], T]) -> T:
    """Not `with mode`, whose Python code Ctrl-C could cut short, and which sets flags that all threads share."""
    try:
        push_mode(mode)
        return work()
    finally:
        _pop(None)


class modes_lifted:
    """Empties this thread's mode stack, and puts back what the list that it gives, bottom first, then holds."""

    def __enter__(self) -> list[Any]:
        self._modes = mode_stack()
        try:
            set_mode_stack(())
            return self._modes
        except BaseException:
            set_mode_stack(self._modes)
            raise

    def __exit__(self, *exception: object) -> None:
        set_mode_stack(self._modes)


def is_in_backward() -> bool:
    return _graph_task_id() != -1


def is_faking() -> bool:
    return _infrastructure_mode(_FAKE) is not None


def _switch_tracing(state: Any) -> None:
    was_excluded = _excluded_keys().has(TRACER)  # as it is in a mode's handler, and torch asserts that it is not
    set_key_excluded(TRACER, False)
    _set_tracing_state(state)
    set_key_excluded(TRACER, was_excluded)


def untraced(function: F) -> F:
    """Hides the function from torch.jit.trace, which records each size that is read and each op."""

    def run(*args: Any) -> Any:
        trace = tracing_state()
        try:
            if trace is not None:
                _switch_tracing(None)
            return function(*args)
        finally:
            if trace is not None:
                _switch_tracing(trace)
            del args  # an error among them may be the one that is raised, whose traceback holds this frame

    return cast(F, run)
