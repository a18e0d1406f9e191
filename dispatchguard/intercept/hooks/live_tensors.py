"""Keeps the hooks in for a policy whose guard is a mode, or has gone.

Unguarded, even `.cpu()` on a tensor of a dtype that the device cannot compute in may silently copy nothing.
"""

from __future__ import annotations

import time
import weakref

import torch
from torch import Tensor

from dispatchguard._torch.tensors import coo_parts
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.state import thread
from dispatchguard.policy.decide import gap_of
from dispatchguard.policy.ops.call import Call

# A program that makes such a tensor now and then should not pay for a thousand registrations each time.
_LINGER_SECONDS = 5.0


class LiveTensorTracker:
    """Keeps an engine for the tensors of an emulated dtype that a policy has made, for as long as they live."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._storages: set[weakref.ref[torch.UntypedStorage]] = set()
        self._last_added = time.monotonic()

    def add(self, tensor: Tensor | None) -> None:
        tensor = coo_parts(tensor)[1] if tensor is not None and tensor.is_sparse else tensor
        if tensor is not None and tensor.layout is torch.strided:
            # Not a WeakSet: its callback is Python code, and a KeyboardInterrupt that lands there is lost.
            self._storages.add(weakref.ref(tensor.untyped_storage(), self._storages.discard))
        self._last_added = time.monotonic()

    def has_live_tensors(self) -> bool:
        return bool(self._storages)

    def is_idle(self) -> bool:
        return not self._storages and time.monotonic() - self._last_added > _LINGER_SECONDS

    def handles(self, call: Call) -> bool:
        """True for calls on an emulated dtype, calls from a remedy, and non-blocking copies."""
        if call.get("non_blocking"):
            return True
        return bool(self._storages and (gap_of(self.engine.policy, call) or thread.own_work().rule_ids))
