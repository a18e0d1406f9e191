"""The `decompose` action: computes an op from other ops, or from a form of itself that the device gets right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import decomposition_of
from dispatchguard._torch.tensors import storage_id
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.ops.names import aten
from dispatchguard.policy.rules.predicates import converts_on_download
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS
from dispatchguard.remedies.device import attention, convolution, distributions, low_precision, matmul  # noqa: F401
from dispatchguard.remedies.device.layout import packed
from dispatchguard.remedies.device.recipes import (
    DECOMPOSE,
    FLOATS,
    Declined,
    Limits,
    as_dtype,
    functional,
    is_prescribed,
    require,
)


def decompose(call: Call, entry: Entry) -> Any:
    return DECOMPOSE.apply(call, entry, otherwise=None if is_prescribed(entry) else _as_torch_decomposes_it)


def _as_torch_decomposes_it(call: Call, limits: Limits) -> Any:
    """For a fault that a check has found, which then checks this too."""
    require(call.op.namespace == "aten" and not call.op.writes_lists)
    plain = functional(call) if call.op.written else call
    if (decomposition := decomposition_of(plain.op)) is None:
        raise Declined
    arguments = plain.op.arguments.values()
    keywords = {each.name: plain[each.name] for each in arguments if each.keyword_only}
    result = decomposition(*(plain[each.name] for each in arguments if not each.keyword_only), **keywords)
    require(result is not NotImplemented)
    given = {storage_id(tensor) for tensor in call.operands}
    return map_tensors(lambda tensor: tensor.clone() if storage_id(tensor) in given else tensor, result)


@DECOMPOSE.register(aten("copy"))
def _copy(call: Call, limits: Limits) -> Tensor:
    """Blocks, and downloads the source as it is; the CPU then converts and scatters it."""
    require(call.op.packet == "aten.copy_")
    target, source = call["self"], call["src"]
    return target.copy_(source.cpu() if target.is_cpu else source)


@DECOMPOSE.register(aten("_to_copy"))
def _to_copy(call: Call, limits: Limits) -> Tensor:
    require(not call.op.written)
    blocking = call.replace(non_blocking=False)
    return blocking.replace(dtype=None).run().to(call["dtype"]) if converts_on_download(call) else blocking.run()


@DECOMPOSE.register(aten("abs"))
def _abs(call: Call, limits: Limits) -> Tensor:
    numbers = call["self"]
    require(numbers.dtype in (torch.int8, torch.int16, torch.int32, torch.int64))
    return torch.maximum(numbers, -numbers)


@DECOMPOSE.register(aten("clamp"))
def _clamp(call: Call, limits: Limits) -> Tensor:
    require(all(isinstance(call[bound], Tensor) for bound in ("min", "max")))
    dtypes = {tensor.dtype for tensor in call.operands}
    require(len(dtypes) == 1 or all(tensor.dim() for tensor in call.operands))  # or two steps would promote otherwise
    require(dtypes != {torch.bool} and not any(dtype.is_complex for dtype in dtypes))
    return torch.minimum(torch.maximum(call["self"], call["min"]), call["max"])


@DECOMPOSE.register(aten("hypot"))
def _scaled_hypot(call: Call, limits: Limits) -> Tensor:
    """A power of two, which rounds nothing, brings the squares within the range of float32."""
    require(all(tensor.dtype in FLOATS for tensor in call.operands))
    dtype = torch.result_type(call["self"], call["other"])
    first, second = (tensor.to(dtype).float().abs() for tensor in call.operands)
    longer = torch.maximum(first, second)
    scale = torch.ones_like(longer).masked_fill(longer > 2.0**60, 2.0**-70).masked_fill(longer < 2.0**-60, 2.0**90)
    length = torch.hypot(first * scale, second * scale) / scale
    return length.masked_fill((first == torch.inf) | (second == torch.inf), torch.inf).to(dtype)


@DECOMPOSE.register(aten("tanh"))
def _bounded_tanh(call: Call, limits: Limits) -> Tensor:
    require(call["self"].dtype in FLOATS)
    return call["self"].clamp(-20, 20).tanh()  # beyond that, it rounds to 1


@DECOMPOSE.register(aten("conj_physical"))
def _conjugate_copy(call: Call, limits: Limits) -> Tensor:
    """The in-place form alone calls `conj_physical_stub`."""
    require(call.op.packet == "aten.conj_physical_")
    return torch.conj_physical(call["self"])


@DECOMPOSE.register(aten("_fused_adam _fused_adamw"))
def _step_after_unscaling(call: Call, limits: Limits) -> None:
    """Does what `GradScaler` does for an optimizer that is not fused, with the same one wait."""
    require(not call.op.result_count and call.get("out") is None)
    if call["found_inf"] is not None and call["found_inf"].item() == 1:
        return
    if call["grad_scale"] is not None:
        for grad in call["grads"]:
            grad.div_(call["grad_scale"].reshape(()))
    call.replace(grad_scale=None, found_inf=None).run()


@DECOMPOSE.register(aten("eye"))
def _eye(call: Call, limits: Limits) -> Tensor:
    require(not call.op.written)
    sides = call["n"], call["m" if "m" in call.op.arguments else "n"]
    rows, columns = (torch.arange(side, device=call["device"]) for side in sides)
    return (rows.unsqueeze(1) == columns).to(call["dtype"] or torch.get_default_dtype())


@DECOMPOSE.register(aten("histc"))
def _integer_histogram(call: Call, limits: Limits) -> Tensor:
    """Counts in the input's dtype, as CUDA does. Floating point would misplace values above 2^24."""
    numbers, bins, low, high = call["self"], call["bins"], call["min"], call["max"]
    require(not (numbers.is_floating_point() or numbers.is_complex() or bins < 1 or low > high or low % 1 or high % 1))
    values = numbers.flatten().long()
    if low == high:  # the data's own range, widened where it is one value
        low, high = values.min(), values.max()
        margin = (low == high).long()
        low, high = low - margin, high + margin
    else:
        low, high = int(low), int(high)
    inside = (values >= low) & (values <= high)
    places = torch.div((values - low) * bins, high - low, rounding_mode="floor").clamp(0, bins - 1)
    return values.new_zeros(bins, dtype=torch.int32).scatter_add(0, places, inside.int()).to(numbers.dtype)


@DECOMPOSE.register(
    aten("constant_pad_nd reflection_pad3d replication_pad3d reflection_pad3d_backward replication_pad3d_backward")
)
def _pad_at_rank_four(call: Call, limits: Limits) -> Tensor:
    """Folds the dimensions before the last three, which are never padded here, into one."""
    leading = call["self"].shape[:-3]
    require(leading and (len(call["pad"]) <= 6 if "pad" in call.op.arguments else len(leading) <= 2))
    folded = {name: call[name].flatten(0, -4) for name in ("self", "grad_output") if name in call.op.arguments}
    return functional(call).replace(**folded).run().unflatten(0, leading)


@DECOMPOSE.register(aten("cumsum cumprod sort topk kthvalue median nanmedian"))
def _along_last_dim(call: Call, limits: Limits) -> Any:
    require(isinstance(dim := call.get("dim"), int))
    changes: dict[str, Any] = {"self": packed(call["self"].transpose(dim, -1)), "dim": -1}
    if "keepdim" in call.op.arguments:
        changes["keepdim"] = True
    if call.op.written and "dtype" in call.op.arguments and call["dtype"] is None:
        changes["dtype"] = call[call.op.written[0].name].dtype

    def restore(result: Tensor) -> Tensor:
        result = result.transpose(dim, -1)
        return packed(result.squeeze(dim) if call.get("keepdim") is False else result)

    return map_tensors(restore, functional(call).replace(**changes).run())


@DECOMPOSE.register(aten("native_layer_norm"))
def _layer_norm_in_two_passes(call: Call, limits: Limits) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the variance of centred values, where nothing cancels."""
    features, shape, weight, bias = call["input"], tuple(call["normalized_shape"]), call["weight"], call["bias"]
    parameters = call.operands[1:]
    require(shape and all(each == shape for each in (features.shape[-len(shape) :], *(t.shape for t in parameters))))
    statistics_dtype = call.operands[-1].dtype
    require(features.dtype in FLOATS and statistics_dtype in (features.dtype, torch.float32))
    require(all(tensor.dtype == statistics_dtype for tensor in parameters))
    wide = as_dtype(features if features.is_contiguous() else features.contiguous(), torch.float32)
    dims = tuple(range(-len(shape), 0))
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    rstd = (centred * centred).mean(dims, keepdim=True).add_(call["eps"]).rsqrt_()
    result = centred.mul_(rstd)
    if weight is not None and bias is not None and statistics_dtype == torch.float32:
        result = torch.addcmul(bias, result, weight)
    else:
        result = result if weight is None else result.mul_(weight)
        result = result if bias is None else result.add_(bias)
    return as_dtype(result, features.dtype), as_dtype(mean, statistics_dtype), as_dtype(rstd, statistics_dtype)


@DECOMPOSE.register(aten("linear_backward"))
def _linear_backward(call: Call, limits: Limits) -> Any:
    return MPS_ONLY_CPU_KERNELS["aten.linear_backward"](call)  # two matrix products and a sum, on any device
