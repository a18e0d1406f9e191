"""What has been seen of a device: which kinds of call are healthy and which are not, in terms that a rule can use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call, dtype_name
from dispatchguard.policy.ops.names import plain
from dispatchguard.policy.ops.roles import SELECTORS
from dispatchguard.policy.ops.shapes import result_shape, shape_function
from dispatchguard.policy.ops.signatures import MODES
from dispatchguard.verification.tolerances import is_inexact

HEALTHY = "healthy"
UNFORESEEN = "unforeseen"  # an empty result that the shapes do not predict
# (argument, key of a test or "" for equality, value)
Fact = tuple[str, str, Any]


class CallFeatures(NamedTuple):
    op: str
    dtype: str
    layout: str  # "plain", "strided", "offset", "empty", "empty result" or UNFORESEEN
    holder: str = ""  # the argument with that dtype, where an index or a mask could be taken for it
    facts: frozenset[Fact] = frozenset()
    size_class: int = 0  # bits in the largest operand's element count

    def coarse(self) -> CallFeatures:
        """What is left to go by when like calls cannot all be tried."""
        return self._replace(facts=self.facts if self.layout == UNFORESEEN else frozenset(), size_class=0)


class Observation(NamedTuple):
    features: CallFeatures
    kind: str  # HEALTHY, "wrong", "refuses", "aborts" or "hangs"
    detail: str = ""
    example: dict[str, Any] | None = None  # arguments, as a rule file writes them


class Observations:
    def __init__(self) -> None:
        self._observations: dict[tuple[CallFeatures, str], Observation] = {}

    def add(self, observation: Observation) -> bool:
        """Returns whether this is news."""
        return self._observations.setdefault((observation.features, observation.kind), observation) is observation

    def __iter__(self) -> Iterator[Observation]:
        return iter(list(self._observations.values()))


def _layout(call: Call, has_empty_result: bool) -> str:
    operands = call.operands
    if any(tensor.numel() == 0 for tensor in operands):
        return "empty"
    if 0 in (result_shape(call, shape_function(call.op)) or ()):
        return "empty result"
    if has_empty_result and "dynamic_output_shape" not in call.op.tags:
        return UNFORESEEN
    if not all(tensor.is_contiguous() for tensor in operands):
        return "strided"
    return "offset" if any(tensor.storage_offset() for tensor in operands) else "plain"


def _facts(call: Call, dtype: torch.dtype, layout: str) -> Iterator[Fact]:
    for name, argument in call.op.arguments.items():
        value = call[name]
        if argument.is_out or name in ("device", "layout", "pin_memory", "generator"):
            continue
        if argument.type.startswith("Optional"):
            yield name, "given", value is not None
        if isinstance(value, bool | str) and "number" not in argument.type and "Tensor" not in argument.type:
            yield name, "", value
        elif isinstance(value, torch.dtype | torch.memory_format):
            yield name, "", plain(str(value))
        elif isinstance(value, Tensor):
            yield from [(name, "dtype", dtype_name(value.dtype))] * (value.dtype != dtype)
            yield from [(name, "rank", 0)] * (value.dim() == 0)
        elif name in MODES and isinstance(value, int):
            yield name, "", value
        elif name == "padding" and isinstance(value, list) and any(value):
            yield name, "above", 0
        elif layout == UNFORESEEN and argument.type == "int" and name != "dim" and value == 0:
            yield name, "", 0


def features_of(call: Call, has_empty_result: bool = False) -> CallFeatures:
    operands = [(argument.name, tensor) for argument, tensor in call.tensors if not argument.is_out]
    data = [(name, tensor) for name, tensor in operands if name not in SELECTORS] or operands
    holder, dtype = (data[0][0], data[0][1].dtype) if data else ("", call.get("dtype"))
    is_ambiguous = len(data) < len(operands) and not is_inexact(dtype)
    if not operands and call.tensors:  # a rule's `dtypes` does not look at `out=`
        holder, dtype, is_ambiguous = call.tensors[0][0].name, call.tensors[0][1].dtype, True
    layout = _layout(call, has_empty_result)
    return CallFeatures(
        call.op.name,
        dtype_name(dtype) if dtype else "",
        layout,
        holder if is_ambiguous else "",
        frozenset(_facts(call, dtype, layout)),
        max((tensor.numel().bit_length() for _, tensor in operands), default=0),
    )


def _written(value: Any) -> Any:
    if isinstance(value, Tensor):
        parts = [f"{dtype_name(value.dtype)}[{','.join(map(str, value.shape))}]"]
        parts += [] if value.is_contiguous() else [f"strides={','.join(map(str, value.stride()))}"]
        parts += [f"offset={value.storage_offset()}"] if value.storage_offset() else []
        return " ".join(parts + ["cpu"] * value.is_cpu)
    if isinstance(value, list | tuple):
        return [_written(item) for item in value]
    if isinstance(value, complex):
        return value.real  # TOML has no complex numbers
    if isinstance(value, torch.device):
        return value.type
    return value if isinstance(value, int | float | str) else plain(str(value))


def example_of(call: Call) -> dict[str, Any]:
    """The inverse of `policy.rules.examples.example_call`."""

    def is_needed(argument: Argument, value: Any) -> bool:
        if value is None or isinstance(value, torch.Generator):
            return False
        return "Tensor" in argument.type or argument.required or value != argument.default

    return {name: _written(call[name]) for name, each in call.op.arguments.items() if is_needed(each, call[name])}
