"""Turns a rule's conditions into one function of a call."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import torch
from msgspec.structs import asdict

from dispatchguard._torch.operators import Operator
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import did_you_mean, parse_dtype, plain
from dispatchguard.policy.ops.shapes import Shape, result_shape, shape_function
from dispatchguard.policy.rules import vulkan_predicates  # noqa: F401 - adds its predicates
from dispatchguard.policy.rules.predicates import PREDICATES, Predicate, bind
from dispatchguard.policy.rules.schema import Expected, Rule, Test

Check = Callable[[Any], bool]

TENSOR_FACTS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda tensor: tensor.dtype,
    "rank": lambda tensor: len(tensor.shape),
    "elements": lambda tensor: prod(tensor.shape),
    "bytes": lambda tensor: prod(tensor.shape) * tensor.dtype.itemsize,
    "longest_dim": lambda tensor: reduce(torch.sym_max, tensor.shape or (1,)),
    "offset": lambda tensor: tensor.storage_offset(),
    "contiguous": lambda tensor: tensor.is_contiguous(),
    "on_cpu": lambda tensor: tensor.is_cpu,
}
_NOT_OF_RESULTS = {"offset", "contiguous", "on_cpu"}


class Result(NamedTuple):
    """What can be known of a result before it exists."""

    shape: Shape
    dtype: torch.dtype


def keys_given(test: Test) -> dict[str, Any]:
    return {key: value for key, value in asdict(test).items() if value is not None}


def _all(checks: list[Check]) -> Check:
    if len(checks) == 1:
        return checks[0]

    def holds(value: Any) -> bool:
        for check in checks:  # noqa: SIM110 - a generator costs more than most checks, on every call of the op
            if not check(value):
                return False
        return True

    return holds


def _equals(expected: Any, of_dtype: bool) -> Check:
    if of_dtype:
        dtype = parse_dtype(str(expected))
        return lambda value: value is dtype
    if isinstance(expected, str):
        return lambda value: plain(str(value)) == plain(expected)
    if isinstance(expected, list):
        return lambda value: isinstance(value, list | tuple) and list(value) == expected
    # `dim = 0` should match `sum(x, 0)`, which arrives as [0].
    return lambda value: not isinstance(value, torch.Tensor) and value in (expected, [expected])


def _compare(holds: Check) -> Check:
    def check(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(check, value))
        return isinstance(value, int | float | torch.SymInt) and holds(value)

    return check


def _of_tensor(fact: Callable[[Any], Any], holds: Check) -> Check:
    def check(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(check, value))
        return hasattr(value, "shape") and holds(fact(value))

    return check


def _size(dim: str, expected: Expected) -> Check:
    try:
        at = int(dim)
    except ValueError:
        raise RuleError(f"the keys of `size` are dimensions such as 0 or -1, not {dim!r}") from None
    holds = compile_test(expected)
    return _of_tensor(lambda tensor: tensor.shape, lambda shape: -len(shape) <= at < len(shape) and holds(shape[at]))


def _one_key(key: str, wanted: Any, of_dtype: bool) -> Check:
    match key:
        case "above":
            return _compare(lambda number: number > wanted)
        case "below":
            return _compare(lambda number: number < wanted)
        case "one_of" | "none_of":
            options = [_equals(option, of_dtype) for option in wanted]
            return lambda value: any(option(value) for option in options) is (key == "one_of")
        case "given":
            return lambda value: (value is not None) is wanted
        case "length":
            holds = compile_test(wanted)
            return lambda value: isinstance(value, list | tuple) and holds(len(value))
        case "size":
            return _all([_size(dim, expected) for dim, expected in wanted.items()])
    return _of_tensor(TENSOR_FACTS[key], compile_test(wanted, of_dtype=key == "dtype"))


def compile_test(expected: Expected, of_dtype: bool = False) -> Check:
    if not isinstance(expected, Test):
        return _equals(expected, of_dtype)
    return _all([_one_key(key, wanted, of_dtype) for key, wanted in keys_given(expected).items()])


def argument_named(op: Operator, name: str) -> str | None:
    return next((actual for actual in op.arguments if actual.lower() == name.lower()), None)


def _argument_test(op: Operator, name: str, expected: Expected) -> Predicate:
    holds = compile_test(expected, of_dtype="ScalarType" in op.arguments[name].type)
    return lambda call: holds(call[name])


def _dtype_test(dtypes: frozenset[torch.dtype]) -> Predicate:
    return lambda call: any(tensor.dtype in dtypes for tensor in call.operands) or call.get("dtype") in dtypes


def _operand_test(test: Test) -> Predicate:
    holds = compile_test(test)
    return lambda call: any(map(holds, call.operands))


def _result_test(op: Operator, test: Test) -> Predicate:
    if unknowable := _NOT_OF_RESULTS & keys_given(test).keys():
        raise RuleError(f"{min(unknowable)!r} cannot be known of a result")
    holds, shape_of = compile_test(test), shape_function(op)

    def check(call: Call) -> bool:
        if (shape := result_shape(call, shape_of)) is None:
            return False
        dtype = call.get("dtype") or (call.operands[0].dtype if call.operands else torch.get_default_dtype())
        return holds(Result(shape, dtype))

    return check


def compile_rule(rule: Rule, op: Operator) -> Predicate | None:
    """The rule's conditions for one overload, or None where that overload lacks what they speak of."""
    checks = [_dtype_test(frozenset(map(parse_dtype, rule.dtypes)))] if rule.dtypes else []
    for written, expected in rule.when.items():
        if (name := argument_named(op, written)) is None:
            return None
        checks.append(_argument_test(op, name, expected))
    if rule.operand is not None:
        checks.append(_operand_test(rule.operand))
    if rule.result is not None:
        if shape_function(op) is None:
            return None
        checks.append(_result_test(op, rule.result))
    if rule.predicate:
        if (name := plain(rule.predicate)) not in PREDICATES:
            raise RuleError(f"unknown predicate {rule.predicate!r}{did_you_mean(name, PREDICATES)}")
        checks.append(bind(PREDICATES[name], rule.parameters))
    return _all(checks)
