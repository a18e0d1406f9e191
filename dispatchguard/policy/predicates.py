"""Named conditions for what rule data cannot say. Each reads metadata only."""

from __future__ import annotations

from collections.abc import Callable

from dispatchguard.policy.call import Call

Predicate = Callable[[Call], bool]
PREDICATES: dict[str, Predicate] = {}


def predicate(function: Predicate) -> Predicate:
    PREDICATES[function.__name__] = function
    return function


@predicate
def mixed_float_dtypes(call: Call) -> bool:
    """Floating-point operands differ in dtype."""
    return len({tensor.dtype for tensor in call.operands if tensor.is_floating_point()}) > 1
