"""Whether two CPU tensors hold the same answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call, dtype_name

# By significant bits. Each is far above honest rounding and far below a kernel that has gone wrong.
_TOLERANCES = {52: 1e-6, 23: 2e-4, 10: 1e-2, 7: 5e-2}
_COARSEST = 0.3
_LEAST_GROSS = 0.02
_FALSE_ALARM_ODDS = 1e-9
_ROUNDING_OF_DRAWS = 0.05
_VARIED = 16
_MAX_DRAWS = 1 << 16


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def epsilon_of(dtypes: Iterable[torch.dtype]) -> float:
    """The rounding step of the narrowest dtype."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if is_inexact(dtype)), default=0.0)


def as_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def typical(tensor: Tensor) -> float:
    """The median magnitude, which neither zeros nor a mask's huge values can move."""
    sizes = as_double(thinned(tensor)).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if sizes.numel() else 0.0


def thinned(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _MAX_DRAWS | 1]


def form_difference(actual: Tensor, expected: Tensor) -> str | None:
    if (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        return None
    got, wanted = (f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in (actual, expected))
    return f"the result is {got} where the CPU's is {wanted}"


def far_elements(
    actual: Tensor, expected: Tensor, epsilon: float, slack: Tensor | float = 0.0, is_strict: bool = True
) -> Tensor:
    """A mask of the elements that differ by more than rounding at `epsilon`, and `slack`, can explain."""
    if not is_inexact(actual.dtype):
        return actual != expected
    tolerance = _TOLERANCES.get(round(-math.log2(max(epsilon, epsilon_of([actual.dtype])))), _COARSEST)
    if not is_strict:
        tolerance = min(max(4 * tolerance, _LEAST_GROSS), _COARSEST)
    flushed = torch.finfo(actual.dtype).tiny
    if min(actual.element_size(), expected.element_size()) < 4 or actual.dtype == torch.complex32:
        wide = torch.complex64 if actual.is_complex() else torch.float32
        actual, expected = actual.to(wide), expected.to(wide)
    bound = (expected.abs() + typical(expected)) * tolerance + flushed + slack
    is_near = ((actual - expected).abs() <= bound) & expected.isfinite()
    if actual.is_complex():  # no two libraries agree on which part of a complex infinity is NaN
        return ~(is_near | ~(actual.isfinite() | expected.isfinite()))
    return ~(is_near | (actual == expected) | (actual.isnan() & expected.isnan()))


def describe(far: Tensor, actual: Tensor, expected: Tensor) -> str | None:
    if not far.any():
        return None
    first = int(far.flatten().byte().argmax())
    got, wanted = (tensor.flatten()[first].item() for tensor in (actual, expected))
    style = ".6g" if is_inexact(actual.dtype) else ""
    return f"{int(far.sum())} of {far.numel()} elements differ, such as {got:{style}} for the CPU's {wanted:{style}}"


def value_difference(actual: Tensor, expected: Tensor, epsilon: float) -> str | None:
    return describe(far_elements(actual, expected, epsilon), actual, expected)


def distribution_difference(actual: Tensor, expected: Tensor) -> str | None:
    """Whether two sets of random draws can have come from one distribution, by the Kolmogorov-Smirnov test."""
    got, wanted = (as_double(thinned(tensor)).real.sort().values for tensor in (actual, expected))
    if not (count := got.numel()):
        return None
    if got.isnan().any() or wanted.isnan().any():
        is_new = got.isnan().all() and not wanted.isnan().any() and count >= _VARIED
        return "every random draw is NaN" if is_new else None
    if got[0] == got[-1] and wanted.unique().numel() >= max(_VARIED, count // 2):
        return f"every random draw is {got[0].item():.6g}"
    points = torch.cat([got, wanted])
    gap = (torch.searchsorted(got, points, right=True) - torch.searchsorted(wanted, points, right=True)).abs().max()
    if gap / count > math.sqrt(math.log(2 / _FALSE_ALARM_ODDS) / count) + _ROUNDING_OF_DRAWS:
        return f"the random draws have a median of {got.median():.6g} and another distribution than the CPU's"
    return None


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
    wide = call.map_tensors(lambda _, tensor: nudge(as_double(tensor)) if is_inexact(tensor.dtype) else tensor)
    for name, argument in call.op.arguments.items():
        if "ScalarType" in argument.type and isinstance(dtype := call[name], torch.dtype) and is_inexact(dtype):
            wide = wide.replace(**{name: torch.promote_types(dtype, torch.float64)})
    return wide


def beyond_rounding(
    call: Call, actual: Tensor, expected: Tensor, run: Callable[[Call], Tensor], is_strict: bool = True
) -> Tensor:
    """A mask of the wrong elements. `run` gives the CPU's counterpart of `actual` for a call."""
    epsilon = _working_epsilon(call, actual.dtype)
    far = far_elements(actual, expected, epsilon, 0.0, is_strict)
    if not is_inexact(actual.dtype) or not far.any():
        return far
    generator = torch.Generator("cpu").manual_seed(0)

    def nudge(tensor: Tensor) -> Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return tensor * (1 + 2 * epsilon * (2 * noise - 1))

    try:
        exact = as_double(run(_in_double(call)))
        shifts = [_MARGIN * (run(_in_double(call, nudge)) - exact) for _ in range(_TRIALS)]
    except (RuntimeError, TypeError):
        return far
    own_error = 2 * (as_double(expected) - exact).abs().nan_to_num(0, 0, 0)
    slack = torch.stack(shifts).abs().nan_to_num(0, 0, 0).amax(0) + own_error
    if "pointwise" not in call.op.tags:  # a few trials can miss one element's spread, but not that of all
        slack = slack + slack.square().mean().sqrt() + own_error.max()
    # A formula such as 1 + tanh(x) loses a small result in the rounding of its terms.
    sizes = [typical(tensor) for tensor in call.operands if is_inexact(tensor.dtype)]
    slack = slack + epsilon * min([1.0, *sizes])
    return far & far_elements(actual, exact.to(actual.dtype), epsilon, slack, is_strict)
