"""Runs an op on fresh, contiguous copies, for kernels that misread strides, offsets or lazy flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.layout import is_packed, packed
from dispatchguard.remedies.device.recipes import is_prescribed
from dispatchguard.remedies.substitution import run_with_substitutes


def contiguous(call: Call, entry: Entry) -> Any:
    if not is_prescribed(entry) and all(is_packed(tensor) for _, tensor in call.tensors):
        return NotImplemented
    return run_packed(call)


def run_packed(call: Call, run: Callable[[Call], Any] = Call.run) -> Any:
    return run_with_substitutes(call, lambda _, tensor: packed(tensor), Tensor.copy_, lambda _, result: result, run)
