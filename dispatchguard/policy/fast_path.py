"""When one verdict holds for every call of a signature, so that `decide` need not see the others.

The answer may be no for a harmless signature, which costs time. It is never yes where `decide` could act.
"""

from __future__ import annotations

import sys
from math import prod

from dispatchguard.policy.decide import involves_device
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import Role
from dispatchguard.policy.ops.shapes import sized_result
from dispatchguard.policy.ops.signatures import holds_size
from dispatchguard.policy.policy import OpRules, Policy
from dispatchguard.policy.rules.conditions import is_ruled_out, most_elements


def element_limit(policy: Policy) -> int:
    """No tensor of at most this many elements breaks a size limit."""
    bounds = [bound for limit in policy.limits for bound in (limit.max_dimension, limit.max_elements)]
    return min((bound for bound in bounds if bound is not None), default=sys.maxsize)


def most_result_elements(call: Call) -> int | None:
    """Over all calls of this signature, none of which has an empty result unless this one has. None: unknown."""
    sizes = list(map(most_elements, call.operands))
    if call.op.packet == "aten.cat":
        return max(sizes, default=0) << len(sizes).bit_length()
    if holds_size(call.op):
        return (1 << prod(call["size"]).bit_length()) - 1
    return None if sized_result(call.op) else prod(sizes)


def holds_for_signature(policy: Policy, rules: OpRules, call: Call) -> bool:
    """Given that `decide` lets this call through."""
    if rules.role is Role.ALLOCATION or not involves_device(policy, call):
        return True
    limit, result = element_limit(policy), most_result_elements(call)
    if not all(0 < most_elements(tensor) <= limit for _, tensor in call.tensors):
        return False  # a tensor with no elements can still have a dimension of any length
    # Unless arguments set its sizes, each dimension of a result is one of an operand's.
    can_outgrow = sized_result(call.op) or any(each.max_elements is not None for each in policy.limits)
    if rules.shape_of is not None and can_outgrow and (result is None or result > limit):
        return False
    return all(is_ruled_out(rule, call, result) for rule, _ in rules.rules)
