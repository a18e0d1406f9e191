"""For ops with more than one right answer: what every right answer has in common.

Each function takes the call, with its tensors on the CPU, and the op's outputs, and returns what must agree.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.tensors import attention_math
from dispatchguard.policy.ops.call import Call
from dispatchguard.verification.tolerances import at_least, epsilon_of, far_elements, is_inexact

Invariant = Callable[[Call, list[Any]], list[Any]]
_MASKING = -6e4  # just above the least float16
_INVARIANTS: dict[str, Invariant] = {}


def invariant_of(call: Call) -> Invariant | None:
    return _INVARIANTS.get(call.op.packet.removeprefix("aten.").strip("_"))


def _register(names: str) -> Callable[[Invariant], Invariant]:
    def register(invariant: Invariant) -> Invariant:
        _INVARIANTS.update(dict.fromkeys(names.split(), invariant))
        return invariant

    return register


def _first(count: int, call: Call, outputs: list[Any]) -> list[Any]:
    return outputs[:count]


# The other outputs are saved for the backward op, in a form that each device chooses for itself.
_register(
    "ctc_loss embedding_bag embedding_bag_forward_only log_sigmoid_forward nll_loss_forward nll_loss2d_forward "
    "multilabel_margin_loss_forward native_layer_norm native_group_norm weight_norm_interface fused_rms_norm "
    "linalg_det linalg_solve_ex linalg_lstsq"
)(partial(_first, 1))
_register("linalg_slogdet")(partial(_first, 2))
_register("mps_convolution_backward")(partial(_first, 2))  # its caller sums the gradient of the bias
_register("lstm_mps")(partial(_first, 3))


@_register("native_batch_norm native_batch_norm_legit batch_norm_with_update")
def _batch_norm(call: Call, outputs: list[Any]) -> list[Any]:
    return [outputs[0], *outputs[call.op.result_count :]]  # the running statistics follow the results


def _rows_masked_by_number(call: Call) -> Tensor | None:
    """The rows of attention whose mask is `finfo.min` throughout. Whether that overflows is up to each kernel."""
    mask = call.get("attn_mask" if "attn_mask" in call.op.arguments else "attn_bias")
    if mask is None or not mask.is_floating_point() or not mask.numel():
        return None
    most = mask.amax(-1, keepdim=True)
    return (most < _MASKING) & most.isfinite()


@_register("scaled_dot_product_attention_math_for_mps scaled_dot_product_efficient_attention")
def _attended(call: Call, outputs: list[Any]) -> list[Any]:
    if (rows := _rows_masked_by_number(call)) is None:
        return outputs[:1]
    return [outputs[0].masked_fill(rows & outputs[0].isfinite(), 0)]


def _saved_another_result(call: Call) -> bool:
    """Whether `out` is not the attention of these operands. The device's kernel reads it, and the CPU's does not."""
    wide = at_least(torch.float32, call)
    query, key, value, saved = (wide[name] for name in ("query", "key", "value", "out"))
    options = {"is_causal": call["is_causal"], "scale": call["scale"], "enable_gqa": query.size(-3) != key.size(-3)}
    result = attention_math(query, key, value, wide.get("attn_bias"), **options)[0]
    return bool(far_elements(saved, result, epsilon_of([call["out"].dtype])).any())


def has_no_one_answer(call: Call) -> bool:
    """Whether a backward op is given saved tensors that the CPU's kernel might read in another way."""
    if "attention_backward" in call.op.packet:
        return ((rows := _rows_masked_by_number(call)) is not None and bool(rows.any())) or _saved_another_result(call)
    if call.op.packet == "aten.native_batch_norm_backward" and call["train"] and call["save_invstd"] is not None:
        features = call["input"].transpose(0, 1).flatten(1).double()
        inverse_deviation = (features.var(1, correction=0) + call["eps"]).rsqrt()
        return not torch.allclose(call["save_invstd"].double(), inverse_deviation, rtol=0.05)
    return False


def _picked(source: Tensor, dim: int, indices: Tensor) -> Tensor:
    source = torch.atleast_1d(source)
    indices = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    return source.gather(dim, indices)


@_register("sort topk kthvalue median nanmedian max min cummax cummin cummax_helper cummin_helper")
def _values_and_indices(call: Call, outputs: list[Any]) -> list[Any]:
    if len(outputs) != 2 or call.get("stable"):
        return outputs
    found = [outputs[0], _picked(call["self"], call["dim"], outputs[1])]
    return [values.sort(call["dim"]).values for values in found] if call.get("sorted") is False else found


@_register("mode")
def _mode(call: Call, outputs: list[Any]) -> list[Any]:
    source, dim = torch.atleast_1d(call["self"]), call["dim"]
    picked = _picked(source, dim, outputs[1])
    return [(source == values.reshape(picked.shape)).sum(dim) for values in (outputs[0], picked)]


@_register("argmax argmin")
def _extreme(call: Call, outputs: list[Any]) -> list[Any]:
    if call["dim"] is None:
        return [call["self"].flatten()[outputs[0]]]
    return [_picked(call["self"], call["dim"], outputs[0])]


@_register(
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d "
    "fractional_max_pool2d fractional_max_pool3d"
)
def _pooled(call: Call, outputs: list[Any]) -> list[Any]:
    plane = -3 if "3d" in call.op.packet else -2
    return [outputs[0], _picked(call["self"].flatten(plane), -1, outputs[1].flatten(plane))]


@_register("unique unique2 unique_dim unique_consecutive unique_dim_consecutive")
def _unique(call: Call, outputs: list[Any]) -> list[Any]:
    # What was not asked for may or may not be filled in.
    asked = [outputs[at] for at, name in ((1, "return_inverse"), (2, "return_counts")) if call.get(name)]
    if call.get("sorted") is False and call.get("dim") is None:
        return [outputs[0].sort().values, *([outputs[0][outputs[1]]] if call["return_inverse"] else [])]
    return [outputs[0], *asked]


@_register("linalg_svd")
def _svd(call: Call, outputs: list[Any]) -> list[Any]:
    left, values, right = outputs
    if not call["compute_uv"]:
        return [values]
    rank = values.shape[-1]
    return [values, left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :]]


@_register("linalg_eigh")
def _eigh(call: Call, outputs: list[Any]) -> list[Any]:
    values, vectors = outputs
    return [values, vectors * values.unsqueeze(-2) @ vectors.mH] if call["compute_v"] else [values]


@_register("linalg_eig linalg_eigvals")
def _eig(call: Call, outputs: list[Any]) -> list[Any]:
    values, *vectors = outputs
    spectrum = torch.complex(values.real.sort().values, values.imag.sort().values)
    return [spectrum, *(each * values.unsqueeze(-2) @ each.pinverse() for each in vectors)]


@_register("linalg_qr")
def _qr(call: Call, outputs: list[Any]) -> list[Any]:
    orthogonal, upper = outputs
    return [upper.mH @ upper, *([] if call["mode"] == "r" else [orthogonal @ upper])]


@_register("geqrf")
def _reflectors(call: Call, outputs: list[Any]) -> list[Any]:
    packed, scales = outputs
    rank = scales.shape[-1]
    return [torch.linalg.householder_product(packed[..., :rank], scales) @ packed[..., :rank, :].triu()]


@_register("linalg_lu linalg_lu_factor_ex")
def _lu(call: Call, outputs: list[Any]) -> list[Any]:
    permutation, lower, upper = torch.lu_unpack(*outputs[:2]) if "factor" in call.op.packet else outputs
    return [permutation @ lower @ upper if permutation.numel() else lower @ upper]


@_register("linalg_ldl_factor_ex")
def _ldl(call: Call, outputs: list[Any]) -> list[Any]:
    packed, pivots, _ = outputs
    identity = torch.eye(packed.shape[-1], dtype=packed.dtype, device="cpu").expand_as(packed)
    return [torch.linalg.ldl_solve(packed, pivots, identity, hermitian=call["hermitian"])]


@_register("linalg_cholesky_ex linalg_inv_ex")
def _where_it_succeeded(call: Call, outputs: list[Any]) -> list[Any]:
    matrices, failure = outputs
    return [failure != 0, matrices.masked_fill(failure[..., None, None] != 0, 0)]


@_register("to_copy copy")
def _converted(call: Call, outputs: list[Any]) -> list[Any]:
    source, (result,) = call.operands[-1], outputs
    if is_inexact(result.dtype) or result.dtype == torch.bool or not is_inexact(source.dtype):
        return outputs
    # C++ does not say what becomes of a number that the integer type cannot hold.
    bounds, numbers = torch.iinfo(result.dtype), source.real.double()
    return [result.long() * ((numbers >= bounds.min) & (numbers < bounds.max))]


@_register("scaled_mm scaled_mm_v2")
def _overflowing(call: Call, outputs: list[Any]) -> list[Any]:
    """An 8-bit float that overflows becomes NaN in one kernel and the largest number in another."""
    (result,) = outputs
    if result.element_size() > 1:
        return outputs
    values = result.float()
    return [values.where(values.abs() < torch.finfo(result.dtype).max, torch.nan).to(result.dtype)]


@_register("linspace logspace")
def _spaced(call: Call, outputs: list[Any]) -> list[Any]:
    # Cut to an integer, a point that was rounded to just below a whole number is off by one.
    (points,), start, end = outputs, call["start"], call["end"]
    if is_inexact(points.dtype):
        return outputs
    if "logspace" in call.op.packet:
        return _form_only(outputs)
    exact = torch.linspace(int(start), int(end), call["steps"], dtype=torch.float64, device="cpu").view(points.shape)
    whole, rounding = exact.round(), 1e-3 + exact.abs().max() * 1e-6 if exact.numel() else 0
    is_in_doubt = ((exact - whole).abs() <= rounding) & ((points - whole).abs() <= 1 + rounding)
    return [torch.where(is_in_doubt, whole.long(), points.long())]


def _form_only(outputs: list[Any]) -> list[Any]:
    return [torch.zeros_like(output) for output in outputs]


def _writes_twice(call: Call) -> bool:
    name, target = call.op.packet, call["self"]
    hits = torch.zeros(target.shape, device="cpu")
    one = hits.new_ones(())
    if "index_put" in name:
        hits.index_put_(call["indices"], one, accumulate=True)
    elif "scatter" in name:
        hits.scatter_add_(call["dim"], call["index"], one.expand(call["index"].shape))
    elif "unpool" in name:
        planes = call["indices"].flatten(-3 if "3d" in name else -2)
        return bool((planes.sort().values.diff() == 0).any())
    else:
        places = call["index"] % target.numel()
        return places.unique().numel() < places.numel()
    return bool((hits > 1).any())


@_register("index_put index_put_impl unsafe_index_put scatter index_copy put max_unpool2d max_unpool3d")
def _scattered(call: Call, outputs: list[Any]) -> list[Any]:
    """Allows for two writes to one place, of which either may win."""
    commutes = call.get("accumulate") or call.get("reduce") or "value" in call.op.arguments
    if commutes or ((values := call.get("values")) is not None and values.numel() == 1):
        return outputs
    return _form_only(outputs) if _writes_twice(call) else outputs
