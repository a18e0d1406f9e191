"""Computes in a wider dtype, and casts the results back."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.policy.ops.call import NUMBERS, Call
from dispatchguard.policy.ops.names import aten, parse_dtype
from dispatchguard.policy.ops.roles import SELECTORS, TRANSFERS, selects_itself
from dispatchguard.policy.ops.subscripts import is_elementwise
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.conversion import convert_by_bits
from dispatchguard.remedies.device.layout import promoted
from dispatchguard.remedies.raw_bytes import rounded
from dispatchguard.remedies.substitution import run_with_substitutes

_FLOATS = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_SMALL_INTEGERS = dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32)
_WIDER = _FLOATS | _SMALL_INTEGERS | dict.fromkeys((torch.int32, torch.uint32), torch.int64)

# Their answers depend on the dtype's own spacing or range, so a wider dtype gives a different one.
_TIED_TO_DTYPE = ("nextafter", "nan_to_num", "uniform", "rand", "random", "randint", "rand_like", "randint_like")
_SCALAR_TYPES = ("number", "Optional[number]", "Tensor")  # a tensor argument may hold a wrapped number
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MIXES_DTYPES = re.compile(r"_norm|mse_loss|l1_loss|huber_loss|_foreach_|_fused_|_amp_|\.(cat|stack|sum|cumsum)$")
_ELEMENTWISE_IN_ONE_DTYPE = aten("lerp lerp_ heaviside heaviside_ complex polar _prelu_kernel")


def upcast(call: Call, entry: Entry) -> Any:
    if call.op.packet in TRANSFERS:
        return convert_by_bits(call)
    name = call.op.packet.removeprefix("aten.").removesuffix("_")
    data = [tensor for argument, tensor in call.tensors if _is_data(argument, tensor) and not argument.is_out]
    asked = {key: call[key] for key, argument in call.op.arguments.items() if "ScalarType" in argument.type}
    present = {tensor.dtype for tensor in data} | set(asked.values())
    named = set(map(parse_dtype, getattr(entry, "dtypes", ())))
    narrow = present & _WIDER.keys() & (named or (present & _FLOATS.keys()) or _SMALL_INTEGERS.keys())
    if not narrow or name in _TIED_TO_DTYPE or _may_refuse_its_dtypes(call) or selects_itself(call):
        return NotImplemented
    # In anything but an elementwise op, an int64 result may be an index or a sum, which must not be narrowed.
    if any(_WIDER[dtype] == torch.int64 for dtype in narrow) and "pointwise" not in call.op.tags:
        return NotImplemented
    if any(_depends_on_range(call, dtype) for dtype in narrow):
        return NotImplemented

    usual = call.get("dtype") or call.get("out_dtype") or call.get("input_dtype") or promoted(data)
    changes: dict[str, Any] = {key: _WIDER[dtype] for key, dtype in asked.items() if dtype in narrow}
    if call.get("half_to_float"):
        changes["half_to_float"], usual = False, torch.float32
    if name in _COMPARISONS and usual in _FLOATS:
        # The CPU rounds a scalar to the tensor's dtype before it compares.
        if type(other := call["other"]) in NUMBERS:
            changes["other"] = rounded(other, usual)
        else:
            changes.update({key: call[key].to(usual) for key in ("self", "other")})

    def widen(argument: Argument, tensor: Tensor) -> Tensor:
        return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in narrow and _is_data(argument, tensor) else tensor

    def cast_back(position: int, result: Tensor) -> Tensor:
        # A norm with float32 parameters returns its input's dtype first, and the parameters' after that.
        follows_input = position == 0 and "norm" in name and isinstance(call.get("input"), Tensor)
        wanted = call["input"].dtype if follows_input else usual
        if (wide := _WIDER.get(wanted)) is None:
            return result
        if result.dtype == wide:
            return result.to(wanted)
        return result.to(wanted.to_real()) if result.dtype == wide.to_real() else result

    return run_with_substitutes(call.replace(**changes), widen, Tensor.copy_, cast_back)


def _depends_on_range(call: Call, dtype: torch.dtype) -> bool:
    """The op wraps or refuses a scalar that the dtype cannot hold, and a complex one promotes it to complex32."""
    scalars = [call[name] for name, argument in call.op.arguments.items() if argument.type in _SCALAR_TYPES]
    if dtype is torch.float16 and any(_is_complex(each) for each in (*scalars, *call.operands)):
        return True
    if dtype.is_floating_point or dtype.is_complex:
        return any(type(each) in (int, float) and torch.finfo(dtype).max < abs(each) < math.inf for each in scalars)
    if dtype is torch.uint8 and call.op.packet in aten("all any"):  # they answer in uint8, and else in bool
        return True
    held = range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)
    return any(type(each) is int and each not in held for each in scalars)


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, Tensor) else isinstance(value, complex)


def _may_refuse_its_dtypes(call: Call) -> bool:
    """Most kernels raise for operands of two dtypes, which widening could make one."""
    if (out := call.get("out")) is not None and call.get("dtype") not in (None, getattr(out, "dtype", None)):
        return True
    data = [(argument, tensor) for argument, tensor in call.tensors if _is_data(argument, tensor)]
    floats = {tensor.dtype for argument, tensor in data if tensor.is_floating_point() and argument.name != "attn_mask"}
    integers = {tensor.dtype for argument, tensor in data if not (tensor.is_floating_point() or argument.is_out)}
    if max(len(floats), len(integers - {torch.bool})) < 2:
        return False
    if is_elementwise(call.op):
        return call.op.packet in _ELEMENTWISE_IN_ONE_DTYPE
    return not _MIXES_DTYPES.search(call.op.packet)


def _is_data(argument: Argument, tensor: Tensor) -> bool:
    return argument.name not in SELECTORS or tensor.is_floating_point()  # the `target` of mse_loss selects nothing
