"""Runs an op on fresh, contiguous copies, for kernels that misread strides, offsets or lazy flags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import is_overwritten
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.layout import is_packed, packed
from dispatchguard.remedies.device.recipes import is_prescribed
from dispatchguard.remedies.substitution import run_with_substitutes


def contiguous(call: Call, entry: Entry) -> Any:
    if not is_prescribed(entry) and all(is_packed(tensor) for _, tensor in call.tensors):
        return NotImplemented
    return run_packed(call)


def run_packed(call: Call, run: Callable[[Call], Any] = Call.run) -> Any:
    def substitute(argument: Argument, tensor: Tensor) -> Tensor:
        is_unread = is_overwritten(call, argument) and not is_packed(tensor)
        is_unread = is_unread and sum(other is tensor for _, other in call.tensors) == 1
        return tensor.new_empty(tensor.shape) if is_unread else packed(tensor)

    return run_with_substitutes(call, substitute, Tensor.copy_, lambda _, result: result, run)
