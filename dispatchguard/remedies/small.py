"""The CPU detour for small, plain tensors, where the bookkeeping of a general one would cost more than the copies."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dispatchguard._torch.tensors import storage_id
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.remedies.substitution import is_written


def is_small(call: Call) -> bool:
    """Whether `run_small` can serve this call, and so any other of the same signature."""
    if call.op.takes_device or cpu_kernel(call.op) is not Call.run or uses_randomness(call):
        return False
    if not call.args or not isinstance(call.args[0], Tensor):
        return False
    for argument, tensor in call.tensors:
        if (
            "List" in argument.type
            or argument.keyword_only
            or tensor.is_cpu
            or not raw_bytes.is_small_and_plain(tensor)
        ):
            return False
        if is_written(call, argument) and not (argument.position == 0 and call.op.namespace == "aten"):
            return False
    return all(tensor.numel() for tensor in call.operands) and (not call.op.written or call.op.result_count == 1)


def run_small(call: Call, transfer: HostTransfer) -> Any:
    """NotImplemented where an operand shares the storage that is written, which a signature does not show."""
    op, args = call.op, call.args
    if op.written and any(isinstance(arg, Tensor) and storage_id(arg) == storage_id(args[0]) for arg in args[1:]):
        return NotImplemented
    hosts = tuple([transfer.download_small(arg) if isinstance(arg, Tensor) else arg for arg in args])
    result = Call(op, hosts, call.kwargs).run()
    if op.written:
        transfer.copy(args[0], hosts[0])
        return args[0]
    return transfer.upload(result) if type(result) is Tensor else map_tensors(transfer.upload, result)
