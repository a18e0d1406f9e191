"""Allocates and copies tensors of a dtype that the device cannot compute in.

Such a tensor is a plain one over integer bytes. A wrapper subclass would not survive `parameter.data = x`, which
bypasses the dispatcher and is how `module.to()` works.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import run_on_cpu
from dispatchguard.remedies.cpu.transfer import HostTransfer


def allocate(call: Call) -> Tensor:
    """Serves `empty` and `empty_strided`."""
    layout = call.replace(device=torch.device("meta")).run()
    return raw_bytes.allocate(layout.shape, layout.stride(), layout.dtype, call["device"])


def copy(call: Call, transfer: HostTransfer) -> Any:
    """Serves a transfer that computes nothing on the device."""
    source = call.operands[-1]
    if source.is_cpu or source.layout is not torch.strided or source.is_conj() or source.is_neg():
        return run_on_cpu(call, transfer)
    if call.op.packet == "aten.copy_":
        target = call["self"]
        if target.is_cpu or target.dtype != source.dtype or target.is_conj() or target.is_neg():
            return run_on_cpu(call, transfer)
        raw_bytes.as_bits(target).copy_(raw_bytes.as_bits(source))
        return target
    stays = (call.device or source.device).type != "cpu" and call.get("dtype") in (None, source.dtype)
    if not stays or "memory_format" not in call.op.arguments:
        return run_on_cpu(call, transfer)
    memory_format = call["memory_format"] or torch.preserve_format
    layout = torch.empty_like(source, dtype=torch.uint8, device="cpu", memory_format=memory_format)
    target = raw_bytes.allocate(layout.shape, layout.stride(), source.dtype, transfer.device)
    raw_bytes.copy_bits(target, source)
    return target
