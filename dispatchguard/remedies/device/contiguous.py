"""Runs an op on fresh, contiguous copies, for kernels that misread strides or offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.substitution import run_with_substitutes


def contiguous(call: Call, entry: Entry) -> Any:
    return run_with_substitutes(call, _packed, Tensor.copy_, lambda position, result: result)


def _packed(argument: Argument, tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.storage_offset() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
