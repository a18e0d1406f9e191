"""Tells the errors that a retry on the CPU can mend from those that it must not hide."""

from __future__ import annotations

import re
from collections.abc import Hashable

import torch

from dispatchguard._torch.tensors import storage_id
from dispatchguard.errors import GuardError
from dispatchguard.intercept.op_cache import OpCache, key_of
from dispatchguard.intercept.state import came_from_user
from dispatchguard.policy.composites import has_known_inner_ops
from dispatchguard.policy.decide import Verdict, involves_device
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import READS_DEVICE_LAYOUT, Role, is_written
from dispatchguard.policy.ops.signatures import EXACT, SIGNATURE
from dispatchguard.policy.policy import DEVICE_ERROR, Policy
from dispatchguard.remedies.cpu.fallback import cpu_kernel

_MAX_QUOTED = 160
_FINAL = "_raised_by_a_remedy"
# What TORCH_CHECK and its typed forms raise.
_KERNEL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
# An AcceleratorError belongs to an earlier op, and surfaces at the next wait.
_NEVER_RETRIED = (GuardError, torch.OutOfMemoryError, torch.AcceleratorError)


def mark_not_retryable(error: BaseException) -> None:
    """Keeps an enclosing op from retrying this error. The CPU's own refusals read like the device's."""
    vars(error)[_FINAL] = True


def as_refusal(policy: Policy, call: Call, error: Exception) -> Verdict | None:
    message = str(error)
    if not isinstance(error, _KERNEL_ERRORS) or isinstance(error, _NEVER_RETRIED) or _FINAL in vars(error):
        return None
    # By name, since only entry points import the simulator. A real abort could not be retried either.
    if type(error).__name__ == "SimulatedAbort" or any(text in message for text in policy.never_retried):
        return None
    if isinstance(error, NotImplementedError) and "operator" in message and not policy.guards_missing:
        return None  # the user has asked to see missing kernels
    if cpu_kernel(call.op) is None:
        return None  # such as cudnn_convolution: the op around it is the one to retry
    if not involves_device(policy, call) or READS_DEVICE_LAYOUT.search(call.op.packet):
        return None
    said = f"It said: {re.split(_SENTENCE_END, message.strip(), maxsplit=1)[0][:_MAX_QUOTED]}"
    if (refusal := policy.refusal_for(message)) is not None:
        return Verdict(refusal, "cpu", said)
    # A library's op may raise on purpose, and words that the user has told us to ignore stay ignored.
    is_unknown = not any(text in message for p in policy.packs for each in p.pack.refusal for text in each.messages)
    if (
        call.op.namespace == "aten"
        and is_unknown
        and DEVICE_ERROR.id not in policy.ignore
        and not came_from_user(error)
    ):
        return Verdict(DEVICE_ERROR, "cpu", said)
    return None


_SENTENCE_END = r"\n|(?<=\w\.) "


def may_have_written(cache: OpCache, call: Call, verdict: Verdict, error: Exception) -> bool:
    """Whether running the call again could apply its effect twice."""
    written = [(argument, tensor) for argument, tensor in call.tensors if is_written(call, argument)]
    if not written:
        return False
    if all(argument.is_out and tensor.layout is torch.strided for argument, tensor in written):
        read = {storage_id(tensor) for tensor in call.operands if tensor.layout is torch.strided}
        if all(storage_id(tensor) not in read for _, tensor in written):
            return False
    # One of torch's own kernels makes a known refusal before it launches. One that failed in another op, a list op and
    # an extension's op may each have got part of the way.
    base_name = call.op.packet.rpartition(".")[2].strip("_")
    inner_op = re.search(r"'aten::_*(\w+)", str(error))
    is_bundle = cache.rules.role is Role.COMPOSITE_EXPLICIT and not has_known_inner_ops(call.op.qualified_name)
    if verdict.entry is DEVICE_ERROR or call.op.namespace != "aten" or is_bundle or call.op.writes_lists:
        return True
    return bool(inner_op and not inner_op[1].startswith(base_name))


def _dtypes_and_flags(call: Call) -> Hashable:
    flags = tuple(value for name in call.op.arguments if isinstance(value := call[name], bool | str | torch.dtype))
    return tuple((tensor.dtype, tensor.layout) for _, tensor in call.tensors), flags, torch.get_default_dtype()


def refusal_key(call: Call, verdict: Verdict) -> Hashable:
    """Equal for the calls that the device will refuse in the same way."""
    if verdict.entry is DEVICE_ERROR:
        return key_of(call, SIGNATURE)
    return _dtypes_and_flags(call) if getattr(verdict.entry, "depends_on", "") == "dtypes" else key_of(call, EXACT)


def cached_refusal(cache: OpCache, call: Call) -> Verdict | None:
    if not (known := cache.refusals):
        return None
    return known.get(_dtypes_and_flags(call)) or known.get(key_of(call, SIGNATURE)) or known.get(key_of(call, EXACT))
