"""Products of int8 and of float8 matrices, from float32 products of tiles."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.names import aten
from dispatchguard.remedies.device.conversion import FLOAT8, WORKSPACE, converted
from dispatchguard.remedies.device.layout import packed
from dispatchguard.remedies.device.recipes import DECOMPOSE, FLOATS, Limits, require
from dispatchguard.remedies.device.slicing import chunk_ranges

_EXACT_IN_FLOAT32 = 1 << 24
# The values of `torch.nn.functional.ScalingType`.
_TENSOR_WISE, _ROW_WISE = 0, 1


@DECOMPOSE.register(aten("_int_mm"))
def _int_mm(call: Call, limits: Limits) -> Tensor:
    """Each product has so few terms that float32 holds its sums exactly. They are added up as int32."""
    left, right = _matrices(call)
    require(left.dtype in (torch.int8, torch.uint8) and right.dtype == torch.int8)
    result = left.new_empty(len(left), right.shape[1], dtype=torch.int32)
    require((out := call.get("out")) is None or (out.shape == result.shape and out.is_contiguous()))
    terms = min(len(right), _EXACT_IN_FLOAT32 // (128 * (128 if left.dtype == torch.int8 else 256)))
    for columns, all_rows in _tiles(result, terms, limits):
        for start in range(0, len(right), terms):
            factor = right[start : start + terms, columns].float()
            for rows in all_rows:
                product = torch.mm(left[rows, start : start + terms].float(), factor)
                if start:
                    result[rows, columns].add_(product.int())
                else:
                    result[rows, columns].copy_(product)
    return result


@DECOMPOSE.register(aten("_scaled_mm _scaled_mm_v2"))
def _scaled_mm(call: Call, limits: Limits) -> Tensor:
    """Scales, multiplies and adds in the order of the CPU's kernel, and takes only the scalings that it takes."""
    left, right = _matrices(call)
    scale_a, scale_b = _scales(call, len(left), right.shape[1])
    bias, out, divisor = call["bias"], call.get("out"), call.get("scale_result")
    dtype = call["out_dtype"] or (left if out is None else out).dtype
    require({left.dtype, right.dtype} <= FLOAT8 and dtype in FLOAT8.union(FLOATS))
    require(bias is None or (bias.dtype in FLOATS and bias.shape in (right.shape[1:], (1, right.shape[1]))))
    require(divisor is None or (divisor.numel() == 1 and divisor.dtype == torch.float32))
    if call["out_dtype"] not in (torch.float8_e4m3fn, torch.float8_e5m2):
        divisor = None

    result = scale_a.new_empty(len(left), right.shape[1], dtype=torch.uint8 if dtype in FLOAT8 else dtype)
    for columns, all_rows in _tiles(result, len(right), limits):
        factor = converted(right[:, columns], torch.float32).mul_(scale_b[:, columns])
        for rows in all_rows:
            product = torch.mm(converted(left[rows], torch.float32).mul_(scale_a[rows]), factor)
            if bias is not None:
                product.add_(bias[..., columns])
            if divisor is not None:
                product.mul_(packed(divisor).view(()).reciprocal())
            result[rows, columns].copy_(converted(product, dtype).view(torch.uint8) if dtype in FLOAT8 else product)
    return result.view(dtype) if dtype in FLOAT8 else result


def _matrices(call: Call) -> tuple[Tensor, Tensor]:
    left, right = call["self"], call["mat2"]
    require(left.dim() == right.dim() == 2 and left.shape[1] == len(right))
    require(all(tensor.device == left.device for tensor in call.operands))
    return left, right


def _scales(call: Call, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A column of scales for the left matrix, and a row for the right."""
    scale_a, scale_b, recipe = call["scale_a"], call["scale_b"], None
    if call.op.packet == "aten._scaled_mm_v2":
        require(len(scale_a) == len(scale_b) == len(call["recipe_a"]) == 1 and call["recipe_a"] == call["recipe_b"])
        require(not any([*call["swizzle_a"], *call["swizzle_b"]]) and list(call["contraction_dim"]) in ([], [1, 0]))
        scale_a, scale_b, recipe = scale_a[0], scale_b[0], call["recipe_a"][0]
    require(scale_a.dtype == scale_b.dtype == torch.float32 and scale_b.dim() <= 2)
    if scale_a.numel() == scale_b.numel() == 1 and recipe in (None, _TENSOR_WISE):
        return scale_a.reshape(1, 1).expand(rows, 1), scale_b.reshape(1, 1).expand(1, columns)
    require(recipe in (None, _ROW_WISE) and (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns)))
    require(scale_a.is_contiguous() and scale_b.is_contiguous())
    return scale_a, scale_b


def _tiles(result: Tensor, inner: int, limits: Limits) -> Iterator[tuple[slice, list[slice]]]:
    """Stretches of columns, each with stretches of rows, that keep both factors and their product small."""
    most = min(limits.max_elements, WORKSPACE)
    for first, width in chunk_ranges(result.shape[1], most // inner):
        rows = chunk_ranges(len(result), most // max(inner, width))
        yield slice(first, first + width), [slice(start, start + height) for start, height in rows]
