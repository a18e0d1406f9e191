"""Private corners of tensors and storages."""

from __future__ import annotations

from collections.abc import Callable

import torch

from dispatchguard._torch import private

negated_view = private("_neg_view")
attention_math = private("ops.aten._scaled_dot_product_attention_math")
lstm = private("_VF.lstm")
PRINTER = (private("_tensor_str"), "_tensor_str")  # the module and name of what formats a tensor's values


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def host_aliaser() -> Callable[[torch.UntypedStorage], torch.UntypedStorage] | None:
    """What gives the CPU an MPS buffer without a copy, from torch 2.13."""
    return getattr(torch.mps, "_host_alias_storage", None)
