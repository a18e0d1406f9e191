"""Picks the parts of a large call that are recomputed on the CPU: its near corner, and its far one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard.policy.ops.axes import Axis, axes_of, members, narrowed
from dispatchguard.policy.ops.call import Call, map_tensors, tensors_in
from dispatchguard.policy.ops.shapes import attention_scores, result_shape, shape_function
from dispatchguard.remedies.cpu.mps_only_ops import as_convolution
from dispatchguard.remedies.device.convolution import stretch_of
from dispatchguard.remedies.raw_bytes import unexpanded

# In elements, of operands and results together. A call above the first is cut down to the second, and not checked if
# it stays above the third.
WHOLE_ELEMENTS = 1 << 17
TARGET_ELEMENTS = 1 << 15
MAX_ELEMENTS = 1 << 21
# One plane of a large image can be more. It is still checked, at the far end, if it is at most half of the call.
MAX_PLANE_ELEMENTS = 1 << 23
MAX_REDUCED_ELEMENTS = 1 << 24
# The time of these grows faster than their size.
MAX_LINALG_ELEMENTS = 1 << 18
MAX_SCORES = 1 << 24
_CONVOLUTIONS = "aten.convolution.default", "aten._mps_convolution.default", "aten._mps_convolution_transpose.default"
_DRAWS_BY_ELEMENT = re.compile(r"aten\.((uniform|normal|random|exponential|bernoulli)_|native_dropout)$")


class Slice(NamedTuple):
    """A part of a large call that is small enough to recompute on the CPU."""

    before: Call  # with what the operands held
    after: Call  # with what the device has written
    results: list[Any]
    whole: frozenset[int] = frozenset()  # positions of results that are no slices, such as a sum over what was cut


class WrongShape(Exception):
    pass


def elements(call: Call, results: list[Any]) -> int:
    tensors = {id(tensor): tensor for tensor in (*call.operands, *tensors_in(results))}
    return sum((unexpanded(t) if t.layout is torch.strided else t).numel() for t in tensors.values())


def _size(part: Slice) -> int:
    return elements(part.after, [result for at, result in enumerate(part.results) if at not in part.whole])


def _carried(part: Slice, axis: Axis) -> int:
    """The elements that shrink when the axis is cut."""
    operands = (tensor for _, operand, tensor in members(part.after) if operand in axis.operands)
    results = (result for at, result in enumerate(part.results) if at in axis.results and at not in part.whole)
    return sum({id(tensor): unexpanded(tensor).numel() for tensor in (*operands, *tensors_in([*results]))}.values())


def _cut(part: Slice, axis: Axis, start: int, length: int) -> Slice:
    results = list(part.results)
    for at, dim in axis.results.items():
        if isinstance(result := results[at], Tensor) and at not in part.whole and result.numel():
            if not axis.fits(result, dim):
                if at == 0:  # the others may be saved for the backward op, in a shape of the device's own
                    raise WrongShape(f"the result's shape is {list(result.shape)}, without a dimension of {axis.size}")
                continue
            results[at] = axis.narrow(result, dim, start, length)
    whole = part.whole | {at for at, result in enumerate(results) if result is part.results[at]}
    after = narrowed(part.after, axis, start, length)
    return Slice(
        after if part.before is part.after else narrowed(part.before, axis, start, length), after, results, whole
    )


def _rows_of_convolution(part: Slice, is_far: bool) -> Slice:
    """One channel of one large image is large too. Its rows overlap in the input, so they are no axis."""
    if part.after.op.name != "aten.convolution.default":
        part = Slice(whole := as_convolution(part.after), whole, part.results)
    is_transposed = part.after["transposed"]
    for dim in range(2, part.results[0].dim()):
        if (size := _size(part)) > TARGET_ELEMENTS:
            count = part.results[0].shape[dim]
            length = max(count * TARGET_ELEMENTS // size, 4 * max(part.after["stride"]) if is_transposed else 1)
            if length >= count:
                continue
            start = (count - length) * is_far
            piece, skipped = stretch_of(part.after, dim, start, length)
            if is_transposed:  # its margins are incomplete, and padding crops as much from one end as from the other
                made = result_shape(piece, shape_function(piece.op))
                assert made is not None
                beyond = max(start + made[dim] - 2 * skipped - count, 0)
                start, length = start + beyond, made[dim] - 2 * (skipped + beyond)
                padding = [skipped + beyond if at + 2 == dim else each for at, each in enumerate(piece["padding"])]
                piece = piece.replace(padding=padding)
            part = Slice(piece, piece, [part.results[0].narrow(dim, start, length)])
    return part


def _rows_of_causal_attention(part: Slice, is_far: bool) -> Slice:
    """Cuts causal attention by rows, which become independent once the mask is explicit."""
    query, keys = part.after["query"], part.after["key"].shape[-2]
    mask_name = next((name for name in ("attn_mask", "attn_bias") if name in part.after.op.arguments), None)
    plain = part.after.replace(is_causal=False)
    rows = next((axis for axis in axes_of(plain) if axis.results.get(0) == query.dim() - 2), None)
    if mask_name is None or plain[mask_name] is not None or rows is None or _size(part) <= TARGET_ELEMENTS:
        return part
    length = min(max(TARGET_ELEMENTS // keys, 2), rows.size)
    start = (rows.size - length) * is_far
    part = _cut(part._replace(before=plain, after=plain), rows, start, length)
    mask = torch.full((length, keys), -torch.inf, dtype=query.dtype, device="cpu").triu(start + 1)
    piece = part.after.replace(**{mask_name: mask})
    return part._replace(before=piece, after=piece)


def _corner(part: Slice, position: int, is_far: bool) -> Slice:
    """Cuts first what shrinks it most, and at last what is already short, while that is needed."""
    for shortest, target in ((2, TARGET_ELEMENTS), (1, MAX_ELEMENTS)):
        while (size := _size(part)) > target:
            axes = [axis for axis in axes_of(part.after) if position in axis.results and axis.size > shortest]
            if not axes:
                break
            carried, axis = max(((max(_carried(part, axis), 1), axis) for axis in axes), key=lambda each: each[0])
            length = min(max(axis.size * (target - size + carried) // carried, shortest), axis.size - 1)
            part = _cut(part, axis, (axis.size - length) * is_far, length)
        if part.after.op.name in _CONVOLUTIONS:
            part = _rows_of_convolution(part, is_far)
        elif part.after.get("is_causal") and "backward" not in part.after.op.packet:
            part = _rows_of_causal_attention(part, is_far)
    return part


def _is_affordable(part: Slice, most: int) -> bool:
    call = part.after
    if "attention" in call.op.packet and {"query", "key"} <= call.op.arguments.keys():
        return _size(part) <= most and attention_scores(call) <= MAX_SCORES
    if "linalg" in call.op.packet and "vector_norm" not in call.op.packet:
        return _size(part) <= MAX_LINALG_ELEMENTS
    # Reducing a whole tensor to a number costs little more than copying it.
    is_reduction = bool(part.results) and all(each.numel() == 1 for each in tensors_in(part.results))
    return _size(part) <= (MAX_REDUCED_ELEMENTS if is_reduction else most)


def shrunk(call: Call, most: int) -> Call | None:
    """The call on the near corner of its operands, of at most so many elements. None if it cannot be cut to that."""
    while (size := elements(call, [])) > most:
        if (axis := max((each for each in axes_of(call) if each.size > 2), key=lambda a: a.size, default=None)) is None:
            return call if size <= WHOLE_ELEMENTS else None
        call = narrowed(call, axis, 0, max(axis.size * most // size, 2))
    return call


def _last_draws(call: Slice) -> Slice | None:
    """The far end of the result of an op that draws for each element alone, such as `normal_` or dropout."""
    tensors = [*(tensor for _, tensor in call.after.tensors), *tensors_in(call.results)]
    is_plain = all(each.is_contiguous() and each.shape == tensors[0].shape for each in tensors)
    if not is_plain or not _DRAWS_BY_ELEMENT.match(call.after.op.packet):
        return None

    def end(tensor: Tensor) -> Tensor:
        return tensor.view(-1)[-TARGET_ELEMENTS // 4 :]

    before, after = (each.map_tensors(lambda _, tensor: end(tensor)) for each in (call.before, call.after))
    return Slice(before, after, map_tensors(end, call.results))


def slices_of(call: Slice) -> Iterator[Slice]:
    """The call itself if it is small; nothing if it is large and cannot be cut."""
    if _size(call) <= TARGET_ELEMENTS:
        yield call
        return
    if draws := _last_draws(call):
        yield draws
        return
    pending = [at for at, result in enumerate(call.results) if isinstance(result, Tensor)] or [0]
    while pending:
        position = pending.pop(0)
        near, far = _corner(call, position, False), _corner(call, position, True)
        if _is_affordable(far, max(MAX_ELEMENTS, min(MAX_PLANE_ELEMENTS, _size(call) // 2))):
            yield from [far] if near is call or _size(near) > MAX_ELEMENTS else [far, near]
            pending = [at for at in pending if at in near.whole]
