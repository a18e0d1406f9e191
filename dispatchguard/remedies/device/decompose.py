"""The `decompose` action: computes an op from other ops, or from a form of itself that the device gets right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.rules.predicates import converts_on_download
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS
from dispatchguard.remedies.device.attention import plain_attention
from dispatchguard.remedies.device.convolution import convolution_as_product
from dispatchguard.remedies.device.matmul import linear_as_product, product_without_addend
from dispatchguard.remedies.device.registry import Recipe, apply, packed


def decompose(call: Call, entry: Entry) -> Any:
    return apply(_RECIPES, call)


def _copy(call: Call) -> Tensor:
    """Blocks, and downloads the source as it is; the CPU then converts and scatters it."""
    target, source = call["self"], call["src"]
    return target.copy_(source.cpu() if target.is_cpu else source)


def _to_copy(call: Call) -> Tensor:
    blocking = call.replace(non_blocking=False)
    return blocking.replace(dtype=None).run().to(call["dtype"]) if converts_on_download(call) else blocking.run()


def _abs(call: Call) -> Any:
    numbers = call["self"]
    is_signed_integer = numbers.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
    return torch.maximum(numbers, -numbers) if is_signed_integer else NotImplemented


def _clamp(call: Call) -> Any:
    if not all(isinstance(call[bound], Tensor) for bound in ("min", "max")):
        return NotImplemented
    return torch.minimum(torch.maximum(call["self"], call["min"]), call["max"])


def _eye(call: Call) -> Any:
    if call.op.written:
        return NotImplemented
    sides = call["n"], call["m" if "m" in call.op.arguments else "n"]
    rows, columns = (torch.arange(side, device=call["device"]) for side in sides)
    return (rows.unsqueeze(1) == columns).to(call["dtype"] or torch.get_default_dtype())


def _integer_histogram(call: Call) -> Any:
    """Counts in the input's dtype, as CUDA does. Floating point would misplace values above 2^24."""
    numbers, bins, low, high = call["self"], call["bins"], call["min"], call["max"]
    if numbers.is_floating_point() or numbers.is_complex() or bins < 1 or low > high or low % 1 or high % 1:
        return NotImplemented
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


def _pad_at_rank_four(call: Call) -> Any:
    """Folds the dimensions before the last three, which are never padded here, into one."""
    leading = call["self"].shape[:-3]
    if not leading or len(call["pad" if "pad" in call.op.arguments else "padding"]) > 6:
        return NotImplemented
    folded = {name: call[name].flatten(0, -4) for name in ("self", "grad_output") if name in call.op.arguments}
    return _functional(call, **folded).unflatten(0, leading)


def _along_last_dim(call: Call) -> Any:
    if not isinstance(dim := call.get("dim"), int):
        return NotImplemented
    changes: dict[str, Any] = {"self": packed(call["self"].transpose(dim, -1)), "dim": -1}
    if "keepdim" in call.op.arguments:
        changes["keepdim"] = True
    if call.op.written and "dtype" in call.op.arguments and call["dtype"] is None:
        changes["dtype"] = call[call.op.written[0].name].dtype

    def restore(result: Tensor) -> Tensor:
        result = result.transpose(dim, -1)
        return packed(result.squeeze(dim) if call.get("keepdim") is False else result)

    return map_tensors(restore, _functional(call, **changes))


def _functional(call: Call, /, **changes: Any) -> Any:
    """Runs the form of the op that returns new tensors."""
    values = {name: call[name] for name, argument in call.op.arguments.items() if not argument.is_out} | changes
    packet = getattr(torch.ops.aten, call.op.packet.removeprefix("aten.").removesuffix("_"))
    return packet(**values)


def _each(names: str, recipe: Recipe) -> dict[str, Recipe]:
    return {f"aten.{name}": recipe for name in names.split()}


_RECIPES: dict[str, Recipe] = {
    "aten.copy": _copy,
    "aten._to_copy": _to_copy,
    "aten.abs": _abs,
    "aten.clamp": _clamp,
    "aten.eye": _eye,
    "aten.histc": _integer_histogram,
    "aten.linear": linear_as_product,
    "aten.linear_backward": MPS_ONLY_CPU_KERNELS[
        "aten.linear_backward"
    ],  # two matrix products and a sum, on any device
    "aten.convolution": convolution_as_product,
    "aten._scaled_dot_product_attention_math_for_mps": plain_attention,
    **_each("addmm baddbmm addbmm", product_without_addend),
    **_each("cumsum cumprod sort topk kthvalue median nanmedian", _along_last_dim),
    **_each("constant_pad_nd reflection_pad3d replication_pad3d", _pad_at_rank_four),
    **_each("reflection_pad3d_backward replication_pad3d_backward", _pad_at_rank_four),
}
