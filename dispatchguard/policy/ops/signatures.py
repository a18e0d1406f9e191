"""Keys that stand for a call's metadata, at four grains.

- EXACT: all that `decide` can read.
- SHAPE: the same, but for the exact offsets and the values of fractions. Each is checked once, while there is time.
- SIGNATURE: a class of shapes. It has dtypes, layouts and flags, and what kernels branch on in sizes and integers:
  being 1, alignment, and the nearest powers of two. Calls of one SHAPE have one SIGNATURE.
- PLACES: flags, and which tensors are on the CPU. That is all that matters of a trusted op once it has been checked.

They are computed for every op of a model, so each is straight-line Python made from the op's schema. Nothing from a
rule file becomes code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from math import gcd, inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction, tracing_state
from dispatchguard._torch.operators import Argument, Operator
from dispatchguard._torch.tensors import as_readable
from dispatchguard.policy.ops.call import Call

KeyFunction = Callable[[tuple[Any, ...], dict[str, Any]], Hashable]

# Integer arguments that choose a code path.
MODES = frozenset({"reduction", "mode", "interpolation_mode", "padding_mode"})
_FLAG_NAMES = MODES | {"dim", "groups"}
_FLAG_TYPES = ("bool", "str", "ScalarType", "MemoryFormat", "Device", "Layout")
_SEQUENCES = (list, tuple)  # `list | tuple` would be built at each call
_MAX_NAMED = 4096
_ALIGNMENT = 8  # in elements


class Grain(NamedTuple):
    """Python expressions about `{0}`."""

    tensor: str
    tensors: str  # about a list of `tensor` expressions, `{1}`
    size: str  # about a number of elements


_ALIGNED = f"gcd(offset, {_ALIGNMENT})"
EXACT = Grain("{0}.dtype, {0}.shape, {0}.stride(), {0}.storage_offset(), {0}.is_cpu", "tuple({1})", "")
SHAPE = Grain(
    "{0}.dtype, {0}.shape, {0}.stride(), (offset := {0}.storage_offset()) and (gcd(offset, 256), "
    "offset.bit_length()), {0}.is_cpu, {0}.nbytes",  # which raises for a sparse tensor, whose strides pass for expanded
    "tuple({1})",
    "{0}.bit_length()",
)
# A set for a list, so that a thousand parameters make few signatures.
SIGNATURE = Grain(
    "{0}.dtype, SIZES[{0}.shape], {0}.is_contiguous() or ORDERS[{0}.stride()], "
    f"(offset := {{0}}.storage_offset()) and {_ALIGNED}, {{0}}.is_cpu",
    "frozenset({1}), len({0}).bit_length()",
    "{0}.bit_length()",
)
PLACES = Grain("{0}.is_cpu", "frozenset({1})", "None")


class _Names(dict[tuple[int, ...], Hashable]):
    """A cache of a function of sizes or strides, which costs one subscript."""

    def __init__(self, name: Callable[[tuple[int, ...]], Hashable]) -> None:
        self._name = name

    def __missing__(self, numbers: tuple[int, ...]) -> Hashable:
        if len(self) > _MAX_NAMED:
            self.clear()
        return self.setdefault(numbers, self._name(numbers))


def _stride_order(strides: tuple[int, ...]) -> str:
    """Names a layout by its dimensions, slowest first, those that are expanded, and whether any has unit stride."""
    dims = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return " ".join(str(dim) if strides[dim] else f"{dim}=0" for dim in dims) + " gaps" * (1 not in strides)


def _magnitude(count: int) -> int:
    """Each power of two has a number of its own, and so does each stretch between two of them."""
    return count and count.bit_length() + (count - 1).bit_length()


def _size_class(shape: tuple[int, ...]) -> str:
    alignments = (gcd(size, _ALIGNMENT) for size in shape[-2:])
    return f"{[*map(_magnitude, shape)]} {[*alignments]} {_magnitude(prod(shape))}"


def _notable(number: Any) -> Any:
    """Whole numbers and halves may choose a kernel, as in `pow`. Other fractions change from step to step."""
    if type(number) is float:
        return float if number * 2 % 1 > 0 or number != number else (number,)
    if isinstance(number, _SEQUENCES):
        return tuple(map(_notable, number))
    return complex if type(number) is complex else number if type(number) is not bool else str(number)


def _number_class(number: Any) -> Any:
    if isinstance(number, _SEQUENCES):
        return tuple(map(_number_class, number))
    if type(number) is int:
        return _magnitude(number) if number >= 0 else -_magnitude(-number)
    if type(number) is float and number.is_integer():
        return float, _number_class(int(number))
    return _notable(number) if type(number) is not float or not 1 < abs(number) < inf else float


def _frozen(value: Any) -> Any:
    # The type too: 1, 1.0 and True are equal, and promote differently.
    return tuple(map(_frozen, value)) if isinstance(value, _SEQUENCES) else (type(value), value)


NAMES: dict[str, Any] = {
    "PLAIN": frozenset({Tensor, torch.nn.Parameter}),
    "BARE": frozenset({type(None), bool, int, float, complex}),
    "ORDERS": _Names(_stride_order),
    "SIZES": _Names(_size_class),
    "default_dtype": torch.get_default_dtype,
    "frozen": _frozen,
    "gcd": gcd,
    "notable": _notable,
    "number_class": _number_class,
    "prod": prod,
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


def shape_holds_all(call: Call) -> bool:
    """Whether every call of this one's SHAPE has its EXACT key too: it has no offset, fraction or factory's size."""

    def is_held(value: Any) -> bool:
        if isinstance(value, _SEQUENCES):
            return all(map(is_held, value))
        if isinstance(value, Tensor):
            return not value.storage_offset()
        return type(value) not in (float, complex) and not (type(value) is int and call.op.takes_device)

    with NoTorchFunction():
        return is_held(call.args) and is_held([*call.kwargs.values()])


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
    is_number = any(word in argument.type for word in ("int", "float", "number", "complex"))
    if grain is EXACT:
        return None if not is_number else f"frozen({value})" if is_list else f"type({value}), {value}"
    if argument.name == "size" and holds_size(op):
        exact = f", tuple({value})" if grain is SHAPE and not op.takes_device else ""
        return f"len({value}), {grain.size.format(f'prod({value})')}{exact}"
    # A factory launches no kernel itself, so only the types of its numbers matter.
    if grain is PLACES or op.takes_device or not is_number:
        return f"type({value})" if "number" in argument.type else None
    if grain is SIGNATURE:
        return f"number_class({value})"
    if "int" in argument.type:
        return as_tuple if is_list else value
    return f"{value} if {value} is None or type({value}) is int else notable({value})"


def key_source(op: Operator, grain: Grain) -> tuple[list[str], dict[str, Any]]:
    """Statements that set `key` from `args` and `kwargs`, and the names that they use.

    They raise for a tensor that has no strides, and while torch.jit.trace is recording.
    """
    facts = grain.tensor
    for key, fact in (("Conjugate", "is_conj"), ("Negative", "is_neg")):
        if op.has_kernel(key):  # torch resolves the bit for any other op
            facts += f", {{0}}.{fact}()"

    def statements() -> Iterator[str]:
        parts = ["default_dtype()"] if op.takes_device else []
        if grain is not PLACES and op.tensor_arguments:
            yield "if tracing_state(): raise LookupError"  # torch.jit.trace would record `shape`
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
