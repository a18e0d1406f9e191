"""`torch.autocast("mps")`. Every build of torch lists the ops that it covers, but casts real MPS tensors only."""

from __future__ import annotations

import functools
from typing import Any

import torch

from dispatchguard._torch import simulator as private
from dispatchguard.simulator import memory

_KEY = "AutocastPrivateUse1"

# The listed ops that are in neither group run in float32.
_LOWER_PRECISION = {
    *("_convolution", "_mps_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc"),
    *("conv_transpose1d", "conv_transpose2d", "prelu", "lstm_cell", "scaled_dot_product_attention"),
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "mm", "mv", "matmul", "linear", "einsum"),
    *("chain_matmul", "linalg_multi_dot"),
}
_WIDEST_OPERAND = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put", "scatter_add"),
    "tensordot",
}


def register(aten: torch.library.Library, everything: torch.library.Library) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in private.aten_ops_registered_for("AutocastMPS"):
        aten.impl(name, functools.partial(_call, name), _KEY)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with private.below_autocast(), private.no_torch_function():
        dtype = _dtype(name.partition(".")[0], args)
        return private.find_op(name)(*_cast(args, dtype), **kwargs)


def _dtype(op: str, args: tuple[Any, ...]) -> torch.dtype:
    lower = torch.get_autocast_dtype("mps")
    if op in _WIDEST_OPERAND:
        return lower if all(arg.dtype == lower for arg in args if _is_eligible(arg)) else torch.float32
    return lower if op in _LOWER_PRECISION else torch.float32


def _is_eligible(value: Any) -> bool:
    on_device = isinstance(value, torch.Tensor) and value.device == memory.device()
    return on_device and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (list, tuple)):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value
