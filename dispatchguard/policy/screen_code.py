"""Writes a screen as straight-line Python, with only the tests that its op needs.

A loop over arguments and flags took twice as long, on every op of a model. The source is made from numbers and schema
names alone; nothing from a rule file becomes code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from dispatchguard._torch.operators import Argument, Operator
from dispatchguard.policy.ops.call import NUMBERS, Call
from dispatchguard.policy.rules.predicates import Predicate
from dispatchguard.policy.signs import UNLIMITED, Bounds, Sign

Screen = Callable[[tuple[Any, ...], dict[str, Any]], bool]

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def _beyond(bounds: Bounds, fewest: int) -> str:
    tests = {
        f"not {fewest} <= value.numel() <= {bounds.elements}": fewest or bounds.elements < UNLIMITED,
        f"value.dim() > {bounds.rank}": bounds.rank < UNLIMITED,
        "value.dtype in watched": bounds.dtypes,
    }
    return " or ".join(test for test, is_needed in tests.items() if is_needed) or "False"


def fetch(argument: Argument) -> Iterator[str]:
    at = argument.position
    if argument.keyword_only:
        yield f"value = kwargs.get({argument.name!r})"
    else:
        yield f"value = args[{at}]" + ("" if argument.required else f" if len(args) > {at} else None")


def _inspection(op: Operator, argument: Argument, bounds: Bounds, signs: list[Sign]) -> Iterator[str]:
    """Lines that return False, or set `checks`, for what the argument holds."""
    yield from fetch(argument)
    if "Tensor" not in argument.type:
        yield "if value in watched: return False"
        if any(sign.dtypes for sign in signs):
            yield "if value in dtypes: checks = every"
        return
    indent = ""
    if "List" in argument.type:
        yield "for value in value or ():"
        indent = "    "
    yield f"{indent}if type(value) in PLAIN:"
    yield f"{indent}    if {_beyond(bounds, 0 if argument.is_out else bounds.fewest)}: return False"
    for sign in {sign.expression: sign for sign in signs}.values():
        if argument.position or not sign.converts:  # the first argument's dtype cannot differ from itself
            yield f"{indent}    if {sign.expression}: checks = every"
    yield f"{indent}elif value is not None{' and type(value) not in NUMBERS' * op.takes_numbers}: return False"


def _lines(op: Operator, bounds: Bounds, signs: list[Sign], has_checks: bool) -> Iterator[str]:
    yield "checks = always" if has_checks else "pass"
    for argument in op.arguments.values():
        if "Tensor" in argument.type or "ScalarType" in argument.type:
            yield from _inspection(op, argument, bounds, signs)
    if op.takes_device and not op.tensor_arguments:
        yield "if default_dtype() in watched: return False"
    elif op.takes_device and any(sign.converts for sign in signs):
        yield from fetch(op.arguments["device"])
        yield "if value is not None and value.type == 'cpu': checks = every"
    if has_checks:
        yield "if checks:"
        yield "    call = Call(op, args, kwargs)"
        yield "    for suspects in checks:"
        yield "        if suspects(call): return False"
    yield "return True"


def write_screen(op: Operator, bounds: Bounds, checks: list[tuple[Sign | None, Predicate]]) -> Screen:
    """Clears a call within the bounds that no check suspects. Checks with a sign are tried only when one shows."""
    signs = [sign for sign, _ in checks if sign is not None]
    body = "\n    ".join(_lines(op, bounds, signs, bool(checks)))
    names: dict[str, Any] = {
        "PLAIN": PLAIN,
        "NUMBERS": NUMBERS,
        "Call": Call,
        "default_dtype": torch.get_default_dtype,
        "op": op,
        "watched": bounds.dtypes,
        "dtypes": {dtype for sign in signs for dtype in sign.dtypes},
        "always": [check for sign, check in checks if sign is None],
        "every": [check for _, check in checks],
    }
    exec(compile(f"def screen(args, kwargs):\n    {body}", f"<screen of {op.name}>", "exec"), names)
    return names["screen"]
