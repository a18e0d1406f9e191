"""Right answers for the empty inputs on which the CPU kernel itself crashes or returns garbage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.call import Call

_NO_REDUCTION, _MEAN = 0, 1


def _batch_norm_backward(call: Call) -> tuple[Tensor | None, ...]:
    if call["input"].numel():
        return call.run()
    features, weight = call["input"], call["weight"]
    per_channel = (features if weight is None else weight).new_zeros(features.shape[1])
    grads = torch.zeros_like(features), per_channel, per_channel.clone()
    return tuple(grad if wanted else None for grad, wanted in zip(grads, call["output_mask"], strict=True))


def _multilabel_margin_loss(call: Call) -> tuple[Tensor, Tensor]:
    loss, is_target = call.run()  # its checks and shapes are right; it only leaves the loss unwritten
    if call["reduction"] != _NO_REDUCTION:
        loss = loss.new_full((), torch.nan if call["reduction"] == _MEAN else 0)
    return loss, is_target


REPAIRED: dict[str, Callable[[Call], Any]] = {
    "aten._pdist_backward.default": lambda call: torch.zeros_like(call["self"]),  # segfaults
    "aten.native_batch_norm_backward.default": _batch_norm_backward,  # divides by zero in eval mode
    "aten.multilabel_margin_loss_forward.default": _multilabel_margin_loss,
}
