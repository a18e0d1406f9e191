"""Builds calls from the compact text of a rule's `example`, such as `float32[2,3] strides=1,2 offset=4 cpu`."""

from __future__ import annotations

import re
from typing import Any

import torch

from dispatchguard._torch.operators import Argument, Operator
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import Catalogue, did_you_mean, op_key, parse_dtype, plain
from dispatchguard.policy.ops.shapes import span
from dispatchguard.policy.rules.conditions import argument_named
from dispatchguard.policy.rules.schema import Example

_TENSOR = re.compile(
    r"(?P<dtype>[\w.]+)\s*\[(?P<shape>[\d,\s]*)\]"
    r"(\s+strides=(?P<strides>[\d,]+))?(\s+offset=(?P<offset>\d+))?(?P<cpu>\s+cpu)?",
    re.IGNORECASE,
)


def _integers(text: str | None) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text or "")]


def parse_tensor(text: str) -> torch.Tensor:
    """A meta tensor, which stands for one on the device, or a CPU tensor of zeros."""
    if not (match := _TENSOR.fullmatch(text.strip())):
        raise RuleError(f"{text!r} describes no tensor; write one such as 'float32[2,3]'")
    shape, dtype, offset = _integers(match["shape"]), parse_dtype(match["dtype"]), int(match["offset"] or 0)
    strides = _integers(match["strides"]) or torch.empty(shape, device="meta").stride()
    if len(strides) != len(shape):
        raise RuleError(f"{text!r} needs one stride for each dimension")
    size = offset + span(shape, strides)
    return torch.zeros(size, dtype=dtype, device="cpu" if match["cpu"] else "meta").as_strided(shape, strides, offset)


def _value(argument: Argument, written: Any) -> Any:
    if isinstance(written, list):
        return [_value(argument, item) for item in written]
    if not isinstance(written, str):
        return written
    if plain(written) == "none":
        return None
    if "Tensor" in argument.type:
        return parse_tensor(written)
    if "Device" in argument.type:
        return torch.device("cpu" if plain(written) == "cpu" else "meta")
    if "ScalarType" in argument.type:
        return parse_dtype(written)
    return getattr(torch, plain(written)) if "MemoryFormat" in argument.type or "Layout" in argument.type else written


def call_of(op: Operator, written: dict[str, Any]) -> Call:
    """A call as the dispatcher would deliver it. An argument that has no default and is not given is None."""
    values = {}
    for key, value in written.items():
        if (name := argument_named(op, key)) is None:
            raise RuleError(f"{op.name} has no argument {key!r}{did_you_mean(key, op.arguments)}")
        values[name] = _value(op.arguments[name], value)
    positional = [argument for argument in op.arguments.values() if not argument.keyword_only]
    args = tuple(values.pop(argument.name, argument.default) for argument in positional)
    if op.takes_device and not op.tensor_arguments:
        values.setdefault("device", torch.device("meta"))
    return Call(op, args, values)


def example_call(example: Example) -> Call:
    """The call that an example describes. An op named without an overload means its default one."""
    key = op_key(example.op)
    (op,) = Catalogue().find(key if key.count(".") > 1 else f"{key}.default")
    return call_of(op, example.args)
