"""What some operand must show before a rule can match. Looking for that is far cheaper than trying the rule."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.ops.names import parse_dtype, plain
from dispatchguard.policy.ops.shapes import sized_result
from dispatchguard.policy.rules.schema import Rule, Test

UNLIMITED = sys.maxsize
_WIDEST_DTYPE_BYTES = 16
# Beyond these, a call is rare or so slow that judging it in full costs nothing in comparison.
_HUGE, _HIGH_RANK = 1 << 26, 4
_EVERYDAY_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool})


def _above(expected: Any) -> int:
    return int(expected.above or 0) if isinstance(expected, Test) else 0


def _longest_dim_above(test: Test) -> int:
    return max(map(_above, (test.longest_dim, *(test.size or {}).values())))


def elements_above(test: Test | None) -> int:
    """A tensor of at most this many elements cannot pass the test; 0 where the test does not say."""
    if test is None:
        return 0
    return max(_above(test.elements), _above(test.bytes) // _WIDEST_DTYPE_BYTES, _longest_dim_above(test))


def _tests(rule: Rule) -> list[Test]:
    return [test for test in (rule.operand, *rule.when.values()) if isinstance(test, Test)]


@dataclass
class Bounds:
    """A call with an operand beyond these is always judged in full."""

    fewest: int = 0
    elements: int = UNLIMITED
    rank: int = UNLIMITED
    dtypes: set[torch.dtype] = field(default_factory=set)

    def take_in(self, rule: Rule) -> bool:
        """Tightens the bounds so that the rule cannot match within them, if that excludes rare calls only."""
        dtypes = set(map(parse_dtype, rule.dtypes))
        if (elements := max(map(elements_above, _tests(rule)), default=0)) >= _HUGE:
            self.elements = min(self.elements, elements)
        elif (rank := max((_above(test.rank) for test in _tests(rule)), default=0)) >= _HIGH_RANK:
            self.rank = min(self.rank, rank)
        elif dtypes and dtypes.isdisjoint(_EVERYDAY_DTYPES):
            self.dtypes |= dtypes
        else:
            return False
        return True


class Sign(NamedTuple):
    """A Python expression about a tensor called `value` in a call whose arguments are `args`."""

    expression: str
    dtypes: frozenset[torch.dtype] = frozenset()  # what `dtypes` stands for in the expression
    converts: bool = False  # a move to the CPU, which may convert on the way, shows this sign too


_MIXED_DTYPES = Sign("value.dtype is not getattr(args[0], 'dtype', None)", converts=True)
_PREDICATE_SIGNS = {"mixed_float_dtypes": _MIXED_DTYPES, "converts_on_download": _MIXED_DTYPES}


def _facts(test: Test) -> str:
    """The cheap part of a test, the rarest fact first."""
    elements, dim = elements_above(test), _longest_dim_above(test)
    facts = {
        f"value.numel() > {elements}": elements,
        f"max(value.shape) > {dim}": dim,
        "not value.dim()": test.rank == 0,
        "value.is_cpu": test.on_cpu,
        "not value.is_contiguous()": test.contiguous is False,
        "value.storage_offset()": isinstance(test.offset, Test) and test.offset.above == 0,
    }
    return " and ".join(fact for fact, is_asked in facts.items() if is_asked)


def sign_of(rule: Rule, op: Operator) -> Sign | None:
    """An everyday trait that some operand has whenever the rule matches."""
    if sign := _PREDICATE_SIGNS.get(plain(rule.predicate)):
        return sign
    if expression := max(map(_facts, _tests(rule)), key=len, default=""):
        return Sign(expression)
    if (elements := elements_above(rule.result)) and not sized_result(op):
        # Such a result has no more elements than the product of its operands'.
        return Sign(f"value.numel() >= {int(elements ** (1 / len(op.tensor_arguments))) - 1}")
    dtypes = frozenset(map(parse_dtype, rule.dtypes))
    return Sign("value.dtype in dtypes", dtypes) if dtypes and torch.float32 not in dtypes else None


def sign_outside(rule: Rule) -> Sign | None:
    """The same for an operand of the composite around the rule's op, where shapes and strides may differ."""
    if sign := _PREDICATE_SIGNS.get(plain(rule.predicate)):
        return sign
    return Sign("value.is_cpu") if any(test.on_cpu for test in _tests(rule)) else None
