"""The independent dimensions of a call: a slice of its result is the result of the call on slices of its operands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.subscripts import subscripts_of

# The name of an argument, and the place in it if it is a list.
Operand = tuple[str, int]
# A letter, "_", or for one of the dimensions under "*", its place counted from the last of them.
Label = str | int
_GROUPS = "%"


class Axis(NamedTuple):
    """A dimension along which a call can be cut, and where it lies in each operand and result."""

    size: int
    operands: dict[Operand, int]  # the dimension to cut; any other operand is used whole
    results: dict[int, int]  # by position; any other result, such as a weight's gradient along the batch, is no slice
    is_grouped: bool = False  # `size` counts groups, and each dimension is some multiple of it
    label: Label = ""

    def narrow(self, tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
        step = tensor.shape[dim] // self.size
        return tensor.narrow(dim, start * step, length * step)

    def fits(self, tensor: Tensor, dim: int) -> bool:
        if dim >= tensor.dim():
            return False
        return tensor.shape[dim] % self.size == 0 if self.is_grouped else tensor.shape[dim] == self.size


def axes_of(call: Call) -> list[Axis]:
    """The call's axes longer than 1, outermost first. Empty if the op is unknown or its operands do not fit."""
    try:
        return [axis for axis in _axes(call).values() if axis.size > 1 and axis.results]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return []


def narrowed(call: Call, axis: Axis, start: int, length: int) -> Call:
    """The call on views of its operands. An `out=` tensor that is not cut gives way to an empty one."""
    changes: dict[str, Any] = {}
    for argument, (name, member), tensor in members(call):
        if (name, member) in axis.operands:
            part = axis.narrow(tensor, axis.operands[name, member], start, length)
        elif argument.is_out:
            part = tensor.new_empty(0)
        else:
            continue
        if isinstance(call[name], Tensor):
            changes[name] = part
        else:
            changes.setdefault(name, list(call[name]))[member] = part

    def cut(size: int, labels: list[Label]) -> int:
        return size // axis.size * length if labels == [axis.label] else size

    for name, term in _terms(call, "=").items():
        if isinstance(sizes := call.get(name), int):
            changes[name] = cut(sizes, [term])
        elif sizes:  # `input_size` or `bias_sizes`
            at = _labels(term, _leading_rank(call))
            changes[name] = [cut(size, at[dim : dim + 1]) for dim, size in enumerate(sizes)]
    return call.replace(**changes)


def members(call: Call) -> Iterator[tuple[Argument, Operand, Tensor]]:
    """Every tensor of the call, with the key that an axis knows it by."""
    for argument in call.op.tensor_arguments:
        value = call[argument.name]
        for member, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(item, Tensor):
                yield argument, (argument.name, member), item


def _terms(call: Call, separator: str) -> dict[str, str]:
    return _parsed(subscripts_of(call) or "", separator)


@lru_cache(maxsize=1024)
def _parsed(subscripts: str, separator: str) -> dict[str, str]:
    entries = (entry.partition(separator) for entry in subscripts.partition("->")[0].split())
    return {name: term for names, found, term in entries if found for name in names.split(",")}


def _leading_rank(call: Call) -> int:
    """How many dimensions "*" stands for."""
    terms = _terms(call, ":")
    ranks = (
        tensor.dim() - len(term.lstrip("?0*"))
        for argument, tensor in call.tensors
        if not argument.is_out and "*" in (term := terms[argument.name])
    )
    return max([0, *ranks])


def _labels(term: str, leading_rank: int) -> list[Label]:
    leading = range(-leading_rank, 0) if "*" in term else ()
    return [*leading, *term.strip("?0*~")]


def _dims(term: str, tensor: Tensor, leading_rank: int, may_broadcast: bool) -> dict[Label, int]:
    """Where each label is in the tensor."""
    labels = _labels(term, leading_rank)
    spare = tensor.dim() - len(labels)
    if (spare > 0 and not term.endswith("~")) or (spare < 0 and not may_broadcast):
        raise ValueError("the rank does not fit")
    placed = enumerate(labels[max(-spare, 0) :])
    return {label: dim for dim, label in placed if label != "_" and not (may_broadcast and tensor.shape[dim] == 1)}


def _group_count(call: Call) -> int:
    return call.get("groups") or call.get("group") or call["key"].shape[-3]


def _axes(call: Call) -> dict[Label, Axis]:
    subscripts = subscripts_of(call)
    if subscripts is None or not call.is_strided or any(tensor.is_nested for _, tensor in call.tensors):
        return {}
    terms, rank, axes = _parsed(subscripts, ":"), _leading_rank(call), dict[Label, Axis]()
    outs = []
    for argument, operand, tensor in members(call):
        if argument.is_out:
            outs.append((operand, tensor))
            continue
        term = terms[argument.name]  # an operand that the table does not know leaves the call without axes
        if term.startswith("0") and tensor.shape == (0,):
            continue
        may_broadcast = term.startswith("?") and not argument.written
        dims = _dims(term, tensor, rank, may_broadcast)
        for label, dim in dims.items():
            size = _group_count(call) if label == _GROUPS else tensor.shape[dim]
            axis = axes.setdefault(label, Axis(size, {}, {}, label == _GROUPS, label))
            if not axis.fits(tensor, dim):
                raise ValueError("the sizes do not fit")
            axis.operands[operand] = dim

    results = subscripts.partition("->")[2].split()
    wanted = call.get("output_mask") or call.get("grad_input_mask") or [True] * call.op.result_count
    for position, (term, is_wanted) in enumerate(zip(results, wanted, strict=False)):
        dims = {label: dim for dim, label in enumerate(_labels(term, rank)) if label in axes and is_wanted}
        for label, dim in dims.items():
            axes[label].results[position] = dim
        for operand, out in outs[position : position + 1]:
            has_rank = out.dim() == len(_labels(term, rank)) or term.endswith("~")
            if has_rank and all(axes[label].fits(out, dim) for label, dim in dims.items()):
                for label, dim in dims.items():  # any other `out=` tensor is yet to be resized
                    axes[label].operands[operand] = dim
    return dict(sorted(axes.items(), key=lambda item: min(item[1].results.items(), default=(0, 0))))
