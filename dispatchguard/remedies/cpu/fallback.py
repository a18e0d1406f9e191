"""Runs a call on the CPU as if it had run on the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, STRUCTURED, Operator
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import TRANSFERS
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS
from dispatchguard.remedies.cpu.rng import draw_seed, run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.direct_results import run_into_device_buffers

# Like indices and 0-dim tensors, a device kernel accepts these from the CPU.
_CTC = frozenset({"targets", "input_lengths", "target_lengths"})


@cache
def cpu_kernel(op: Operator) -> Callable[[Call], Any] | None:
    if op.packet in MPS_ONLY_CPU_KERNELS:
        return MPS_ONLY_CPU_KERNELS[op.packet]
    return Call.run if any(map(op.has_kernel, ("CPU", EXPLICIT, IMPLICIT, STRUCTURED, "SparseCPU"))) else None


def transfer_for(call: Call) -> HostTransfer:
    """A trip from the device that the call involves, to which the results return."""
    device = call.device
    if device is None or device.type == "cpu":
        device = next(tensor.device for _, tensor in call.tensors if not tensor.is_cpu)
    return HostTransfer(device)


def refuse_mixed_devices(call: Call, device: torch.device) -> None:
    """On the CPU, a mistake that the device would catch would go unnoticed."""
    if call.op.namespace != "aten" or call.op.packet in TRANSFERS or call.op.takes_device:
        return
    for argument, tensor in call.tensors:
        is_index_list = argument.type == "List[Optional[Tensor]]"
        if tensor.is_cpu and (tensor.dim() or argument.written) and not is_index_list and argument.name not in _CTC:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {device} and cpu! "
                f"(argument {argument.name} of {call.op.name})"
            )


def run_on_cpu(call: Call, transfer: HostTransfer) -> Any:
    if (kernel := cpu_kernel(call.op)) is None:
        raise GuardError(f"{call} cannot run on this device, and has no CPU kernel either. Use another op or dtype.")
    refuse_mixed_devices(call, transfer.device)
    if uses_randomness(call):
        kernel = partial(run_seeded, kernel, draw_seed(call, transfer.device))
    elif kernel is Call.run and not call.op.written:
        kernel = partial(run_into_device_buffers, transfer)
    try:
        return transfer.run(call, kernel)
    except RuntimeError as error:
        # An aliased `out=` of the wrong size cannot grow. The op stopped at sizing it, before any write.
        if not transfer.aliases or "not resizable" not in str(error):
            raise
    copying = HostTransfer(transfer.device, may_alias=False)
    result = copying.run(call, kernel)
    transfer.bytes_moved += copying.bytes_moved
    return result
