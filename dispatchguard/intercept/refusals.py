"""Tells a clean refusal by the device from other errors, and remembers it."""

from __future__ import annotations

import re
from collections.abc import Hashable

import torch

from dispatchguard._torch.tensors import storage_id
from dispatchguard.errors import GuardError
from dispatchguard.intercept.op_cache import OpCache
from dispatchguard.policy.composites import has_known_inner_ops
from dispatchguard.policy.decide import Verdict, involves_device
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import keys_of
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.screen import clears_nothing
from dispatchguard.remedies.cpu.fallback import cpu_kernel
from dispatchguard.remedies.substitution import is_written

_MAX_REMEMBERED = 256
_MAX_QUOTED = 160
_FROM_CPU = "_raised_by_the_cpu"


def mark_final(error: BaseException) -> None:
    """The CPU's own refusals read like the device's, and an enclosing op must not retry them."""
    vars(error)[_FROM_CPU] = True


def as_refusal(policy: Policy, call: Call, error: Exception) -> Verdict | None:
    if isinstance(error, GuardError | torch.OutOfMemoryError) or _FROM_CPU in vars(error):
        return None
    if not isinstance(error, RuntimeError | TypeError) or not involves_device(policy, call):
        return None
    if isinstance(error, NotImplementedError) and "operator" in str(error) and not policy.guards_missing:
        return None  # the user has asked to see missing kernels
    if cpu_kernel(call.op) is None:
        return None  # such as cudnn_convolution: the op around it is the one to retry
    if (refusal := policy.refusal_for(message := str(error))) is None:
        return None
    said = re.split(r"\n|(?<=\w\.) ", message.strip(), maxsplit=1)[0]
    return Verdict(refusal, "cpu", f"It said: {said[:_MAX_QUOTED]}")


def may_have_written(route: OpCache, call: Call, error: Exception) -> bool:
    """Whether running the call again could apply its effect twice."""
    written = [(argument, tensor) for argument, tensor in call.tensors if is_written(call, argument)]
    if not written:
        return False
    if all(argument.is_out and tensor.layout is torch.strided for argument, tensor in written):
        read = {storage_id(tensor) for tensor in call.operands if tensor.layout is torch.strided}
        if all(storage_id(tensor) not in read for _, tensor in written):
            return False
    # One of torch's own kernels checks its arguments before it launches its job. One that failed in another op,
    # a list op and an extension's op may each have got part of the way.
    base_name = call.op.packet.rpartition(".")[2].strip("_")
    inner_op = re.search(r"'aten::_*(\w+)", str(error))
    is_bundle = route.plan.role is Role.COMPOSITE_EXPLICIT and not has_known_inner_ops(*keys_of(call.op.qualified_name))
    is_one_kernel = call.op.namespace == "aten" and not is_bundle
    return not is_one_kernel or call.op.writes_lists or bool(inner_op and not inner_op[1].startswith(base_name))


def _dtypes_and_flags(call: Call) -> Hashable:
    flags = tuple(value for name in call.op.arguments if isinstance(value := call[name], bool | str | torch.dtype))
    return tuple((tensor.dtype, tensor.layout) for _, tensor in call.tensors), flags, torch.get_default_dtype()


def remember(route: OpCache, call: Call, verdict: Verdict) -> None:
    if len(route.refused) >= _MAX_REMEMBERED:
        route.refused.clear()
    by_dtypes = getattr(verdict.entry, "depends_on", None) == "dtypes"
    route.refused[_dtypes_and_flags(call) if by_dtypes else call.signature()] = verdict
    route.clears = route.clears_hooked = clears_nothing


def recall(policy: Policy, route: OpCache, call: Call) -> Verdict | None:
    if not route.refused or not involves_device(policy, call):
        return None
    return route.refused.get(_dtypes_and_flags(call)) or route.refused.get(call.signature())
