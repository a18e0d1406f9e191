"""Runs a call on the CPU as if it had run on the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import current_autograd_node
from dispatchguard._torch.operators import EXPLICIT, IMPLICIT, STRUCTURED, Operator
from dispatchguard._torch.tensors import NOT_RESIZABLE
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import result_shape, shape_function
from dispatchguard.remedies import mixed
from dispatchguard.remedies.cpu import out_forms
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS, convolution_backward
from dispatchguard.remedies.cpu.rng import draw_seed, run_seeded, uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer


def _vector_norm(call: Call) -> Any:
    """`renorm_backward` asks for the device's accumulation dtype, which on MPS is float32 even for float64."""
    if call["self"].dtype.to_real() is torch.float64 and "Renorm" in type(current_autograd_node()).__name__:
        call = call.replace(dtype=None)
    return call.run()


def _triangle(call: Call) -> Tensor:
    """`tril` and `triu` step through the batches of `out=` by one stride, and so can write out of bounds."""
    if (out := call["out"]).dim() <= 3 or out.is_contiguous() or out.shape != call["self"].shape:
        return call.run()
    return out.copy_(call.replace(out=out.new_empty(out.shape)).run())


_MENDED_KERNELS: dict[str, Callable[[Call], Any]] = {
    "aten.convolution_backward.default": lambda call: convolution_backward(*(call[name] for name in call.op.arguments)),
    "aten.linalg_vector_norm.default": _vector_norm,
    "aten.tril.out": _triangle,
    "aten.triu.out": _triangle,
}


def cpu_kernel(op: Operator) -> Callable[[Call], Any] | None:
    if op.packet in MPS_ONLY_CPU_KERNELS:
        return MPS_ONLY_CPU_KERNELS[op.packet]
    if op.name in _MENDED_KERNELS:
        return _MENDED_KERNELS[op.name]
    keys = "CPU", EXPLICIT, IMPLICIT, STRUCTURED, "SparseCPU", "SparseCsrCPU"
    return Call.run if any(map(op.has_kernel, keys)) else None


def transfer_for(call: Call, convert: Callable[[Tensor], Tensor] | None = None) -> HostTransfer:
    """A transfer from the device that the call involves, to which the results return."""
    device = call.device
    if device is None or device.type == "cpu":
        device = next(tensor.device for _, tensor in call.tensors if not tensor.is_cpu)
    return HostTransfer(device, convert)


def refuse_mixed_devices(call: Call, device: torch.device) -> None:
    """On the CPU, a mistake that the device would catch would go unnoticed."""
    if call.op.namespace == "aten" and (strays := mixed.misplaced(call)):
        raise RuntimeError(f"{mixed.TORCHS_WORDS}, {device} and cpu! (argument {strays[0][0].name} of {call.op.name})")


def raise_if_cpu_refuses(call: Call) -> None:
    """Tries the call on copies."""
    transfer, kernel = transfer_for(call), cpu_kernel(call.op)
    refuse_mixed_devices(call, transfer.device)
    assert kernel is not None
    run_seeded(kernel, 0, transfer.to_host(call))


def run_on_cpu(
    call: Call,
    transfer: HostTransfer,
    kernel: Callable[[Call], Any] | None = None,
    ready: dict[int, Tensor] | None = None,
) -> Any:
    """`kernel` takes the place of the CPU's own. `ready` has host tensors to use, by the original's id."""
    key = None if kernel else out_forms.key_of(call, transfer)
    if key and (result := out_forms.run_into_device_buffers(key, call, transfer)) is not None:
        return result
    if (kernel := kernel or cpu_kernel(call.op)) is None:
        raise GuardError(f"{call} cannot run on this device, and has no CPU kernel either. Use another op or dtype.")
    refuse_mixed_devices(call, transfer.device)
    if uses_randomness(call) and ((generator := call.get("generator")) is None or generator.device.type != "cpu"):
        # Drawing a seed launches a kernel, which an empty result should not.
        is_empty = 0 in (result_shape(call, shape_function(call.op)) or [t.numel() for t in call.operands[:1]])
        kernel = partial(run_seeded, kernel, 0 if is_empty else draw_seed(transfer.device, generator))
    try:
        result = transfer.run(call, kernel, ready)
    except RuntimeError as error:
        if not transfer.has_aliased or call.op.namespace != "aten" or NOT_RESIZABLE not in str(error):
            raise
    else:
        if key and kernel is Call.run and transfer.has_aliased:
            out_forms.remember(key, call, result)
        return result
    return transfer.run(call, kernel, ready, may_alias=False)
