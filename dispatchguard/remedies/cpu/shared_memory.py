"""Lets the CPU work on the device's own buffers, where both share one memory."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from dispatchguard._torch.tensors import host_aliaser
from dispatchguard.remedies.raw_bytes import byte_offset, tensor_over


def alias(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """The same bytes as a host storage, or None for a buffer that is private to the GPU. Synchronise first."""
    aliaser = host_aliaser()
    try:
        return aliaser and aliaser(storage)
    except RuntimeError:
        return None


def alias_tensor(tensor: Tensor) -> Tensor | None:
    storage = alias(tensor.untyped_storage())
    return None if storage is None else tensor_over(storage, byte_offset(tensor), tensor)


@cache
def is_unified(device_type: str) -> bool:
    """Whether each side really sees what the other wrote through an alias."""
    if device_type != "mps" or host_aliaser() is None:
        return False
    pattern = torch.arange(64, dtype=torch.int32, device="cpu")
    on_device = pattern.to(device_type)
    torch.mps.synchronize()
    try:
        host = alias_tensor(on_device)
    except AttributeError:  # a build without Metal has the Python function and nothing behind it
        return False
    if host is None or not torch.equal(host, pattern):
        return False
    host.neg_()
    torch.mps.synchronize()
    return torch.equal(on_device.cpu(), -pattern)
