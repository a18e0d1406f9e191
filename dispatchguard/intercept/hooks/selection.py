"""Which ops get a kernel hook. It works on names, because reading a thousand schemas would slow start-up."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import torch

from dispatchguard._torch.operators import (
    EXPLICIT,
    IMPLICIT,
    STRUCTURED,
    all_operator_names,
    find_operator,
    has_kernel,
    names_with_kernel,
    overloads_of,
)
from dispatchguard.intercept.hooks.wrapped_numbers import TENSOR_OVERLOADS
from dispatchguard.policy.composites import has_known_inner_ops, has_rules_of_its_own
from dispatchguard.policy.fast_path import element_limit
from dispatchguard.policy.ops.names import aten, keys_of
from dispatchguard.policy.ops.roles import ALLOCATIONS, NEVER_ROUTED, NOT_JOBS, TRANSFERS
from dispatchguard.policy.ops.shapes import SIZED_OPS
from dispatchguard.policy.policy import Policy
from dispatchguard.policy.rules.conditions import exceeds
from dispatchguard.policy.rules.schema import Rule

# The views that have kernels. The others are composites, and none of them is hooked.
_VIEWS = aten(
    "as_strided view _reshape_alias unfold view_as_real view_as_complex permute resize_ _nested_view_from_buffer"
)


# Composites that raise an error of their own for the device, before any hook inside them is reached.
_REFUSING_COMPOSITES = aten("mode.values conj_physical_.default nanmean.out")

# No hook but an allocation's would see the size that these are given.
_ALLOCATING_FUNCTIONS = frozenset("empty empty_strided empty_permuted new new_empty new_empty_strided".split())
# Each is called by an op that is hooked and judged with the same operands.
INNER_ATTENTION = frozenset(
    f"aten::_{kind}_attention_{way}" for kind in ("efficient", "flash", "cudnn") for way in ("forward", "backward")
)
# These give a dtype to `_to_copy` alone, or their `**` to Python code.
_CONVERTING_FUNCTIONS = frozenset("to type tensor as_tensor new_tensor softmax log_softmax apply run_backward".split())


def is_hooked(policy: Policy, trusts: bool, dispatch_key: str, name: str) -> bool:
    """`trusts`: once the trusted ops have lost their hooks."""
    packet, overload = keys_of(name)
    if overload == "aten.view.dtype" or packet == "aten.set_":
        return bool(policy.gaps)  # ways in for such a dtype
    if packet in _VIEWS or packet in NOT_JOBS or packet.partition(".")[0] in NEVER_ROUTED:
        return False
    has_own_kernel = has_kernel(name, dispatch_key)
    if not has_own_kernel and has_kernel(name, IMPLICIT):
        return False  # a kernel here would cut the op off from its backward; the ops inside it are hooked
    is_trusted = trusts and _is_trusted(policy, name)
    # An allocation beyond the limits brings the hooks of trusted ops back.
    rules = [rule for rule in policy.rules_naming(packet, overload) if not (is_trusted and _is_beyond(policy, rule))]
    if rules:
        if has_own_kernel or not has_known_inner_ops(name):
            return has_own_kernel or any(has_kernel(name, key) for key in ("CPU", EXPLICIT, STRUCTURED))
        if has_rules_of_its_own(policy, find_operator(name)):
            return True
    if is_trusted:
        return False
    if _writes_members(packet):
        return True  # Ctrl-C must not strike in the hook of one of its members
    if packet in ALLOCATIONS:
        return has_own_kernel and bool(policy.gaps or policy.limits)
    if packet in TRANSFERS:
        return has_own_kernel or (overload == "aten.copy_.default" and bool(policy.gaps or policy.limits))
    return has_own_kernel or packet in SIZED_OPS or overload in _REFUSING_COMPOSITES or has_kernel(name, "CPU")


def _writes_members(packet: str) -> bool:
    return packet.startswith("aten._foreach_") and packet.endswith("_")


def _is_listed_as_trusted(policy: Policy, name: str) -> bool:
    return name not in TENSOR_OVERLOADS and not policy.trusted_keys.isdisjoint(keys_of(name))


def _is_trusted(policy: Policy, name: str) -> bool:
    if not _is_listed_as_trusted(policy, name):
        return False
    arguments = find_operator(name).arguments
    return not (policy.gaps and "dtype" in arguments) and "generator" not in arguments  # as in sum(dtype=torch.float64)


@lru_cache(maxsize=4096)
def needs_places_only(policy: Policy, name: str) -> bool:
    """Whether a trusted op keeps its hook for no more than a CPU operand, a `dtype` or a generator."""
    rules = (rule for rule in policy.rules_naming(*keys_of(name)) if not _is_beyond(policy, rule))
    return _is_listed_as_trusted(policy, name) and all(rule.operand and rule.operand.on_cpu is True for rule in rules)


def is_hooked_for_arguments_alone(policy: Policy, name: str) -> bool:
    """Whether the op needs a hook only where it is given a dtype, a generator or a size, or is called by name."""
    packet, overload = keys_of(name)
    has_rules = any(not _is_beyond(policy, rule) for rule in policy.rules_naming(packet, overload))
    return not has_rules and (packet in ALLOCATIONS or name in INNER_ATTENTION or _is_listed_as_trusted(policy, name))


def hides_its_arguments(policy: Policy, dispatch_key: str, function: str, has_keyword: bool) -> bool:
    """Whether a call of torch's function of that name needs the hooks that are there for arguments alone.

    `has_keyword`: the call may name a dtype, a device or a generator.
    """
    function = function.partition(".")[0]  # as in torch.ops
    if function in _ALLOCATING_FUNCTIONS or f"aten::{function}" in INNER_ATTENTION:
        return True
    if not has_keyword or function in _CONVERTING_FUNCTIONS:
        return False
    if not hasattr(packet := getattr(torch.ops.aten, function, None), "overloads"):
        return True
    return any(
        not is_hooked(policy, False, dispatch_key, op.qualified_name)
        or _is_listed_as_trusted(policy, op.qualified_name)
        for op in overloads_of(packet)
        if not {"dtype", "generator"}.isdisjoint(op.arguments) and "name" not in op.overload_name.lower()
    )


def _is_beyond(policy: Policy, rule: Rule) -> bool:
    return rule.operand is not None and exceeds(rule.operand.elements, element_limit(policy))


def _overloads(keys: Iterable[str]) -> set[str]:
    packets = {"::".join(key.split(".")[:2]) for key in keys}
    return {name for name in all_operator_names() if name.partition(".")[0].lower() in packets}


def is_factory(dispatch_key: str, name: str) -> bool:
    """Whether the op can put a first tensor on the device."""
    packet = keys_of(name)[0]
    is_sized = packet in ALLOCATIONS or packet in SIZED_OPS
    return is_sized and (has_kernel(name, dispatch_key) or not has_kernel(name, IMPLICIT))


def factory_candidates() -> set[str]:
    return _overloads((*ALLOCATIONS, *SIZED_OPS))


def candidates(policies: Iterable[Policy], dispatch_key: str) -> set[str]:
    """Every name for which `is_hooked` can hold."""
    keys = (
        *SIZED_OPS,
        *_REFUSING_COMPOSITES,
        "aten.view",
        "aten.copy_",
        "aten._to_copy",
        *(key for policy in policies for key in policy.named_keys),
    )
    lists = (name for name in all_operator_names() if _writes_members(keys_of(name)[0]))
    return {*names_with_kernel(dispatch_key), *names_with_kernel("CPU"), *_overloads(keys), *lists}
