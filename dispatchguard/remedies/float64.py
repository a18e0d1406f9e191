"""float64 for those who would rather not have it: lowered to float32 on request, or refused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.tensors import is_unpickling
from dispatchguard.errors import GuardError
from dispatchguard.policy.decide import requested_dtype
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import Policy

LOWERED = {torch.float64: torch.float32, torch.complex128: torch.complex64}
TORCHS_REFUSAL = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)
_ASKED_FOR = "_dispatchguard_asked_for"


def wide_dtype_made_by(policy: Policy, role: Role, call: Call) -> torch.dtype | None:
    """The wide dtype, such as float64, in which the call asks for a new tensor on the device, or None."""
    if role is Role.RETYPING or (call.device is not None and call.device.type not in policy.target.device_types):
        return None
    return dtype if (dtype := requested_dtype(call)) in LOWERED and dtype in policy.gaps else None


def run_lowered(call: Call, dtype: torch.dtype) -> Any:
    source = call.operands[0] if call.op.packet == "aten._to_copy" else None
    if source is not None and source.is_cpu:  # a copy that also converts has faults of its own
        call = call.replace(self=source.to(LOWERED[dtype]))
    result = call.replace(dtype=LOWERED[dtype]).run()
    if isinstance(result, Tensor) and result.layout is torch.strided:
        setattr(result.untyped_storage(), _ASKED_FOR, dtype)
        if result.numel() <= 1:
            setattr(result, _ASKED_FOR, dtype)
    return result


def is_set_to_wide_bytes(call: Call) -> bool:
    """Whether a tensor that was lowered as it was made is pointed at bytes that may not have been."""
    return call.op.packet == "aten.set_" and "source" in call.op.arguments and hasattr(call["self"], _ASKED_FOR)


def set_to_lowered_bytes(call: Call) -> Tensor:
    """`torch.load` makes an empty float64 tensor and points it at the stored bytes, which must be lowered too."""
    tensor, source = call["self"], call["source"]
    dtype = getattr(tensor, _ASKED_FOR)
    if not isinstance(source, Tensor) and not hasattr(source, _ASKED_FOR) and source.nbytes():
        if not is_unpickling():
            raise GuardError(
                f'Under float64="float32", {call.op.name} cannot tell whether this storage holds {dtype} or has been '
                'lowered. Pass the tensor in place of its storage, or use float64="exact".'
            )
        wide = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(source).cpu().view(dtype)
        call = call.replace(source=wide.to(LOWERED[dtype]).to(tensor.device).untyped_storage())
    delattr(tensor, _ASKED_FOR)  # first, since the kernel calls `set_` again
    call.run()
    return tensor


def lowered(host: Tensor) -> Tensor:
    return host.to(LOWERED[host.dtype]) if host.dtype in LOWERED else host


def refused(host: Tensor) -> Tensor:
    if host.dtype in LOWERED:
        raise TypeError(TORCHS_REFUSAL)
    return host
