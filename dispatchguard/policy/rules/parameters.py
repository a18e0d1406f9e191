"""Checks a rule's `parameters`, and fills in those that it leaves out."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.names import did_you_mean, plain
from dispatchguard.policy.rules import mps_predicates  # noqa: F401 - adds its predicates
from dispatchguard.policy.rules.predicates import PREDICATES, parameter_names
from dispatchguard.policy.rules.schema import Rule

# The sizes of the pieces that `chunk` and `decompose` cut.
PIECE_SIZES = ("max_elements", "max_inner", "max_extent", "max_unfolded")


def completed(rule: Rule, lenders: Sequence[Rule]) -> Rule:
    """The rule with every parameter that it reads. A missing one takes its first value in `rules/mps.toml`."""
    name = plain(rule.predicate)
    sources = dict.fromkeys(PIECE_SIZES if rule.action in ("chunk", "decompose") else (), lenders)
    if name in PREDICATES:
        alike = [each for each in lenders if each.predicate == name]
        sources |= dict.fromkeys(parameter_names(PREDICATES[name]), alike)
    elif name and rule.parameters:
        raise RuleError(f"unknown predicate {rule.predicate!r}{did_you_mean(name, PREDICATES)}")
    usual = {
        key: next(each.parameters[key] for each in rules if key in each.parameters) for key, rules in sources.items()
    }
    for key, value in rule.parameters.items():
        if key not in usual:
            hint = did_you_mean(key, usual) or f"; its predicate and action take {', '.join(usual) or 'none'}"
            raise RuleError(f"unknown parameter {key!r}{hint}")
        if isinstance(value, list) != isinstance(usual[key], list):
            raise RuleError(f"{key!r} must be {'a number' if isinstance(value, list) else 'a list of numbers'}")
        if key in PIECE_SIZES and not (isinstance(value, int) and value > 0):
            raise RuleError(f"{key!r} must be a whole number above 0")
    return replace(rule, parameters=usual | rule.parameters)
