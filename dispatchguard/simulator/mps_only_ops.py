"""CPU implementations of the ops that exist for MPS alone.

They are kept apart from the guard's own twins of these ops, so that each is a check on the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch import simulator as private
from dispatchguard._torch.dispatch import AUTOGRAD, VERSION_COUNTING, keys_allowed
from dispatchguard.simulator import generator
from dispatchguard.simulator.mac import INSTALLED_TORCH

aten = torch.ops.aten


def _linear_backward(x: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Tensor | None, ...]:
    matrix = torch.atleast_2d(weight)
    rows = grad.reshape(-1, matrix.shape[0])
    return (
        (rows @ matrix.conj()).view(x.shape) if wanted[0] else None,
        (rows.T @ x.reshape(-1, matrix.shape[1]).conj()).view(weight.shape) if wanted[1] or wanted[2] else None,
        rows.sum(0) if wanted[2] else None,
    )


def _max_pool2d_backward(
    grad: Tensor, x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    _, winners = aten.max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode)
    return aten.max_pool2d_with_indices_backward(grad, x, kernel, stride, padding, dilation, ceil_mode, winners)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *args: Any, **options: Any) -> Any:
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    return private.find_op("_scaled_dot_product_attention_math")(q, k, v, mask, *args, **options)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, pad: Any, stride: Any, *rest: Any) -> Tensor:
    dilation, groups = rest
    return aten.convolution(x, weight, bias, stride, pad, dilation, False, [0], groups)


def _convolution_backward(x: Tensor, grad: Tensor, weight: Tensor, pad: Any, stride: Any, *rest: Any) -> Any:
    """Metal's leaves the third result undefined, whatever the mask asks for."""
    dilation, groups, wanted = rest
    window = (stride, pad, dilation, False, [0], groups)
    grads = aten.convolution_backward(grad, x, weight, None, *window, [*wanted[:2], False])
    return *(each if is_wanted else None for each, is_wanted in zip(grads[:2], wanted, strict=False)), None


def _transposed(x: Tensor, weight: Tensor, pad: Any, out_pad: Any, stride: Any, dilation: Any, groups: int) -> Tensor:
    return aten.convolution(x, weight, None, stride, pad, dilation, True, out_pad, groups)


def _transposed_backward(x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> Any:
    pad, out_pad, stride, dilation, groups, wanted = rest
    window = (stride, pad, dilation, True, out_pad, groups)
    return aten.convolution_backward(grad, x, weight, None, *window, [*wanted, False])[:2]


def _lstm(x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """For Metal's saved gates, it returns the seed of its dropout. From torch 2.16, one layer saves no outputs."""
    _, layers, dropout, train, *_ = options
    seed = torch.randint(256, (1,), generator=generator.DEFAULT) if dropout and train else torch.zeros(1)
    results = _seeded_lstm(seed, [x, *states, *weights], options)
    saved_outputs = x.new_zeros(layers - 1 or int(INSTALLED_TORCH < (2, 16)))
    return *results, seed.to(x.dtype), x.new_zeros(1), saved_outputs


def _seeded_lstm(seed: Tensor, tensors: list[Tensor], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    with generator.as_cpu_default(torch.Generator().manual_seed(int(seed))):
        return aten.lstm.input(tensors[0], tensors[1:3], tensors[3:], *options)


def _lstm_backward(*args: Any) -> tuple[Any, ...]:
    given, (seed, _, x, _, states, weights), options = args[:3], args[3:9], args[9:]
    with torch.inference_mode(False), keys_allowed(AUTOGRAD | VERSION_COUNTING), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in (x, *states, *weights)]
        results = _seeded_lstm(seed.flatten()[0], leaves, options)
        given = tuple(torch.zeros_like(y) if grad is None else grad for y, grad in zip(results, given, strict=True))
        grads = torch.autograd.grad(results, leaves, given, materialize_grads=True)
    return grads[0], list(grads[1:3]), list(grads[3:])


COMPUTE: dict[str, Callable[..., Any]] = {
    "_lstm_mps": _lstm,
    "lstm_mps_backward": _lstm_backward,
    "linear_backward": _linear_backward,
    "max_pool2d_backward": _max_pool2d_backward,
    "_scaled_dot_product_attention_math_for_mps": _attention,
    "_mps_convolution": _convolution,
    "mps_convolution_backward": _convolution_backward,
    "_mps_convolution_transpose": _transposed,
    "mps_convolution_transpose_backward": _transposed_backward,
}
