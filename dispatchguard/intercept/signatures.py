"""Sorts an op's calls into kinds that take the same path through a kernel.

Under `verify` this runs for every op, so it is written out as straight-line Python, as a screen is.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable
from math import prod
from typing import Any

from torch import Tensor

from dispatchguard._torch.operators import Argument, Operator
from dispatchguard.policy.screen_code import Screen, fetch
from dispatchguard.verification.observations import MODES

Signature = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]

_FLAG_TYPES = ("bool", "str", "ScalarType", "MemoryFormat", "Device")
_FLAG_NAMES = MODES | {"dim", "groups"}  # other numbers are data
_OF_TENSOR = (
    "({0}.dtype, {0}.is_cpu, {0}.numel().bit_length(), {0}.is_contiguous() or order({0}), not {0}.storage_offset())"
    " if isinstance({0}, Tensor) else type({0})"
)


def _order(tensor: Tensor) -> Hashable:
    """Which dimension runs fastest, and whether any is expanded."""
    strides = tensor.stride()
    return strides.index(1) if 1 in strides else -1, 0 in strides


def _part(op: Operator, argument: Argument) -> str | None:
    """What the signature keeps of `value`."""
    is_list = "List" in argument.type
    if "Tensor" in argument.type:
        # A set, so that a list of a thousand parameters has few signatures.
        return f"frozenset([{_OF_TENSOR.format('t')} for t in value or ()])" if is_list else _OF_TENSOR.format("value")
    if argument.name in _FLAG_NAMES or any(word in argument.type for word in _FLAG_TYPES):
        return "tuple(value or ())" if is_list else "value"
    if is_list and argument.name in ("size", "input_sizes"):
        return "prod(value or ()).bit_length()"
    return "int(value).bit_length()" if (op.packet, argument.name) == ("aten.arange", "end") else None


def write_signature(op: Operator, settled: Container[Hashable], screen: Screen) -> tuple[Signature, Screen]:
    """The op's signature, and a screen that also stops each call whose signature is not in `settled`.

    A signature holds dtypes, layouts, size classes and flags. It is None for tensors that have no strides.
    """
    parts = [(argument, part) for argument in op.arguments.values() if (part := _part(op, argument))]
    steps = [f"{next(fetch(argument))}; part{at} = {part}" for at, (argument, part) in enumerate(parts)]
    key = f"key = ({''.join(f'part{at}, ' for at in range(len(parts)))})"
    body = "\n".join(["    try:", *(f"        {line}" for line in (*steps, key)), "    except ERRORS: key = None"])
    source = f"def signature(args, kwargs):\n{body}\n    return key\n"
    source += f"def clears(args, kwargs):\n{body}\n    return key in settled and screen(args, kwargs)\n"
    names: dict[str, Any] = {"Tensor": Tensor, "order": _order, "prod": prod, "settled": settled, "screen": screen}
    names["ERRORS"] = RuntimeError, ArithmeticError, TypeError, ValueError
    exec(compile(source, f"<signature of {op.name}>", "exec"), names)
    return names["signature"], names["clears"]
