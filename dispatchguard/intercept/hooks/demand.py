"""Which op is hooked, and why. Nothing here changes anything, so it can be asked without a device."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from dispatchguard.intercept.hooks import selection
from dispatchguard.policy.policy import Policy

# It has a kernel for the device and computes nothing, but copies a storage that grows.
_RESIZE = "aten::resize_"
# On some devices these are composites with nothing inside that the CPU could repeat: a cast, or cuDNN's convolution.
_COMPARED_WHOLE = frozenset({"aten::copy_", "aten::convolution", "aten::convolution_backward"})
CONVERSION = "aten::_to_copy"
ALLOCATING = frozenset({"aten::empty.memory_format", "aten::empty_strided"})


class Level(Enum):
    """How much work an op's hook does, if it has one."""

    NONE = "none"
    LIGHT = "light"  # it tells calls apart by flags and by which tensors are on the CPU
    FULL = "full"
    SHORTCUT = "shortcut"  # it judges nothing, and leads straight to the hook of the op inside


class Plan(NamedTuple):
    level: Level
    reason: str


class Demand(NamedTuple):
    """All the reasons for which the hooks of one dispatch key can be wanted."""

    key: str
    policy: Policy | None = None  # that of `enable()`
    tracked: tuple[Policy, ...] = ()  # those of live float64 tensors, and of guards that several threads are in
    awaits_first_use: bool = False
    trusts: bool = False  # whether a trusted op may lose its hook at all
    has_threads: bool = False
    checks_all: bool = False  # verify="all"
    quiet: frozenset[str] = frozenset()  # trusted ops that have been used, and have shown nothing new for a while
    sees_calls: bool = False  # no call has asked for a dtype for a while, and the next one will be seen in time

    @property
    def policies(self) -> tuple[Policy, ...]:
        return self.tracked if self.policy is None else (self.policy, *self.tracked)


def candidates(demand: Demand) -> set[str]:
    """Every name for which `plan` can want a hook."""
    names = selection.candidates(demand.policies, demand.key) if demand.policies else set()
    names |= _COMPARED_WHOLE if demand.policies else set()
    return names | selection.factory_candidates() if demand.awaits_first_use else names


def may_rest(demand: Demand, name: str) -> bool:
    """Whether the op loses its hook, or keeps a light one, once it is quiet."""
    return demand.policy is not None and demand.trusts and selection.needs_places_only(demand.policy, name)


def plan(demand: Demand, name: str) -> Plan:
    if demand.awaits_first_use and selection.is_factory(demand.key, name):
        return Plan(Level.FULL, "it can make the first tensor")
    if name == _RESIZE and demand.policies and (demand.has_threads or demand.tracked):
        return Plan(Level.FULL, "only a hook keeps a second thread out of its kernel")
    if demand.checks_all and name in _COMPARED_WHOLE:
        return Plan(Level.FULL, "every call is compared")
    if not any(selection.is_hooked(policy, False, demand.key, name) for policy in demand.policies):
        if (
            name == CONVERSION
            and demand.policy
            and selection.is_hooked(demand.policy, False, demand.key, "aten::copy_")
        ):
            return Plan(Level.SHORTCUT, "it can be given a dtype, and would pass two hooks inside")
        return Plan(Level.NONE, "it launches no job of its own, or nothing is guarded")
    if demand.tracked or demand.policy is None:
        return Plan(Level.FULL, "a tensor may have a dtype that the device lacks")
    if demand.has_threads:
        return Plan(Level.FULL, "only a hook keeps a second thread out of its kernel")
    is_quiet = name in demand.quiet or name in ALLOCATING or name in selection.INNER_ATTENTION
    if (
        demand.trusts
        and demand.sees_calls
        and is_quiet
        and selection.is_hooked_for_arguments_alone(demand.policy, name)
    ):
        return Plan(Level.NONE, "it is quiet, and gets its hook back before it is given a dtype or a generator")
    if name not in demand.quiet or not may_rest(demand, name):
        return Plan(Level.FULL, "it is not trusted, a rule can match it, or it is still being checked")
    if selection.is_hooked(demand.policy, True, demand.key, name):
        return Plan(Level.LIGHT, "it is trusted, but can be given a CPU operand, a dtype or a generator")
    return Plan(Level.NONE, "it is trusted and quiet")


def names_between(before: Demand, after: Demand) -> set[str]:
    """The ops whose plans can differ between two demands of the same policies."""
    if before._replace(quiet=after.quiet) == after:
        return set(before.quiet ^ after.quiet)
    return {_RESIZE, *ALLOCATING, *selection.INNER_ATTENTION, *before.quiet, *after.quiet}
