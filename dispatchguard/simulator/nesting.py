"""The branches of torch's composites that only a Mac build has. They lead to the ops that exist for MPS alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch import simulator as private
from dispatchguard._torch.dispatch import never_compiled
from dispatchguard._torch.operators import EXPLICIT, IMPLICIT
from dispatchguard._torch.registration import overriding_quietly

aten = torch.ops.aten


def register(library: torch.library.Library) -> None:
    """Registers the branches as composites, as they are on a Mac, so that a dispatch mode can look inside."""
    with overriding_quietly():
        # For a custom device, `convolution` calls these at the place where it calls Metal's for MPS.
        library.impl("convolution_overrideable", _convolution, EXPLICIT)
        library.impl("convolution_backward_overrideable", _convolution_backward, EXPLICIT)
        for name, branch in (("lstm.input", _lstm), ("_scaled_dot_product_attention_math", _attention)):
            original = torch.library.get_kernel(private.find_op(name), "CPU").call_boxed
            library.impl(name, partial(branch, original), IMPLICIT, with_keyset=True)


@never_compiled
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = window
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise RuntimeError(f"Input type ({x.type()}) and {name} type ({other.type()}) should be the same")
    if x.is_cpu:
        return aten.convolution(x, weight, bias, *window)
    if not transposed:
        return private.find_op("_mps_convolution")(x, weight, bias, padding, stride, dilation, groups)
    result = private.find_op("_mps_convolution_transpose")(x, weight, padding, output_padding, stride, dilation, groups)
    return result if bias is None else result.add_(bias.view(-1, *[1] * (x.dim() - 2)))


@never_compiled
def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """The caller sums the bias's gradient where it gets none."""
    stride, padding, dilation, transposed, output_padding, groups, wanted = rest
    if x.is_cpu:
        return aten.convolution_backward(grad, x, weight, None, *rest[:-1], [*wanted[:2], False])
    if not transposed:
        return aten.mps_convolution_backward(x, grad, weight, padding, stride, dilation, groups, wanted)
    window = padding, output_padding, stride, dilation, groups
    return *aten.mps_convolution_transpose_backward(x, grad, weight, *window, wanted[:2]), None


@never_compiled
def _lstm(original: Callable[..., Any], keys: Any, x: Tensor, *rest: Any) -> Any:
    return private.find_op("_lstm_mps")(x, *rest)[:3] if x.is_mps else original(keys, x, *rest)


@never_compiled
def _attention(original: Callable[..., Any], keys: Any, *args: Any, **options: Any) -> Any:
    """Metal's op has no backward, so attention decomposes where a gradient is needed."""
    tensors = [tensor for tensor in args[:4] if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needs_gradient or not args[0].is_mps or args[0].is_nested:
        return original(keys, *args, **options)
    return private.find_op("_scaled_dot_product_attention_math_for_mps")(*args, **options)
