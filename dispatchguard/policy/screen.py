"""A quick look that clears nearly every call of an op, so that `decide` runs only on the rest.

A screen may stop a harmless call, which costs time. It must never clear one that `decide` would act on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import torch

from dispatchguard.policy.call import NUMBERS, Call
from dispatchguard.policy.model import Rule, Test
from dispatchguard.policy.names import parse_dtype
from dispatchguard.policy.policy import Plan, Policy
from dispatchguard.policy.predicates import Predicate
from dispatchguard.policy.roles import Role
from dispatchguard.policy.shapes import result_shape, sized_result

Screen = Callable[[tuple[Any, ...], dict[str, Any]], bool]

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_WIDEST_DTYPE_BYTES = 16
_UNLIMITED = sys.maxsize


def clears_nothing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return False


def element_limit(policy: Policy) -> int:
    """No tensor of at most this many elements breaks a size limit."""
    bounds = [bound for limit in policy.limits for bound in (limit.max_dimension, limit.max_elements)]
    return min((bound for bound in bounds if bound is not None), default=_UNLIMITED)


def _fewest_elements(test: Any) -> int:
    """A tensor of at most this many elements cannot pass the test; 0 where the test does not say."""
    if not isinstance(test, Test):
        return 0
    sizes = [(test.elements, 1), (test.longest_dim, 1), (test.bytes, _WIDEST_DTYPE_BYTES)]
    sizes += [(size, 1) for size in (test.size or {}).values()]
    return max(int(size.above or 0) // unit if isinstance(size, Test) else 0 for size, unit in sizes)


def _size_floor(rule: Rule) -> int:
    return max(map(_fewest_elements, (rule.operand, *rule.when.values())))


def _shortest_dim(test: Any) -> int:
    """A tensor with no dimension above this cannot pass the test; 0 where the test does not say."""
    sizes = [test.longest_dim, *(test.size or {}).values()] if isinstance(test, Test) else []
    return max((int(size.above or 0) for size in sizes if isinstance(size, Test)), default=0)


@lru_cache(maxsize=8192)
def screen_for(policy: Policy, plan: Plan) -> Screen:
    op = plan.op
    if plan.role is Role.MISSING:
        return clears_nothing
    most = element_limit(policy)
    max_rank = min((limit.max_rank for limit in policy.limits if limit.max_rank is not None), default=_UNLIMITED)
    watched = set(policy.gaps)
    suspicions: list[Predicate] = []
    # Rules that need a sign in some operand are not even tried without one: a dtype, a long dimension or the CPU.
    on_sign: list[Predicate] = []
    sign_dtypes: set[torch.dtype] = set()
    sign_dim, sign_cpu = _UNLIMITED, False
    shows_signs = all("List" not in a.type and not a.keyword_only for a in op.tensor_arguments)

    for rule, matches in plan.rules:
        # Sizes and dtypes that are rare in a healthy model fold into the loop below, which runs anyway.
        dtypes = set(map(parse_dtype, rule.dtypes))
        if (floor := _size_floor(rule)) >= 1 << 26:
            most = min(most, floor)
        elif dtypes and dtypes.isdisjoint({torch.float32, torch.float16, torch.bfloat16, torch.int64}):
            watched |= dtypes
        elif sized_result(op) and _fewest_elements(rule.result) >= element_limit(policy):
            continue  # the look at the result, below, stops such a call
        elif shows_signs and rule.operand is not None and rule.operand.on_cpu:
            sign_cpu = True
            on_sign.append(matches)
        elif shows_signs and (longest := max(map(_shortest_dim, (rule.operand, *rule.when.values())))):
            sign_dim = min(sign_dim, longest)
            on_sign.append(matches)
        elif shows_signs and dtypes and torch.float32 not in dtypes and "dtype" not in op.arguments:
            sign_dtypes |= dtypes
            on_sign.append(matches)
        else:
            suspicions.append(matches)
    suspicions += _suspicions_of_result(policy, plan, max_rank)
    every_suspicion = suspicions + on_sign

    def clears_value(value: Any) -> bool:
        kind = type(value)
        if kind in _PLAIN:
            return 0 < value.numel() <= most and value.dim() <= max_rank and value.dtype not in watched
        if kind is list:
            return all(map(clears_value, value))
        if kind is torch.dtype:
            return value not in watched
        return value is None or (kind in NUMBERS and op.takes_numbers)

    inspected = [
        argument for argument in op.arguments.values() if "Tensor" in argument.type or "ScalarType" in argument.type
    ]
    positions = tuple(argument.position for argument in inspected if not argument.keyword_only)
    keywords = tuple(argument.name for argument in inspected if argument.keyword_only)
    uses_default_dtype = "device" in op.arguments and not op.tensor_arguments
    default_dtype = torch.get_default_dtype

    def screen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        count, checks = len(args), suspicions
        for position in positions:
            if position >= count:
                break
            value = args[position]
            if type(value) in _PLAIN:  # the first case of clears_value, inlined: this runs for every op
                if not 0 < (elements := value.numel()) <= most or value.dim() > max_rank or value.dtype in watched:
                    return False
                if on_sign and (
                    (sign_cpu and value.is_cpu)
                    or (sign_dtypes and value.dtype in sign_dtypes)
                    or (elements > sign_dim and max(value.shape) > sign_dim)
                ):
                    checks = every_suspicion
            elif not clears_value(value):
                return False
        if kwargs:
            for name in keywords:
                if not clears_value(kwargs.get(name)):
                    return False
        if uses_default_dtype and default_dtype() in watched:
            return False
        if checks:
            call = Call(op, args, kwargs)
            for suspects in checks:
                if suspects(call):
                    return False
        return True

    return screen


def _suspicions_of_result(policy: Policy, plan: Plan, max_rank: int) -> list[Predicate]:
    most = element_limit(policy)
    if plan.role is Role.ALLOCATION:
        return [lambda call: prod(call.args[0]) > most]

    def is_out_of_bounds(call: Call) -> bool:
        shape = result_shape(call, plan.shape_of)
        return shape is not None and not (0 < prod(shape) <= most and len(shape) <= max_rank)

    counts_elements = any(limit.max_elements is not None for limit in policy.limits)
    combines = plan.shape_of is not None and len(plan.op.tensor_arguments) - len(plan.op.written) > 1
    return [is_out_of_bounds] if sized_result(plan.op) or (counts_elements and combines) else []
