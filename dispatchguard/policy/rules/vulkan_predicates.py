"""Conditions of ExecuTorch's Vulkan backend that rule data cannot say. Each reads metadata only."""

from __future__ import annotations

from torch import Tensor

from dispatchguard.policy.ops.call import Call, results_of
from dispatchguard.policy.rules.predicates import predicate

# A texture's axes are a tensor's last three dimensions, from the last; the batch is stacked along the third.
_WIDTH, _HEIGHT, _CHANNELS = _AXES = (0, 1, 2)
_TEXTURE_LIMITS = (16384, 16384, 2048)
_VALUES_PER_TEXEL = 4


def _fits(tensor: Tensor, packed_axis: int) -> bool:
    if tensor.dim() > 4:
        return False
    *extents, batch = [*reversed(tensor.shape), 1, 1, 1, 1][:4]
    extents[packed_axis] = (extents[packed_axis] + _VALUES_PER_TEXEL - 1) // _VALUES_PER_TEXEL
    extents[_CHANNELS] *= batch
    return all(extent <= limit for extent, limit in zip(extents, _TEXTURE_LIMITS, strict=True))


def _reduced_axes(call: Call) -> list[int]:
    """Counted from the last dimension, and read as the partitioner reads them: an empty `dim` names none."""
    rank, dim, keepdim = call["self"].dim(), call["dim"], call["keepdim"]
    if dim == call.op.arguments["dim"].default and not keepdim:
        dim = None  # export drops trailing defaults, and no `dim` at all names every dimension
    if dim is None and rank == 2 and keepdim:
        return [_WIDTH]  # the partitioner takes the 1 by 1 result for a sign of a single row
    dims = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return [-1 - dim if dim < 0 else rank - 1 - dim for dim in dims]


@predicate
def not_along_rows(call: Call) -> bool:
    """The reduction is over anything but the last dimension alone."""
    return _reduced_axes(call) != [_WIDTH]


@predicate
def over_three_dims(call: Call) -> bool:
    """The reduction is over three dimensions or more."""
    return len(_reduced_axes(call)) > 2


@predicate
def reduction_past_texture(call: Call) -> bool:
    """A reduction that is not along rows has an input that fits no texture that it could use."""
    reduced = _reduced_axes(call)
    # Over two dimensions, the first axis that is not reduced must be the packed one.
    packed = [min(set(_AXES) - set(reduced))] if len(reduced) == 2 else _AXES
    return not_along_rows(call) and not any(_fits(call["self"], axis) for axis in packed)


def _is_pointwise_or_depthwise_1d(call: Call) -> bool:
    if call.op.packet != "aten.convolution" or call["input"].dim() != 3:
        return False
    outputs, inputs_per_group, taps = call["weight"].shape
    return taps == 1 or (inputs_per_group == 1 and outputs == call["groups"] == call["input"].shape[1])


@predicate
def past_texture(call: Call) -> bool:
    """The input or a result does not fit a texture of 16384 by 16384 by 2048 texels."""
    packed = _HEIGHT if _is_pointwise_or_depthwise_1d(call) else _CHANNELS
    return not all(_fits(tensor, packed) for tensor in call.operands[:1] + results_of(call)[:1])


@predicate
def not_one_index_into_a_vector(call: Call) -> bool:
    """The indexed tensor is not a vector, or there is more than one index."""
    return call["self"].dim() != 1 or len(call.operands) != 2


@predicate
def converts_or_broadcasts(call: Call) -> bool:
    """The source differs from the destination in dtype or shape."""
    return call["src"].dtype != call["self"].dtype or call["src"].shape != call["self"].shape


@predicate
def not_bilinear_with_border(call: Call) -> bool:
    """The sampling is not bilinear with border padding and aligned corners."""
    return (call["interpolation_mode"], call["padding_mode"], call["align_corners"]) != (0, 1, True)
