"""Where right kernels differ from the CPU's: over infinities, NaN and subnormal numbers."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import is_overwritten
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.verification.proof import NOT_DATA
from dispatchguard.verification.tolerances import is_inexact, only_selects, widened

_NEAR_OVERFLOW = 8  # a partial sum can be so many times its total


def overflowing(call: Call, actual: Tensor, expected: Tensor, has_infinite_operand: Callable[[], bool]) -> Tensor:
    """The elements where a NaN or an infinity is no fault, as in a step that GradScaler skips."""
    largest, actual, expected = torch.finfo(actual.dtype).max, widened(actual), widened(expected)
    either, both = ~(actual.isfinite() & expected.isfinite()), ~(actual.isfinite() | expected.isfinite())
    if only_selects(call):
        return torch.zeros_like(both)
    if is_elementwise(call.op):
        is_on_the_edge = (torch.minimum(expected.abs(), actual.abs()) > 0.9 * largest) & ~(actual + expected).isnan()
        return (either & is_on_the_edge) | ((either if "backward" in call.op.packet else both) & has_infinite_operand())
    return either & (bool((expected.abs() > largest / _NEAR_OVERFLOW).any()) or has_infinite_operand())


def has_non_finite_operand(call: Call) -> bool:
    """A score of minus infinity is no accident, and every softmax must take it."""
    takes_masks = "softmax" in call.op.packet and "backward" not in call.op.packet
    for argument, tensor in call.tensors:
        if is_inexact(tensor.dtype) and argument.name not in NOT_DATA and not is_overwritten(call, argument):
            values = widened(tensor.cpu())
            if not (values.isfinite() | (values == -torch.inf) & takes_masks).all():
                return True
    return False


def without_subnormals(call: Call) -> Call | None:
    """None where the call has none."""
    flushed = []

    def flush(_: object, tensor: Tensor) -> Tensor:
        if tensor.dtype not in (torch.float32, torch.bfloat16):
            return tensor
        is_subnormal = (tensor.abs() < torch.finfo(tensor.dtype).tiny) & (tensor != 0)
        flushed.append(bool(is_subnormal.any()))
        return tensor * ~is_subnormal if flushed[-1] else tensor

    changed = call.map_tensors(flush)
    return changed if any(flushed) else None
