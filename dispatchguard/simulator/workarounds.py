"""Where torch takes another path for a custom device than for MPS, these lead back to what a Mac does."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch import simulator as private
from dispatchguard._torch.dispatch import never_compiled


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias_i: Tensor | None = None, bias_h: Tensor | None = None
) -> tuple[Tensor, ...]:
    gates = _biased(from_input, bias_i) + _biased(from_hidden, bias_h)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, bias_i: Tensor | None = None, bias_h: Tensor | None = None
) -> tuple[Tensor, ...]:
    reset_i, update_i, new_i = _biased(from_input, bias_i).chunk(3, 1)
    reset_h, update_h, new_h = _biased(from_hidden, bias_h).chunk(3, 1)
    new = (new_i + (reset_i + reset_h).sigmoid() * new_h).tanh()
    return new + (update_i + update_h).sigmoid() * (hidden - new), new


# Registered above autograd too, which then differentiates the ops inside.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}


def with_float32_tolerances(packet: str) -> Callable[..., Tensor]:
    """An autograd kernel for `linalg_pinv` and its kin, whose tolerances torch holds in float64 except on MPS."""
    original = torch.library.get_kernel(private.find_op(f"{packet}.atol_rtol_tensor"), "AutogradPrivateUse1")

    def kernel(keys: Any, x: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
        dtype = torch.promote_types(x.dtype.to_real(), torch.float32)

        def as_tensor(value: Any) -> Tensor:
            return value if isinstance(value, Tensor) else x.new_full((), value, dtype=dtype)

        atol = as_tensor(0.0 if atol is None else atol)
        if rtol is None:
            inexact = x.is_floating_point() or x.is_complex()  # the op itself refuses the rest
            rtol = (atol <= 0) * as_tensor(torch.finfo(x.dtype).eps * max(x.shape[-2:], default=0) if inexact else 0.0)
        return original.call_boxed(keys, x, atol=atol, rtol=as_tensor(rtol), hermitian=hermitian)

    return kernel


def with_float32_statistics() -> Callable[..., Any]:
    """An autograd kernel for `_batch_norm_impl_index`, whose statistics of no input are float64 except on a GPU."""
    original = torch.library.get_kernel(private.find_op("_batch_norm_impl_index"), "AutogradPrivateUse1")

    @never_compiled
    def kernel(keys: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        if x.numel():
            return original.call_boxed(keys, x, weight, bias, *rest)
        result = x.clone() if weight is None else x * weight[0]
        mean, inverse_deviation = x.new_empty((2, *x.shape[1:2]), dtype=torch.float32)
        reserve = x.new_empty(0, dtype=torch.uint8)
        return result if bias is None else result + bias[0], mean, inverse_deviation, reserve, 0

    return kernel


def blocking_to_copy(tensor: Tensor, **options: Any) -> Tensor:
    """A non-blocking copy to the host asks for pinned memory, which a device written in Python cannot give."""
    return private.call_cpu_kernel(private.find_op("_to_copy"), tensor, **options | {"non_blocking": False})


_raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after a call into Python's API
_set_aside: deque[BaseException] = deque(maxlen=8)


def set_aside_pending_error() -> None:
    """Take the exception that this thread is unwinding with, if any, for `backward()` to raise.

    When a hook or a dispatch mode raises, the engine asks the device for its type from a C++ destructor, with the
    exception still pending. A Python call that returns in that state fails, and the process would abort.
    """
    try:
        _raise_pending()
    except BaseException as error:
        if _is_from_signal(error):
            raise
        _set_aside.append(error)


def _is_from_signal(error: BaseException) -> bool:
    """Whether it arose in the frame that caught it, or in a handler called from there, and so was not pending."""
    caught = error.__traceback__
    if caught is None or caught.tb_next is None:
        return isinstance(error, KeyboardInterrupt)
    return caught.tb_next.tb_frame.f_back is caught.tb_frame


def run_backward(wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        # Autograd has no thread for a device that came after its first pass. And one that still wants the GIL when
        # the interpreter ends aborts the process.
        with torch.autograd.set_multithreading_enabled(False):
            return wrapped(*args, **kwargs)
    except SystemError:  # the engine failed, and found no exception to show for it
        if not _set_aside:
            raise
    raise _set_aside.pop()
