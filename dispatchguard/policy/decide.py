"""The one place that judges a call. It reads metadata only, and changes nothing."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call, dtype_name, results_of
from dispatchguard.policy.ops.names import parse_dtype
from dispatchguard.policy.ops.roles import GATHERS, Role
from dispatchguard.policy.ops.shapes import Shape, result_shape
from dispatchguard.policy.policy import CPU_GENERATOR, EMPTY, MISSING, UNLISTED, OpRules, Policy
from dispatchguard.policy.rules.schema import Action, DtypeGap, Entry, Kernels, Limit

# A rule's action, or one that only the guard gives. These are words, since rule files and reports hold them.
VerdictAction = Action | Literal["oversize", "empty", "store", "float32", "no float64", "move", "unmovable"]


class Verdict(NamedTuple):
    """What is done in place of a call, and the entry of a pack that says so."""

    entry: Entry
    action: VerdictAction
    detail: str = ""


def decide(policy: Policy, rules: OpRules, call: Call, skip: Collection[str] = ()) -> Verdict | None:
    """What must be done instead of the call, or None to let it through. `skip` holds ids of rules to pass over."""
    role = rules.role
    if role is Role.UNGUARDED or not involves_device(policy, call):
        return None
    if role is Role.ALLOCATION or role is Role.RETYPING:
        if gap := gap_of(policy, call):
            return Verdict(gap, "reject" if gap.action == "reject" else "store")
        return _unlisted(policy, call)

    shape = result_shape(call, rules.shape_of)
    # A composite is judged by the ops inside it; a factory has nothing inside that its arguments do not show.
    whole = role in (Role.KERNEL, Role.MISSING) or (
        role is Role.COMPOSITE_EXPLICIT and shape is not None and not call.operands
    )
    if whole or (role is Role.TRANSFER and not is_plain_copy(call)):
        for argument, tensor in call.tensors:
            if tensor.layout is torch.strided and (
                verdict := _oversize(policy, f"Argument {argument.name}", tensor.shape)
            ):
                return verdict
    if shape is not None and (verdict := _oversize(policy, "The result", shape)):
        return verdict
    if whole and policy.guards_empty and EMPTY.id not in skip and _is_empty(policy, call, shape):
        return Verdict(EMPTY, "empty")
    if whole and _draws_on_cpu(call) and CPU_GENERATOR.id not in policy.ignore:
        return Verdict(CPU_GENERATOR, "cpu")
    for rule, matches in rules.rules:
        if rule.id not in skip and matches(call):
            return Verdict(rule, rule.action)
    # A composite with a CPU kernel of its own goes there whole, so that the answer is the CPU's to the last bit.
    if (gap := gap_of(policy, call)) and (whole or role is Role.TRANSFER or _has_own_cpu_kernel(rules)):
        return Verdict(gap, _action_for_dtype(policy, gap, rules, call, tried=gap.id in skip))
    if role is Role.MISSING and policy.guards_missing and all(t.layout is torch.strided for t in call.operands):
        return Verdict(MISSING, "cpu")
    return _unlisted(policy, call)


def _draws_on_cpu(call: Call) -> bool:
    return isinstance(generator := call.get("generator"), torch.Generator) and generator.device.type == "cpu"


def _unlisted(policy: Policy, call: Call) -> Verdict | None:
    """For a target with no dispatch table, whose pack lists its kernels instead."""
    if not policy.kernels:
        return None
    if (kernels := policy.kernels_for(call.op)) is None:
        return Verdict(UNLISTED, "cpu") if policy.guards_missing else None
    if kernels.id.lower() in policy.ignore or not (detail := _why_unsupported(kernels, call)):
        return None
    return Verdict(kernels, "cpu", detail)


def is_resident(policy: Policy, tensor: Tensor) -> bool:
    return tensor.device.type in policy.target.device_types


def involves_device(policy: Policy, call: Call) -> bool:
    device = call.device
    if device is not None and device.type in policy.target.device_types:
        return True
    for _, tensor in call.tensors:  # noqa: SIM110 - a generator costs more than the test
        if is_resident(policy, tensor):
            return True
    return False


def is_plain_copy(call: Call) -> bool:
    """Whether a transfer moves one run of bytes as it is, which takes no kernel."""
    source = call.operands[-1]
    return call.get("dtype") in (None, source.dtype) and all(
        tensor.layout is not torch.strided
        or (tensor.is_contiguous() and tensor.dtype == source.dtype and tensor.numel() == source.numel())
        for tensor in call.operands
    )


def _action_for_dtype(policy: Policy, gap: DtypeGap, rules: OpRules, call: Call, tried: bool) -> VerdictAction:
    if gap.action == "reject":
        return "reject"
    if rules.role is Role.TRANSFER:
        if not _converts_on_device(policy, call):
            return "store"
        dtypes = {call.get("dtype"), *(tensor.dtype for tensor in call.operands)} & policy.gaps.keys()
        is_float8 = gap.action == "cpu" and all(dtype.itemsize == 1 for dtype in dtypes)  # integer ops can convert it
        return "upcast" if is_float8 and not tried else gap.action
    if tried:
        return "cpu"
    # A gather reads a sliver of its operand; the rest should not travel.
    return "reinterpret" if gap.action == "cpu" and rules.op.packet in GATHERS else gap.action


def _has_own_cpu_kernel(rules: OpRules) -> bool:
    return rules.role is Role.COMPOSITE_EXPLICIT and rules.op.has_kernel("CPU")


def _converts_on_device(policy: Policy, call: Call) -> bool:
    device = call.device
    if device is not None and device.type not in policy.target.device_types:
        return False
    dtypes = {tensor.dtype for tensor in call.operands} | ({call.get("dtype")} - {None})
    return len(dtypes) > 1 and all(is_resident(policy, tensor) for tensor in call.operands)


def _is_empty(policy: Policy, call: Call, shape: Shape | None) -> bool:
    if shape is not None and 0 in shape:
        return True
    if call.op.packet in policy.skips_empty_operands:
        return False
    unused = policy.placeholders if call.op.packet.endswith("_backward") else ()
    return any(t.numel() == 0 and not argument.is_out and argument.name not in unused for argument, t in call.tensors)


def gap_of(policy: Policy, call: Call) -> DtypeGap | None:
    """The gap that the call falls into. A CPU operand that is only read is converted before it reaches the device."""
    gaps = policy.gaps
    for argument, tensor in call.tensors:
        if tensor.dtype in gaps and (argument.written or is_resident(policy, tensor)):
            return gaps[tensor.dtype]
    return gaps.get(requested_dtype(call))


def requested_dtype(call: Call) -> Any:
    """The dtype that the call asks for, or that a factory implies; else None."""
    dtype = call.get("dtype")
    if dtype is None and call.op.takes_device:
        return call.operands[0].dtype if call.operands else torch.get_default_dtype()
    return dtype


def _oversize(policy: Policy, what: str, shape: Shape) -> Verdict | None:
    for limit in policy.limits:
        if excess := _excess(limit, shape):
            return Verdict(limit, "oversize", f"{what}, of shape {list(shape)}, has {excess}.")
    return None


def _excess(limit: Limit, shape: Shape) -> str | None:
    if limit.max_rank is not None and len(shape) > limit.max_rank:
        return f"{len(shape)} dimensions; the limit is {limit.max_rank}"
    for size in shape:  # one by one: `max` would compare symbolic sizes with each other, and tie a graph to the order
        if limit.max_dimension is not None and size > limit.max_dimension:
            return f"a dimension of {size}; the limit is {limit.max_dimension}"
    if limit.max_elements is not None and prod(shape) > limit.max_elements:
        return f"{prod(shape)} elements; the limit is {limit.max_elements}"
    return None


def _why_unsupported(kernels: Kernels, call: Call) -> str | None:
    """Why these kernels do not take the call."""
    named = [(f"Argument {argument.name}", tensor) for argument, tensor in call.tensors]
    results = [("The result", tensor) for tensor in results_of(call)]
    if kernels.dtypes:
        # An op picks its result's dtype itself, as a comparison does, unless it has nothing to go by.
        dtypes = [(what, tensor.dtype) for what, tensor in named or results] + [("The result", call.get("dtype"))]
        taken = {None, *map(parse_dtype, kernels.dtypes)}
        for what, dtype in dtypes:
            if dtype not in taken:
                return f"{what} is {dtype_name(dtype)}."
    for what, tensor in named + results:
        if kernels.max_rank is not None and tensor.dim() > kernels.max_rank:
            return f"{what} has {tensor.dim()} dimensions."
    return None
