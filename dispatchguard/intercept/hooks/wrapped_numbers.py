"""The scalar overloads whose MPS kernels wrap their number in a device tensor, with `wrapped_scalar_tensor_mps`.

CUDA's `pow` does the same.

Torch asserts when it hands such a tensor to Python, so no hook inside them could run. Their own hooks call the tensor
overload instead.
"""

from __future__ import annotations

from typing import Any

import torch

from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call

# The tensor overload, the position of the number, and that of the tensor that it is promoted with.
TENSOR_OVERLOADS = {
    "aten::pow.Scalar": ("aten::pow.Tensor_Tensor_out", 0, 1),
    "aten::pow.Scalar_out": ("aten::pow.Tensor_Tensor_out", 0, 1),
    "aten::searchsorted.Scalar": ("aten::searchsorted.Tensor", 1, 0),
    "aten::searchsorted.Scalar_out": ("aten::searchsorted.Tensor_out", 1, 0),
    "aten::bucketize.Scalar": ("aten::bucketize.Tensor", 0, 1),
    "aten::bucketize.Scalar_out": ("aten::bucketize.Tensor_out", 0, 1),
    "aten::isin.Scalar_Tensor": ("aten::isin.Tensor_Tensor", 0, 1),
    "aten::isin.Scalar_Tensor_out": ("aten::isin.Tensor_Tensor_out", 0, 1),
}
if torch.__version__ < "2.12":
    TENSOR_OVERLOADS["aten::index_fill_.int_Scalar"] = ("aten::index_fill_.int_Tensor", 3, 0)


def call_tensor_overload(name: str, /, *args: Any, **kwargs: Any) -> Any:
    overload, at, peer_at = TENSOR_OVERLOADS[name]
    number, peer = args[at], args[peer_at]
    if name.startswith("aten::index_fill_"):
        # A complex number stays one, so that the op refuses it for real elements.
        dtype = torch.complex64 if isinstance(number, complex) and not peer.is_complex() else peer.dtype
        tensor = torch.scalar_tensor(number, dtype=dtype, device=peer.device)
    else:
        # Through a wide dtype, since `scalar_tensor` refuses a number that overflows, where promotion lets it.
        dtype = torch.result_type(peer, number)
        wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point or dtype.is_complex else torch.int64)
        tensor = torch.scalar_tensor(number, dtype=wide, device=peer.device).to(dtype)
    if name.startswith("aten::pow"):  # its result is contiguous, where the tensor overload's follows the exponent
        out = kwargs["out"] if kwargs else peer.new_empty(peer.shape, dtype=dtype)
        kwargs = {"out": out if out.shape == peer.shape else out.resize_(peer.shape)}
    return Call(find_operator(overload), (*args[:at], tensor, *args[at + 1 :]), kwargs).run()
