"""Right answers for the empty inputs on which the CPU kernel itself crashes or returns garbage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.call import Call, tensors_in

_NO_REDUCTION, _MEAN = 0, 1


def _batch_norm_backward(call: Call) -> tuple[Tensor | None, ...]:
    if call["input"].numel():
        return call.run()
    features, weight = call["input"], call["weight"]
    per_channel = (features if weight is None else weight).new_zeros(features.shape[1])
    grads = torch.zeros_like(features), per_channel, per_channel.clone()
    return tuple(grad if wanted else None for grad, wanted in zip(grads, call["output_mask"], strict=True))


def _margin_loss(call: Call) -> Any:
    result = call.run()  # its checks and shapes are right; it only leaves the loss unwritten
    if call["reduction"] != _NO_REDUCTION:
        next(tensors_in(result)).fill_(torch.nan if call["reduction"] == _MEAN else 0)
    return result


REPAIRED: dict[str, Callable[[Call], Any]] = {
    "aten._pdist_backward.default": lambda call: torch.zeros_like(call["self"]),  # segfaults
    "aten.native_batch_norm_backward.default": _batch_norm_backward,  # divides by zero in eval mode
    "aten.multilabel_margin_loss_forward.default": _margin_loss,
    "aten.multi_margin_loss.default": _margin_loss,
}
