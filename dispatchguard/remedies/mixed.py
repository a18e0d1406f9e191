"""Calls that mix CPU and device tensors. On request, the CPU's are moved where that changes nothing else."""

from __future__ import annotations

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.decide import Verdict, is_resident
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.roles import TRANSFERS, Role, is_written
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.schema import Entry

MIXED = Entry(id="mixed-devices", reason="An operand is on the CPU, and another on the device.")
TORCHS_WORDS = "Expected all tensors to be on the same device, but found at least two devices"

# Like indices and 0-dim tensors, a device kernel accepts these from the CPU.
_CTC = frozenset({"targets", "input_lengths", "target_lengths"})
# Other composites leave it to the ops inside them to compare devices.
_COMPOSITES_THAT_COMPARE = aten("convolution _convolution convolution_backward")


def misplaced(call: Call) -> list[tuple[Argument, Tensor]]:
    """The CPU tensors that a device's kernel would refuse."""
    if call.op.packet in TRANSFERS or call.op.takes_device:
        return []
    return [
        (argument, tensor)
        for argument, tensor in call.tensors
        if tensor.is_cpu
        and tensor.layout not in (torch.sparse_csr, torch.sparse_csc)  # those can be nowhere else
        and (tensor.dim() or argument.written)
        and argument.type != "List[Optional[Tensor]]"
        and argument.name not in _CTC
    ]


def verdict_for(policy: Policy, role: Role, call: Call) -> Verdict | None:
    """For a call on the device: "move", or "unmovable" where a copy would not stand for the operand."""
    op = call.op
    is_kernel = role in (Role.KERNEL, Role.MISSING) or op.packet in _COMPOSITES_THAT_COMPARE
    # A list op takes each member on its own device, and a library's op may mean to take both.
    if not is_kernel or not (strays := misplaced(call)) or "._foreach_" in op.packet or not policy.is_pure(op):
        return None
    for argument, tensor in strays:
        if is_written(call, argument):
            return Verdict(MIXED, "unmovable", f"Argument {argument.name} is written.")
        if tensor.requires_grad and torch.is_grad_enabled():
            return Verdict(MIXED, "unmovable", f"Argument {argument.name} needs a gradient.")
    names = ", ".join(dict.fromkeys(argument.name for argument, _ in strays))
    return Verdict(MIXED, "move", f"On the CPU: `{names}`.")


def moved(policy: Policy, call: Call) -> tuple[Call, int]:
    """The call with copies on the device in place of those operands, and how many bytes that took."""
    device = next(tensor.device for _, tensor in call.tensors if is_resident(policy, tensor))
    copies = {id(tensor): tensor.to(device) for _, tensor in misplaced(call)}
    nbytes = sum(copy.nbytes for copy in copies.values() if copy.layout is torch.strided)
    return call.map_tensors(lambda _, tensor: copies.get(id(tensor), tensor)), nbytes
