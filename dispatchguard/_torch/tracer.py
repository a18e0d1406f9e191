"""Keeps the ops in a torch.jit.trace that the tracer records only through the ops inside them.

A dispatch mode hides those inner ops from the tracer, and so does a remedy. The result would be traced as a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from dispatchguard._torch import dispatch, private
from dispatchguard._torch.operators import IMPLICIT, Operator, overloads_of
from dispatchguard._torch.registration import overriding_quietly

# `DONT_RECORD_TRACE` in torch's gen_trace_type.py.
_UNRECORDED = (
    "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
).split()


class _AsConvolution(dispatch.QuietMode):
    """Below the tracer, turns the op that it recorded back into the one that rules name."""

    @dispatch.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is private("ops.aten._convolution").default:
            return torch.ops.aten.convolution.default(*args[:9])
        return func(*args, **kwargs or {})


def _opened_at_the_tracer(op: Operator, is_guarded: Callable[[], bool]) -> Callable[..., Any]:
    original = private("_C._dispatch_get_computed_kernel_for_dispatch_key")(op.qualified_name, dispatch.TRACER)
    composite = op.composite_kernel(is_implicit := op.has_kernel(IMPLICIT))

    @dispatch.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if dispatch.tracing_state() is None or not is_guarded():
            return original.call_boxed(keys, *args, **kwargs)
        work = partial(composite, *args, **kwargs)
        return work() if is_implicit else dispatch.run_under(_AsConvolution(), work)

    return kernel


def open_unrecorded_ops(is_guarded: Callable[[], bool]) -> Any:
    """Has the tracer's own kernel run their insides, above any mode or hook. It lasts while the result is held."""
    library = private("_C._dispatch_library")("IMPL", "aten", "")
    ops = (op for name in _UNRECORDED for op in overloads_of(getattr(torch.ops.aten, name)) if not op.written)
    with overriding_quietly():
        for op in ops:
            name = op.qualified_name.removeprefix("aten::")
            library.impl(name, dispatch.TRACER, _opened_at_the_tracer(op, is_guarded), True)
    return library
