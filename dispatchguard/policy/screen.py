"""A quick look that clears nearly every call of an op, so that `decide` runs only on the rest.

A screen may stop a harmless call, which costs time. It must never clear one that `decide` would act on.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.composites import only_copies, rules_inside
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.shapes import result_shape, sized_result
from dispatchguard.policy.policy import OpRules, Policy
from dispatchguard.policy.rules.predicates import Predicate
from dispatchguard.policy.screen_code import PLAIN, write_screen
from dispatchguard.policy.screen_code import Screen as Screen
from dispatchguard.policy.signs import UNLIMITED, Bounds, Sign, elements_above, sign_of, sign_outside

Args = tuple[Any, ...]

_LARGE_RESULT = 1 << 16


def clears_nothing(args: Args, kwargs: dict[str, Any]) -> bool:
    return False


def _always(call: Call) -> bool:
    return True


def element_limit(policy: Policy) -> int:
    """No tensor of at most this many elements breaks a size limit."""
    bounds = [bound for limit in policy.limits for bound in (limit.max_dimension, limit.max_elements)]
    return min((bound for bound in bounds if bound is not None), default=UNLIMITED)


def _bounds(policy: Policy) -> Bounds:
    rank = min((limit.max_rank for limit in policy.limits if limit.max_rank is not None), default=UNLIMITED)
    return Bounds(1, element_limit(policy), rank, set(policy.gaps))


@lru_cache(maxsize=8192)
def covers_inner_ops(policy: Policy, op: Operator) -> bool:
    """Whether a call of this composite that its screen clears needs no look inside."""
    rules = rules_inside(policy, op)
    return rules is not None and all(_bounds(policy).take_in(rule) or sign_outside(rule) for rule in rules)


@lru_cache(maxsize=8192)
def screen_for(policy: Policy, plan: OpRules, trusted: bool = False) -> Screen:
    """`trusted`: the op copes with empty and large input itself, and is looked at for its rules alone."""
    op = plan.op
    if plan.role is Role.MISSING:
        return clears_nothing
    bounds = Bounds() if trusted else _bounds(policy)
    if plan.role in (Role.TRANSFER, Role.ALLOCATION) or (plan.role is not Role.KERNEL and only_copies(op)):
        bounds.fewest = 0
    checks: list[tuple[Sign | None, Predicate]] = []
    result_elements = UNLIMITED
    shows_signs = bool(op.arguments) and next(iter(op.arguments.values())).type == "Tensor"
    for rule, matches in plan.rules:
        # The look at a sized result, below, serves for the rules on large results too.
        if sized_result(op) and (elements := elements_above(rule.result)) >= _LARGE_RESULT:
            result_elements = min(result_elements, elements)
        elif not bounds.take_in(rule):
            checks.append((sign_of(rule, op) if shows_signs else None, matches))
    for rule in (covers_inner_ops(policy, op) and rules_inside(policy, op)) or ():
        if not bounds.take_in(rule):
            checks.append((sign_outside(rule), _always))

    on_results = replace(bounds, elements=min(bounds.elements, result_elements))
    if not checks and op.name == "aten.cat.default":
        return _cat_screen(on_results)
    on_results = replace(bounds, elements=min(bounds.elements, result_elements))
    if not checks and op.namespace == "aten" and (size := op.arguments.get("size")) and not op.tensor_arguments:
        return _factory_screen(on_results, size.position)
    counts_elements = not trusted and any(limit.max_elements is not None for limit in policy.limits)
    if sized_result(op) or (counts_elements and plan.shape_of is not None):
        checks.append((None, _result_beyond(plan, on_results)))
    return write_screen(op, bounds, checks)


def _result_beyond(plan: OpRules, bounds: Bounds) -> Predicate:
    def is_beyond(call: Call) -> bool:
        shape = result_shape(call, plan.shape_of)
        return shape is not None and not (0 < prod(shape) <= bounds.elements and len(shape) <= bounds.rank)

    return is_beyond


def _factory_screen(bounds: Bounds, position: int) -> Screen:
    fewest, most, max_rank, watched = bounds.fewest, bounds.elements, bounds.rank, bounds.dtypes
    default_dtype = torch.get_default_dtype

    def screen(args: Args, kwargs: dict[str, Any]) -> bool:
        size = args[position]
        is_modest = fewest <= prod(size) <= most and len(size) <= max_rank
        return is_modest and (kwargs.get("dtype") or default_dtype()) not in watched

    return screen


def _cat_screen(bounds: Bounds) -> Screen:
    most, max_rank, watched = bounds.elements, bounds.rank, bounds.dtypes

    def screen(args: Args, kwargs: dict[str, Any]) -> bool:
        total = 0
        for member in args[0]:
            if type(member) not in PLAIN or member.dim() > max_rank or member.dtype in watched:
                return False
            total += member.numel() or (max(member.shape) > most) * UNLIMITED
        return 0 < total <= most

    return screen
