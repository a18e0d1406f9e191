"""Attention in forms that Metal's kernels get right. In chunks it returns no weights, like Metal's fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.shapes import attention_scores
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS
from dispatchguard.remedies.device.contiguous import run_packed
from dispatchguard.remedies.device.layout import packed
from dispatchguard.remedies.device.recipes import CHUNK, DECOMPOSE, Limits, require
from dispatchguard.remedies.device.slicing import chunk_ranges, filled, in_slices, most_elements

_ATTENTION = aten("_scaled_dot_product_attention_math_for_mps")
# A whole causal mask for 32,768 tokens would take gigabytes, where the fused kernels need none.
_MAX_MASK = 1 << 24


@CHUNK.register(_ATTENTION)
def _attention_in_chunks(call: Call, limits: Limits) -> Any:
    def attend(piece: Call) -> tuple[Tensor, Tensor]:
        return piece.run()[0], piece["query"].new_empty(0)

    most = most_elements(call, limits)
    if not call["is_causal"] or attention_scores(call) <= most:
        return in_slices(call, limits, attend)
    return _with_causal_mask(call, most, partial(in_slices, limits=limits._replace(may_stay_whole=True), run=attend))


@DECOMPOSE.register(_ATTENTION)
def _plain_attention(call: Call, limits: Limits) -> Any:
    """Spells out the causal mask, and gives every operand one head size."""
    if call["dropout_p"]:
        return MPS_ONLY_CPU_KERNELS[call.op.packet](call)  # torch's own composite, which suits any device
    head, value_head = call["query"].shape[-1], call["value"].shape[-1]
    if value_head < head:
        call = call.replace(value=pad(call["value"], (0, head - value_head)))
    elif value_head > head:  # zeros add nothing to the scores, but would change the default scale
        scale = head**-0.5 if call["scale"] is None else call["scale"]
        zeros = (0, value_head - head)
        call = call.replace(query=pad(call["query"], zeros), key=pad(call["key"], zeros), scale=scale)
    result, weights = _with_causal_mask(call, limits.max_elements, Call.run) if call["is_causal"] else call.run()
    return packed(result.narrow(-1, 0, value_head)) if value_head < head else result, weights


def _with_causal_mask(call: Call, most: int, attend: Callable[[Call], Any]) -> Any:
    require(call["attn_mask"] is None and call["dropout_mask"] is None)
    query, key, value, most = call["query"], call["key"], call["value"], min(most, _MAX_MASK)
    queries, keys, call = query.shape[-2], key.shape[-2], call.replace(is_causal=False)
    if queries * keys <= most:
        return attend(call.replace(attn_mask=_causal_mask(query, 0, queries, keys)))
    require(value.shape[-2] == keys)

    def part(start: int, length: int) -> Tensor:
        seen = min(start + length, keys)
        past = {"key": key.narrow(-2, 0, seen), "value": value.narrow(-2, 0, seen)}
        mask = _causal_mask(query, start, length, seen)
        return run_packed(call.replace(query=query.narrow(-2, start, length), attn_mask=mask, **past), attend)[0]

    parts = (part(*chunk_range) for chunk_range in chunk_ranges(queries, most // keys))
    return filled(query.new_empty(*query.shape[:-1], value.shape[-1]), -2, parts), query.new_empty(0)


def _causal_mask(query: Tensor, first: int, queries: int, keys: int) -> Tensor:
    """Additive, since the MPSGraph path adds any mask to the scores."""
    positions = torch.arange(first, first + queries, device=query.device).unsqueeze(1)
    ahead = torch.arange(keys, device=query.device) > positions
    return query.new_zeros(queries, keys).masked_fill(ahead, -torch.inf)
