"""Runs an op on fresh, contiguous copies, for kernels that misread strides or offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.call import Call
from dispatchguard.policy.model import Entry
from dispatchguard.remedies.stand_ins import run_on_stand_ins


def contiguous(call: Call, entry: Entry) -> Any:
    return run_on_stand_ins(call, _packed, Tensor.copy_, lambda position, result: result)


def _packed(argument: Argument, tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.storage_offset() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
