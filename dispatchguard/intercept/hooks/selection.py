"""Which ops get a kernel hook. It works on names, because reading a thousand schemas would slow start-up."""

from __future__ import annotations

from collections.abc import Iterable

from dispatchguard._torch.operators import (
    EXPLICIT,
    IMPLICIT,
    STRUCTURED,
    all_operator_names,
    find_operator,
    has_kernel,
    names_with_kernel,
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
    if packet in ALLOCATIONS:
        return has_own_kernel and bool(policy.gaps or policy.limits)
    if packet in TRANSFERS:
        return has_own_kernel or (overload == "aten.copy_.default" and bool(policy.gaps or policy.limits))
    return has_own_kernel or packet in SIZED_OPS or overload in _REFUSING_COMPOSITES or has_kernel(name, "CPU")


def _is_listed_as_trusted(policy: Policy, name: str) -> bool:
    return name not in TENSOR_OVERLOADS and not policy.trusted_keys.isdisjoint(keys_of(name))


def _is_trusted(policy: Policy, name: str) -> bool:
    if not _is_listed_as_trusted(policy, name):
        return False
    arguments = find_operator(name).arguments
    return not (policy.gaps and "dtype" in arguments) and "generator" not in arguments  # as in sum(dtype=torch.float64)


def needs_places_only(policy: Policy, name: str) -> bool:
    """Whether a trusted op keeps its hook for no more than a CPU operand, a `dtype` or a generator."""
    rules = (rule for rule in policy.rules_naming(*keys_of(name)) if not _is_beyond(policy, rule))
    return _is_listed_as_trusted(policy, name) and all(rule.operand and rule.operand.on_cpu is True for rule in rules)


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
        *(key for policy in policies for key in policy.named_keys),
    )
    return {*names_with_kernel(dispatch_key), *names_with_kernel("CPU"), *_overloads(keys)}
