"""Mends what goes wrong above the device's kernels, where neither interceptor can see it."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch import checkpoint, patching, tracer
from dispatchguard._torch.dispatch import never_compiled
from dispatchguard._torch.operators import IMPLICIT, find_operator
from dispatchguard._torch.registration import Registration, kernel_for
from dispatchguard.intercept import active
from dispatchguard.intercept.mode import scope


@cache
def install(dispatch_key: str | None) -> list[Registration]:
    """Stays for good, and changes no op while nothing is guarded."""
    checkpoint.restore_random_state()
    _ops_that_the_tracer_does_not_record()
    svd = find_operator("aten::linalg_svd")
    is_hand_registered = dispatch_key is not None and svd.has_kernel(dispatch_key)
    return [_ctc_loss_with_cpu_lengths(), *([_svd_above_autograd(dispatch_key)] if is_hand_registered else [])]


@cache
def _ops_that_the_tracer_does_not_record() -> object:
    return tracer.open_unrecorded_ops(active.may_meet_calls)


@cache
def _ctc_loss_with_cpu_lengths() -> Registration:
    original: Any = kernel_for("aten::ctc_loss.Tensor", "CPU")

    @never_compiled
    def ctc_loss(keys: Any, log_probs: Tensor, targets: Tensor, inputs: Tensor, lengths: Tensor, *rest: Any) -> Any:
        lengths = lengths.to(log_probs.device) if scope.innermost() else lengths  # the loss is divided by them
        return original(keys, log_probs, targets, inputs, lengths, *rest)

    return patching.override_kernel("aten::ctc_loss.Tensor", IMPLICIT, ctc_loss)


def _svd_above_autograd(dispatch_key: str | None) -> Registration:
    key = f"Autograd{dispatch_key}"
    original: Any = kernel_for("aten::linalg_svd", key)
    composite = find_operator("aten::linalg_svd").composite_kernel(implicit=True)

    @never_compiled
    def linalg_svd(keys: Any, matrix: Tensor, *args: Any, **kwargs: Any) -> Any:
        if active.is_watching() and torch.is_grad_enabled():
            return composite(matrix, *args, **kwargs)
        return original(keys, matrix, *args, **kwargs)

    return patching.override_kernel("aten::linalg_svd", key, linalg_svd)
