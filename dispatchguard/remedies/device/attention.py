"""Attention in forms that Metal's kernels get right."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.device.registry import chunk_ranges, filled, max_chunk_length, packed


def attention_in_chunks(call: Call) -> Any:
    """Takes a few queries at a time. Like Metal's fused kernels, it returns no attention weights."""
    query, mask = call["query"], call["attn_mask"]
    if call["dropout_mask"] is not None or (call["is_causal"] and mask is not None):
        return NotImplemented
    queries, keys = query.shape[-2], call["key"].shape[-2]

    def attend(start: int, length: int) -> Tensor:
        if call["is_causal"]:
            rows = _causal_mask(query, start, length, keys)
        elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            rows = packed(mask.narrow(-2, start, length))
        else:
            rows = mask
        return call.replace(query=packed(query.narrow(-2, start, length)), attn_mask=rows, is_causal=False).run()[0]

    most = max_chunk_length(queries, prod(query.shape[:-1]) * keys)
    result = query.new_empty(*query.shape[:-1], call["value"].shape[-1])
    return filled(result, -2, (attend(*chunk_range) for chunk_range in chunk_ranges(queries, most))), query.new_empty(0)


def plain_attention(call: Call) -> Any:
    """Spells out the causal mask, and gives every operand one head size."""
    query, key, value = call["query"], call["key"], call["value"]
    if call["is_causal"]:
        if call["attn_mask"] is not None:
            return NotImplemented
        call = call.replace(attn_mask=_causal_mask(query, 0, query.shape[-2], key.shape[-2]), is_causal=False)
    head, value_head = query.shape[-1], value.shape[-1]
    if value_head < head:
        result, weights = call.replace(value=pad(value, (0, head - value_head))).run()
        return packed(result.narrow(-1, 0, value_head)), weights
    if value_head > head:  # zeros add nothing to the scores, but would change the default scale
        scale = head**-0.5 if call["scale"] is None else call["scale"]
        zeros = (0, value_head - head)
        call = call.replace(query=pad(query, zeros), key=pad(key, zeros), scale=scale)
    return call.run()


def _causal_mask(query: Tensor, first: int, queries: int, keys: int) -> Tensor:
    """Additive, since the MPSGraph path adds any mask to the scores."""
    positions = torch.arange(first, first + queries, device=query.device).unsqueeze(1)
    ahead = torch.arange(keys, device=query.device) > positions
    return query.new_zeros(queries, keys).masked_fill(ahead, -torch.inf)
