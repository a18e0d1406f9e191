"""Whether two CPU tensors hold the same answer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from dispatchguard.intercept.state import raise_if_from_user
from dispatchguard.policy.ops.call import Call, dtype_name
from dispatchguard.policy.ops.roles import DATA_MOVERS
from dispatchguard.policy.ops.subscripts import is_elementwise

# By significant bits. Each is far above honest rounding and far below a kernel that has gone wrong.
_TOLERANCES = {52: 1e-6, 23: 2e-4, 10: 1e-2, 7: 5e-2}
_COARSEST = 0.3
_LEAST_GROSS = 0.02
_FALSE_ALARM_ODDS = 1e-9
_ROUNDING_OF_DRAWS = 0.01  # three times that in half precision
_MARGIN = 8
VARIED = 16  # fewer random draws than this say nothing
MAX_DRAWS = 1 << 14
_TYPICAL_OF = 1021  # elements
_WRITE_ROUNDING = 4  # steps, of a value that a small change is added to


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def epsilon_of(dtypes: Iterable[torch.dtype]) -> float:
    """The rounding step of the narrowest dtype."""
    return max((torch.finfo(dtype).eps for dtype in dtypes if is_inexact(dtype)), default=0.0)


def tolerance_at(epsilon: float) -> float:
    return _TOLERANCES.get(round(-math.log2(epsilon)), _COARSEST)


def as_double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def typical(tensor: Tensor) -> float:
    """The median magnitude, which neither zeros nor a mask's huge values can move."""
    for count in (_TYPICAL_OF, tensor.numel()):
        sizes = widened(thinned(tensor, count)).abs()
        if (sizes := sizes[(sizes < torch.inf) & (sizes > 0)]).numel():
            return float(sizes.median())
    return 0.0


def thinned(tensor: Tensor, count: int = MAX_DRAWS) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // max(count, 1) | 1]


def widened(tensor: Tensor) -> Tensor:
    """In a dtype that the CPU has every op for."""
    is_narrow = is_inexact(tensor.dtype) and (tensor.element_size() < 4 or tensor.dtype == torch.complex32)
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32) if is_narrow else tensor


def shows_change(after: Tensor, before: Tensor) -> Tensor:
    """A mask of the elements where losing the write could not pass for rounding."""
    if not is_inexact(after.dtype):
        return after != before
    rounding = min(4 * _MARGIN * epsilon_of([after.dtype]), 0.25)
    after, before = widened(after), widened(before)
    return ~((after - before).abs() <= rounding * after.abs()) & after.isfinite()


def form_difference(actual: Tensor, expected: Tensor) -> str | None:
    if (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        return None
    got, wanted = (f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in (actual, expected))
    return f"the result is {got} where the CPU's is {wanted}"


def far_elements(
    actual: Tensor,
    expected: Tensor,
    epsilon: float,
    slack: Tensor | float = 0.0,
    is_strict: bool = True,
    before: Tensor | None = None,
) -> Tensor:
    """A mask of the elements that differ by more than rounding at `epsilon`, and `slack`, can explain.

    Given what an in-place op found `before`, what it changed must be right too, however small beside what it left.
    """
    if not is_inexact(actual.dtype):
        return actual != expected
    own_epsilon, flushed = epsilon_of([actual.dtype]), torch.finfo(actual.dtype).tiny
    tolerance = tolerance_at(max(epsilon, own_epsilon))
    if not is_strict:
        tolerance = min(max(4 * tolerance, _LEAST_GROSS), _COARSEST)
    actual, expected = widened(actual), widened(expected)
    bound = expected.abs().add_(typical(expected)).mul_(tolerance)
    if before is not None:
        change = (expected - widened(before)).abs()
        rounding = _WRITE_ROUNDING * own_epsilon * expected.abs()
        bound = torch.fmin(bound, (change + typical(change)) * tolerance + rounding)
    excess = (actual - expected).abs() - bound.add_(flushed + slack)
    if not excess.numel() or -math.inf < float(excess.amin()) <= float(excess.amax()) <= 0:  # as nearly always
        return torch.zeros_like(excess, dtype=torch.bool)
    is_near = (excess <= 0) & expected.isfinite()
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


def distribution_difference(actual: Tensor, expected: Tensor) -> str | None:
    """Whether two sets of random draws can have come from one distribution, by the Kolmogorov-Smirnov test."""
    got, wanted = (as_double(thinned(tensor)).real.sort().values for tensor in (actual, expected))
    if not (count := got.numel()):
        return None
    if got.isnan().any() or wanted.isnan().any():
        is_new = got.isnan().all() and not wanted.isnan().any() and count >= VARIED
        return "every random draw is NaN" if is_new else None
    if got[0] == got[-1] and wanted.unique().numel() >= max(VARIED, count // 2):
        return f"every random draw is {got[0].item():.6g}"
    points = torch.cat([got, wanted])
    gap = (torch.searchsorted(got, points, right=True) - torch.searchsorted(wanted, points, right=True)).abs().max()
    rounding = _ROUNDING_OF_DRAWS * (3 if actual.element_size() < 4 else 1)
    if gap / count > math.sqrt(math.log(2 / _FALSE_ALARM_ODDS) / count) + rounding:
        return f"the random draws have a median of {got.median():.6g} and another distribution than the CPU's"
    return None


_PRODUCTS = ("mm", "mv", "dot", "linear", "attention", "lstm", "dist")
# The CPU repeats the forward pass of these, so no nudge shows what the rounding of the saved result does to a row.
_RECOMPUTED = re.compile(r"(attention|lstm_mps)_backward")
TF32 = 2.0**-10
_TRIALS = 8
_PICKS = re.compile(r"aten\.(a?(min|max)|aminmax|arg(min|max)|cum(min|max)|sort|topk|kthvalue|(nan)?median)$")


def working_epsilon(call: Call, result: torch.dtype) -> float:
    epsilon = epsilon_of([result, *(tensor.dtype for tensor in call.operands)])
    if epsilon != epsilon_of([torch.float32]):
        return epsilon
    # Convolutions use TF32, Winograd's method or FFTs unasked; products lose bits only if the user lets them.
    settings = (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)  # type: ignore[attr-defined]
    is_coarse_product = not {"tf32", "bf16"}.isdisjoint(settings) and any(word in call.op.packet for word in _PRODUCTS)
    return TF32 if is_coarse_product or "conv" in call.op.packet else epsilon


def at_least(dtype: torch.dtype, call: Call, nudge: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Call:
    """The call on the CPU, with every floating-point operand and dtype at least so wide."""

    def widen(_: object, tensor: Tensor) -> Tensor:
        if not is_inexact(tensor.dtype):
            return tensor
        return nudge((tensor := widened(tensor)).to(torch.promote_types(tensor.dtype, dtype)))

    wide = call.map_tensors(widen)
    for name, argument in call.op.arguments.items():
        if "ScalarType" in argument.type and isinstance(asked := call[name], torch.dtype) and is_inexact(asked):
            wide = wide.replace(**{name: torch.promote_types(asked, dtype)})
    return wide.replace(half_to_float=False) if call.get("half_to_float") else wide


def only_selects(call: Call) -> bool:
    """Whether each result is one of the values given. Nothing is rounded then, and every kernel takes NaN alike."""
    is_summed = call.get("accumulate") or call.get("reduce")
    return bool(_PICKS.match(call.op.packet)) or (call.op.packet in DATA_MOVERS and not is_summed)


def _error_of_saved_result(call: Call, epsilon: float) -> float:
    """What the rounding of attention's result does to the gradients where all keys or all queries are alike."""
    if "attention_backward" not in call.op.packet:
        return 0.0
    gradient, query, key = call.operands[:3]
    common = max(float(each.float().mean(-2).abs().max()) for each in (query, key))
    scale = (call["scale"] or query.shape[-1] ** -0.5) * call["out"].shape[-1] ** 0.5
    return _MARGIN * max(epsilon, 2.0**-18) * typical(gradient) * typical(call["out"]) * common * scale


def _row_medians(sizes: Tensor) -> Tensor:
    """Of the sizes above zero. One large element cannot move them, and one wild row moves only its own."""
    if not sizes.dim():
        return sizes
    rows = sizes if sizes.shape[-1] > 1 else sizes.flatten()
    return rows.masked_fill(rows == 0, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(0)


def beyond_rounding(
    call: Call,
    actual: Tensor,
    expected: Tensor,
    run: Callable[[Call], Tensor],
    is_strict: bool = True,
    before: Tensor | None = None,
) -> Tensor:
    """A mask of the wrong elements. `run` gives the CPU's counterpart of `actual` for a call."""
    epsilon = working_epsilon(call, actual.dtype)
    if is_inexact(actual.dtype) and only_selects(call):
        step, flushed = epsilon_of([actual.dtype]), torch.finfo(actual.dtype).tiny
        return ~widened(actual).isclose(widened(expected), rtol=step, atol=flushed, equal_nan=True)
    far = far_elements(actual, expected, epsilon, 0.0, is_strict, before)
    if not is_inexact(actual.dtype) or not far.any():
        return far
    generator = torch.Generator("cpu")

    def nudge(sign: int, tensor: Tensor) -> Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64, device="cpu")
        return tensor * (1 + 2 * sign * epsilon * (2 * noise - 1))

    # A formula such as 1 + tanh(x) loses a small result in the rounding of its terms.
    floor = epsilon * min([1.0, *(typical(tensor) for tensor in call.operands if is_inexact(tensor.dtype))])
    floor += _error_of_saved_result(call, epsilon)
    try:
        exact = as_double(run(at_least(torch.float64, call)))
        own_error = 2 * (as_double(expected) - exact).abs().nan_to_num(0, 0, 0)
        spread = torch.zeros_like(own_error)
        for trial in range(2 * _TRIALS):
            generator.manual_seed(trial // 2)  # each both ways, so that one crosses a step, as `remainder` has
            shift = (
                (run(at_least(torch.float64, call, partial(nudge, trial % 2 * 2 - 1))) - exact)
                .abs()
                .nan_to_num(0, 0, 0)
            )
            slack = _MARGIN * (spread := torch.maximum(spread, shift)) + own_error
            if not is_elementwise(call.op):  # a few trials can miss one element's spread, but not that of its row
                slack = slack + _row_medians(slack) + 2 * _row_medians(own_error)
            if _RECOMPUTED.search(call.op.packet):
                slack = slack + slack.square().mean().sqrt() + own_error.max()
            far &= far_elements(actual, exact.to(actual.dtype), epsilon, slack + floor, is_strict, before)
            if not far.any():
                break
    except (RuntimeError, TypeError) as error:
        raise_if_from_user(error)
    return far
