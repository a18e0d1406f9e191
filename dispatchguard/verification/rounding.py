"""Tells a wrong result from one that was rounded differently.

No fixed tolerance suits a sum that cancels, a matrix that is nearly singular, or a CPU kernel that accumulates in 16
bits. So before a result is called wrong, the CPU shows how far rounding alone moves the answer for these operands.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dispatchguard.policy.call import Call
from dispatchguard.verification.closeness import epsilon_of, far_elements, is_inexact, typical, widened

_PRODUCTS = ("mm", "mv", "dot", "linear", "attention", "lstm", "dist")
_TF32 = 2.0**-10
_TRIALS = 3
_MARGIN = 8


def _working_epsilon(call: Call, result: torch.dtype) -> float:
    epsilon = epsilon_of([result, *(tensor.dtype for tensor in call.operands)])
    if epsilon != epsilon_of([torch.float32]):
        return epsilon
    # Convolutions use TF32, Winograd's method or FFTs unasked; products lose bits only if the user lets them.
    settings = (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    is_coarse_product = not {"tf32", "bf16"}.isdisjoint(settings) and any(word in call.op.packet for word in _PRODUCTS)
    return _TF32 if is_coarse_product or "conv" in call.op.packet else epsilon


def _in_double(call: Call, nudge: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Call:
    wide = call.map_tensors(lambda _, tensor: nudge(widened(tensor)) if is_inexact(tensor.dtype) else tensor)
    for name, argument in call.op.arguments.items():
        if "ScalarType" in argument.type and isinstance(dtype := call[name], torch.dtype) and is_inexact(dtype):
            wide = wide.replace(**{name: torch.promote_types(dtype, torch.float64)})
    return wide


def beyond_rounding(call: Call, actual: Tensor, expected: Tensor, run: Callable[[Call], Tensor]) -> Tensor:
    """A mask of the wrong elements. `run` gives the CPU's counterpart of `actual` for a call."""
    epsilon = _working_epsilon(call, actual.dtype)
    far = far_elements(actual, expected, epsilon)
    if not is_inexact(actual.dtype) or not far.any():
        return far
    generator = torch.Generator("cpu").manual_seed(0)

    def nudge(tensor: Tensor) -> Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return tensor * (1 + 2 * epsilon * (2 * noise - 1))

    try:
        exact = widened(run(_in_double(call)))
        shifts = [_MARGIN * (run(_in_double(call, nudge)) - exact) for _ in range(_TRIALS)]
    except (RuntimeError, TypeError):
        return far
    own_error = 2 * (widened(expected) - exact).abs().nan_to_num(0, 0, 0)
    slack = torch.stack(shifts).abs().nan_to_num(0, 0, 0).amax(0) + own_error
    if "pointwise" not in call.op.tags:  # a few trials can miss one element's spread, but not that of all
        slack = slack + slack.square().mean().sqrt() + own_error.max()
    # A formula such as 1 + tanh(x) loses a small result in the rounding of its terms.
    sizes = [typical(tensor) for tensor in call.operands if is_inexact(tensor.dtype)]
    slack = slack + epsilon * min([1.0, *sizes])
    return far & far_elements(actual, exact.to(actual.dtype), epsilon, slack)
