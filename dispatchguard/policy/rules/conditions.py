"""A rule's conditions: how each is checked, how it is worded, and which signatures it rules out."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from msgspec.structs import asdict
from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import did_you_mean, parse_dtype, plain
from dispatchguard.policy.ops.shapes import Shape, result_shape, shape_function
from dispatchguard.policy.ops.signatures import is_flag
from dispatchguard.policy.rules import vulkan_predicates  # noqa: F401 - adds its predicates
from dispatchguard.policy.rules.predicates import PREDICATES, Predicate, bind
from dispatchguard.policy.rules.schema import Expected, Rule, Test

Check = Callable[[Any], bool]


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


def _compare(holds: Callable[[Any, Any], bool], wanted: float, of_dtype: bool) -> Check:
    def check(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(check, value))
        return isinstance(value, int | float | torch.SymInt) and holds(value, wanted)

    return check


def _is_among(is_wanted: bool, wanted: list[Any], of_dtype: bool) -> Check:
    options = [_equals(option, of_dtype) for option in wanted]
    return lambda value: any(option(value) for option in options) is is_wanted


def _length(wanted: Expected, of_dtype: bool) -> Check:
    holds = compile_test(wanted)
    return lambda value: isinstance(value, list | tuple) and holds(len(value))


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


def most_elements(tensor: Tensor) -> int:
    """Of any tensor that looks like this one in a signature."""
    return ((1 << tensor.nbytes.bit_length()) - 1) // tensor.itemsize


def exceeds(wanted: Expected | None, most: int | None) -> bool:
    """Whether only a number above `most` can pass the test."""
    return most is not None and isinstance(wanted, Test) and wanted.above is not None and wanted.above >= most


class TestKey(NamedTuple):
    """All that is known of one key of a test."""

    wording: str  # of the subject `{0}`; a nested test continues it
    compile: Callable[[Any, bool], Check]  # from what the file asks for, and whether the subject is a dtype
    # From the same and a tensor: whether every tensor that looks like it in a signature fails.
    rules_out: Callable[[Any, Tensor], bool] | None = None  # None: this is no fact about tensors
    of_results: bool = True  # whether it can be known of a result that does not exist yet


def _fact(
    name: str,
    read: Callable[[Any], Any],
    most: Callable[[Tensor], int | None] | None = None,
    of_results: bool = True,
) -> TestKey:
    """A fact about a tensor. A signature holds the fact itself, or else tells the `most` that it can be."""

    def compile_fact(wanted: Expected, of_dtype: bool = False) -> Check:
        return _of_tensor(read, compile_test(wanted, of_dtype=name == "dtype"))

    def rules_out(wanted: Expected, tensor: Tensor) -> bool:
        return exceeds(wanted, most(tensor)) if most else not compile_fact(wanted)(tensor)

    return TestKey(f"{{0}}.{name}", compile_fact, rules_out, of_results)


TEST_KEYS = {
    "above": TestKey("{0} > {1}", partial(_compare, operator.gt)),
    "below": TestKey("{0} < {1}", partial(_compare, operator.lt)),
    "one_of": TestKey("{0} in {1}", partial(_is_among, True)),
    "none_of": TestKey("{0} not in {1}", partial(_is_among, False)),
    "given": TestKey("{0}.given", lambda wanted, _: lambda value: (value is not None) is wanted),
    "length": TestKey("{0}.length", _length),
    "dtype": _fact("dtype", lambda t: t.dtype),
    "rank": _fact("rank", lambda t: len(t.shape)),
    "elements": _fact("elements", lambda t: prod(t.shape), most_elements),
    "bytes": _fact("bytes", lambda t: prod(t.shape) * t.dtype.itemsize, lambda t: most_elements(t) * t.itemsize),
    "longest_dim": _fact("longest_dim", lambda t: reduce(torch.sym_max, t.shape or (1,)), most_elements),
    "offset": _fact("offset", lambda t: t.storage_offset(), lambda t: None if t.storage_offset() else 0, False),
    "contiguous": _fact("contiguous", lambda t: t.is_contiguous(), of_results=False),
    "on_cpu": _fact("on_cpu", lambda t: t.is_cpu, of_results=False),
    "size": TestKey(
        "{0}.size({1})",
        lambda wanted, _: _all([_size(dim, expected) for dim, expected in wanted.items()]),
        lambda wanted, tensor: any(exceeds(expected, most_elements(tensor)) for expected in wanted.values()),
    ),
}


def compile_test(expected: Expected, of_dtype: bool = False) -> Check:
    if not isinstance(expected, Test):
        return _equals(expected, of_dtype)
    return _all([TEST_KEYS[key].compile(wanted, of_dtype) for key, wanted in keys_given(expected).items()])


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


def _result_dtype(call: Call) -> torch.dtype:
    return call.get("dtype") or (call.operands[0].dtype if call.operands else torch.get_default_dtype())


def _result_test(op: Operator, test: Test) -> Predicate:
    if unknowable := [key for key in keys_given(test) if not TEST_KEYS[key].of_results]:
        raise RuleError(f"{min(unknowable)!r} cannot be known of a result")
    holds, shape_of = compile_test(test), shape_function(op)

    def check(call: Call) -> bool:
        if (shape := result_shape(call, shape_of)) is None:
            return False
        return holds(Result(shape, _result_dtype(call)))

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


def _no_tensor_passes(expected: Expected, value: Any) -> bool:
    if not isinstance(expected, Test):
        return False
    if expected.given is not None and expected.given is (value is None):
        return True
    keys = ((TEST_KEYS[key].rules_out, wanted) for key, wanted in keys_given(expected).items())
    return any(rules_out and all(rules_out(wanted, t) for t in tensors_in(value)) for rules_out, wanted in keys)


def is_ruled_out(rule: Rule, call: Call, most_result_elements: int | None) -> bool:
    """Whether the rule matches no call of this signature, none of whose tensors is empty."""
    if rule.dtypes and not _dtype_test(frozenset(map(parse_dtype, rule.dtypes)))(call):
        return True
    for written, expected in rule.when.items():
        argument = call.op.arguments[argument_named(call.op, written) or written]
        if is_flag(argument) and not _argument_test(call.op, argument.name, expected)(call):
            return True
        if "Tensor" in argument.type and _no_tensor_passes(expected, call[argument.name]):
            return True
    if rule.operand is not None and all(_no_tensor_passes(rule.operand, tensor) for tensor in call.operands):
        return True
    if (result := rule.result) is not None and (most := most_result_elements) is not None:
        bounds = (
            (result.elements, most),
            (result.longest_dim, most),
            (result.bytes, most * _result_dtype(call).itemsize),
        )
        if any(exceeds(wanted, bound) for wanted, bound in bounds):
            return True
    predicate: Any = PREDICATES.get(plain(rule.predicate))
    return predicate is not None and predicate.dtypes_only and not predicate(call)
