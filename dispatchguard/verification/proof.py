"""What agreement with the CPU proves, going by the values that a call was given and those that it made."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dispatchguard.policy.ops.roles import SELECTORS
from dispatchguard.verification.tolerances import is_inexact, shows_change, thinned, widened

_NEAR = 0.2  # the widest tolerance of any dtype
MASKS = frozenset({"attn_mask", "attn_bias"})
# These may rightly hold infinities, or memory that was never written.
NOT_DATA = MASKS | {"logsumexp", "philox_seed", "philox_offset"}


def tells(output: Tensor, earlier: Tensor | None = None) -> bool:
    """Whether some element would differ if the kernel wrote zeros, NaN or nothing."""
    if earlier is not None:
        return bool(shows_change(output, earlier).any())
    return bool((widened(output).nan_to_num(0, 0, 0) if is_inexact(output.dtype) else output).any())


def echoes(output: Tensor, operand: Tensor) -> bool:
    """Whether the output is within a few percent of the operand, or of one value, throughout."""
    if output.numel() < 2 or not output.is_floating_point():
        return output.shape == operand.shape and output.dtype == operand.dtype and torch.equal(output, operand)
    values = widened(output)
    likes = [values.flatten()[0], *([widened(operand)] if output.shape == operand.shape else [])]
    return any(bool(((values - like).abs() <= _NEAR * values.abs()).all()) for like in likes)


def edges(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """The first and the last row, column, batch and so on. That is where padding lies."""
    first = tensors[0]
    dims = [dim for dim in range(first.dim()) if first.shape[dim] > 1 and first.stride(dim)]
    yield from ([tensor.select(dim, end) for tensor in tensors] for dim in dims for end in (0, -1))
    if not dims:
        yield list(tensors)


def is_weak(name: str, tensor: Tensor) -> bool:
    """Whether a kernel could ignore or misread much of this operand, and still give the right result."""
    if not tensor.numel() or name in NOT_DATA:
        return False
    values = widened(tensor.resolve_conj().resolve_neg())
    if name in SELECTORS and not is_inexact(values.dtype) and values.dtype != torch.bool:
        return 2 * thinned(values, 64).unique().numel() <= min(values.numel(), 8)
    least, most = map(float, (values.abs() if values.is_complex() else values.float()).aminmax())
    if not -torch.inf < least <= most < torch.inf or (least == most and (values.numel() > 1 or not least)):
        return True
    if not least <= 0 <= most:
        return False
    return 4 * int(values.count_nonzero()) < values.numel() or not all(edge.any() for (edge,) in edges(values))
