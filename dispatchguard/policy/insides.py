"""Common composites whose inner ops are known, so that the mode need not look inside a call that its screen clears."""

from __future__ import annotations

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.policy import Policy

# The inner ops see the outer op's operands or result and nothing else, and every device has them.
_INSIDES = {
    **dict.fromkeys(("empty_like", "new_empty", "new_empty_strided"), ""),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), "zero_ fill_"),
    **dict.fromkeys(("ones", "ones_like", "new_ones", "full", "full_like", "new_full", "scalar_tensor"), "fill_"),
    "arange": "arange",
}


def is_shallow(policy: Policy, op: Operator) -> bool:
    inner = _INSIDES.get(op.packet.removeprefix("aten."))
    if inner is None or op.written:
        return False
    packets = {f"aten.{name}" for name in inner.split()}
    return not any(".".join(key.split(".")[:2]) in packets for key in policy.named_keys)
