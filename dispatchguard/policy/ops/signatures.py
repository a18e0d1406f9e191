"""Keys that stand for a call's metadata, at four grains.

- EXACT: all that `decide` can read.
- SIGNATURE: dtypes, layouts, flags, and sizes to the nearest power of two.
- CHECKED: the same with wider size classes, so that a growing cache soon stops making new ones.
- PLACES: flags, and which tensors are on the CPU. That is all that matters of a trusted op once it has been checked.

They are computed for every op of a model, so each is straight-line Python made from the op's schema. Nothing from a
rule file becomes code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction, tracing_state
from dispatchguard._torch.operators import Argument, Operator
from dispatchguard._torch.tensors import as_readable

KeyFunction = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]

# Integer arguments that choose a code path.
MODES = frozenset({"reduction", "mode", "interpolation_mode", "padding_mode"})
_FLAG_NAMES = MODES | {"dim", "groups"}
_FLAG_TYPES = ("bool", "str", "ScalarType", "MemoryFormat", "Device", "Layout")
_MAX_STRIDE_ORDERS = 4096


class Grain(NamedTuple):
    """Python expressions about `{0}`."""

    tensor: str
    tensors: str  # about a list of `tensor` expressions, `{1}`
    size: str  # about a number of bytes or elements


_LAYOUT = "{0}.is_contiguous() or ORDERS[{0}.stride()], not {0}.storage_offset(), {0}.is_cpu"
EXACT = Grain("{0}.dtype, {0}.shape, {0}.stride(), {0}.storage_offset(), {0}.is_cpu", "tuple({1})", "")
# `nbytes`, since torch.jit.trace records `numel`. A set, so that a thousand parameters make few signatures.
SIGNATURE = Grain(
    "{0}.dtype, {0}.ndim, {0}.nbytes.bit_length(), " + _LAYOUT,
    "frozenset({1}), len({0}).bit_length()",
    "{0}.bit_length()",
)
CHECKED = Grain(
    "{0}.dtype, {0}.ndim, size_class({0}.nbytes), " + _LAYOUT, "sorted(set(map(repr, {1})))", "size_class({0})"
)
PLACES = Grain("{0}.is_cpu", "frozenset({1})", "None")


class _StrideOrders(dict[tuple[int, ...], str]):
    """Names a layout by its dimensions, slowest first, those that are expanded, and whether any has unit stride."""

    def __missing__(self, strides: tuple[int, ...]) -> str:
        if len(self) > _MAX_STRIDE_ORDERS:
            self.clear()
        dims = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        name = " ".join(str(dim) if strides[dim] else f"{dim}=0" for dim in dims) + " gaps" * (1 not in strides)
        return self.setdefault(strides, name)


def _size_class(count: int) -> int:
    """Steps of 16 times up to 2^28, and of 2 times where 32-bit offsets fail."""
    bits = count.bit_length()
    return bits if bits > 28 else -(-bits // 4) * 4


def _frozen(value: Any) -> Any:
    # The type too: 1, 1.0 and True are equal, and promote differently.
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else (type(value), value)


NAMES: dict[str, Any] = {
    "PLAIN": frozenset({Tensor, torch.nn.Parameter}),
    "BARE": frozenset({type(None), bool, int, float, complex}),
    "ORDERS": _StrideOrders(),
    "default_dtype": torch.get_default_dtype,
    "frozen": _frozen,
    "prod": prod,
    "size_class": _size_class,
    "tracing_state": tracing_state,
}


def is_flag(argument: Argument) -> bool:
    """Whether a signature holds the argument's whole value. Other numbers are data."""
    is_named = (argument.name in _FLAG_NAMES and "int" in argument.type) or argument.name == "eps"
    return is_named or any(word in argument.type for word in _FLAG_TYPES)


def holds_size(op: Operator) -> bool:
    """Whether the op is a factory whose signature holds the size class and rank of its result."""
    size = op.arguments.get("size")
    return op.namespace == "aten" and size is not None and size.type == "List[int]" and not op.is_view


@cache
def _describer(facts: str) -> Callable[[Any], Hashable]:
    """For a tensor argument that holds None, a wrapped number or a subclass, whose own code must not run."""
    describe = eval(f"lambda tensor: ({facts.format('tensor')})", NAMES.copy())

    def other(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return type(value)
        with NoTorchFunction():
            return describe(as_readable(value))

    return other


def _part(op: Operator, argument: Argument, grain: Grain, facts: str, value: str) -> str | None:
    is_list, as_tuple = "List" in argument.type, f"None if {value} is None else tuple({value})"
    if "Tensor" in argument.type:
        if is_list:
            members = f"[({facts.format('t')}) if type(t) in PLAIN else other(t) for t in {value}]"
            return f"None if {value} is None else ({grain.tensors.format(value, members)})"
        return (
            f"({facts.format(value)}) if (kind := type({value})) in PLAIN else kind if kind in BARE else other({value})"
        )
    if "Generator" in argument.type:
        return f"{value} and {value}.device.type"
    if grain is EXACT and argument.type in ("List[int]", "Optional[List[int]]"):
        return as_tuple
    if is_flag(argument):
        return as_tuple if is_list else value
    if grain is EXACT:
        is_data = any(word in argument.type for word in ("int", "float", "number", "complex"))
        return None if not is_data else f"frozen({value})" if is_list else f"type({value}), {value}"
    if argument.name == "size" and holds_size(op):
        return f"len({value}), {grain.size.format(f'prod({value})')}"
    if (op.packet, argument.name) == ("aten.arange", "end") and grain is CHECKED:
        return grain.size.format(f"int({value})")
    return f"type({value})" if "number" in argument.type else None


def key_source(op: Operator, grain: Grain) -> tuple[list[str], dict[str, Any]]:
    """Statements that set `key` from `args` and `kwargs`, and the names that they use.

    They raise for a tensor that has no strides.
    """
    facts = grain.tensor
    for key, fact in (("Conjugate", "is_conj"), ("Negative", "is_neg")):
        if op.has_kernel(key):  # torch resolves the bit for any other op
            facts += f", {{0}}.{fact}()"

    def statements() -> Iterator[str]:
        parts = ["default_dtype()"] if op.takes_device else []
        if grain is EXACT:
            yield "if tracing_state(): return None"  # torch.jit.trace would record `shape`
        for at, argument in enumerate(op.arguments.values()):
            if part := _part(op, argument, grain, facts, f"a{at}"):
                parts.append(part)
                if argument.keyword_only:
                    yield f"a{at} = kwargs.get({argument.name!r})"
                else:
                    yield f"a{at} = args[{at}]" + ("" if argument.required else f" if len(args) > {at} else None")
        yield f"key = ({''.join(f'{part}, ' for part in parts)})"

    return list(statements()), NAMES | {"other": _describer(facts)}


def compile_function(source: str, names: dict[str, Any]) -> Any:
    """The function called `generated`. Its frames count as this package's, for reports and tracebacks."""
    exec(compile(source, f"{__file__}, generated", "exec"), names)
    return names["generated"]


@cache
def key_function(op: Operator, grain: Grain) -> KeyFunction:
    statements, names = key_source(op, grain)
    return compile_function("\n    ".join(["def generated(args, kwargs):", *statements, "return key"]), names)
