"""Random draws that stay inside their distribution's support. Each takes the device's own stream of numbers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.remedies.device.recipes import DECOMPOSE, FLOATS, Limits, as_dtype, require
from dispatchguard.remedies.raw_bytes import rounded

# What the last uniform number of 24 bits below 1 gives at rate 1. A lower floor would favour unlikely classes.
_LEAST_DRAW = 2.0**-24
_MAX_CLASSES = 1 << 24
_LARGEST = torch.finfo(torch.float32).max
_assert_async = torch.ops.aten._assert_async.msg


@DECOMPOSE.register(aten("exponential"))
def _exponential_above_zero(call: Call, limits: Limits) -> Tensor:
    require(call.op.packet == "aten.exponential_" and call["self"].dtype in FLOATS and 0 < call["lambd"] < math.inf)
    dtype = torch.finfo(call["self"].dtype)
    least_positive = dtype.smallest_normal * dtype.eps
    return call.run().clamp_min_(min(max(_LEAST_DRAW / call["lambd"], least_positive), dtype.max))


@DECOMPOSE.register(aten("uniform"))
def _uniform_below_its_bound(call: Call, limits: Limits) -> Tensor:
    """A draw that was rounded up to the upper bound becomes the lower one, as in CUDA's kernel."""
    drawn, low, high = call["self"], call["from"], call["to"]
    require(call.op.packet == "aten.uniform_" and drawn.dtype in FLOATS)
    require(low <= high and max(-low, high, high - low) <= torch.finfo(drawn.dtype).max)
    call.run()
    return drawn.masked_fill_(drawn >= rounded(high, drawn.dtype), low)


@DECOMPOSE.register(aten("multinomial"))
def _multinomial(call: Call, limits: Limits) -> Tensor:
    """The classes with the largest `weight / draw`, as in torch's own kernel, but with no draw of zero."""
    weights, count = call["self"], call["num_samples"]
    require(weights.dtype in FLOATS and weights.dim() in (1, 2) and (count == 1 or not call["replacement"]))
    require(0 < count <= weights.shape[-1] <= _MAX_CLASSES)
    weights = as_dtype(weights, torch.float32)
    is_valid = (weights.clamp(0, _LARGEST) == weights).all()
    _assert_async(is_valid, "probability tensor contains either `inf`, `nan` or element < 0")
    _assert_async(weights.any(-1).all(), "invalid multinomial distribution (sum of probabilities <= 0)")
    draws = torch.empty_like(weights).exponential_(generator=call["generator"]).clamp_min_(_LEAST_DRAW)
    scores = weights / draws
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
