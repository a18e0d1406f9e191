"""What the `chunk` and `decompose` remedies share: their tables of recipes, their limits, and honouring `out=`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import torch

from dispatchguard._torch.operators import Operator, overloads_of
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.ops.roles import TRANSFERS
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.substitution import take_layout

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TAKING_EMPTY = TRANSFERS | aten("cat")
_CASTING_TO_OUT = aten("cat clamp clamp_ hypot hypot_ tanh")


class Limits(NamedTuple):
    """The sizes of chunks, under the names that a rule's `parameters` give them."""

    max_elements: int = 1 << 30  # well under 2^31, the least size at which some Metal kernel is known to fail
    max_inner: int = 1 << 14
    max_extent: int = 1 << 15
    max_unfolded: int = 1 << 26
    may_stay_whole: bool = True


def is_prescribed(entry: Entry) -> bool:
    """Whether a rule names ops for the remedy, which is otherwise only being tried.

    A rule's remedy serves even a call that it leaves as it is, since a call that it declines goes to the CPU.
    """
    return bool(getattr(entry, "ops", None))


class Declined(Exception):
    """A recipe cannot serve the call, and has written nothing."""


# Computes a call's results afresh, or returns the tensors that it has written.
Recipe = Callable[[Call, Limits], Any]


class Recipes:
    """For one action, the function that computes each op in another way."""

    def __init__(self) -> None:
        self._by_packet: dict[str, Recipe] = {}

    def register(self, packets: Collection[str]) -> Callable[[Recipe], Recipe]:
        """A recipe also serves the in-place forms of its ops."""

        def add(recipe: Recipe) -> Recipe:
            if taken := self._by_packet.keys() & packets:
                raise ValueError(f"{', '.join(sorted(taken))} already has a recipe")
            self._by_packet |= dict.fromkeys(packets, recipe)
            return recipe

        return add

    def apply(self, call: Call, entry: Entry, otherwise: Recipe | None = None) -> Any:
        recipe = self._by_packet.get(call.op.packet.removesuffix("_"))
        if call.op.packet not in _TAKING_EMPTY and any(tensor.numel() == 0 for tensor in call.operands):
            recipe = None
        if (recipe := recipe or otherwise) is None:
            return NotImplemented
        sizes = {name: size for name, size in getattr(entry, "parameters", {}).items() if name in Limits._fields}
        try:
            return _delivered(call, recipe(call, Limits(**sizes, may_stay_whole=is_prescribed(entry))))
        except Declined:
            return NotImplemented


CHUNK, DECOMPOSE = Recipes(), Recipes()


def require(condition: object) -> None:
    """What is declined runs on the CPU, which also has the right error for a caller's mistake."""
    if not condition:
        raise Declined


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Inside a remedy, even a `to` that changes nothing passes the dispatch mode."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _delivered(call: Call, result: Any) -> Any:
    """Puts the results where an in-place or out= form leaves them."""
    arguments = [argument for argument in call.op.written if argument.is_out or argument.name == "self"]
    if not arguments or call.op.writes_lists:
        return result
    targets, values = [call[argument.name] for argument in arguments], list(tensors_in(result))
    for argument, target, value in zip(arguments, targets, values, strict=True):
        may_cast = call.op.packet in _CASTING_TO_OUT and torch.can_cast(value.dtype, target.dtype)
        require(target.device == value.device and (target.dtype == value.dtype or may_cast))
        require(argument.is_out or target.shape == value.shape)
    for target, value in zip(targets, values, strict=True):
        if value is not target:
            take_layout(target, value)
            target.copy_(value)
    return targets[0] if len(targets) == 1 else tuple(targets)


def functional(call: Call) -> Call:
    """The same call of the overload that returns new tensors."""
    op = _functional_form(call.op)
    return Call(op, (), {name: call[name] for name in op.arguments})


@cache
def _functional_form(op: Operator) -> Operator:
    forms = overloads_of(getattr(torch.ops.aten, op.packet.removeprefix("aten.").removesuffix("_")))
    return next(form for form in forms if not form.written and form.inputs() == op.inputs())
