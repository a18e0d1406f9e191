"""Private corners of tensors and storages."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import cache

import torch

from dispatchguard._torch import private

negated_view = private("_neg_view")
attention_math = private("ops.aten._scaled_dot_product_attention_math")
lstm = private("_VF.lstm")
NOT_RESIZABLE = "not resizable"  # in the error of `resize_` on memory that torch does not own


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def host_aliaser() -> Callable[[torch.UntypedStorage], torch.UntypedStorage] | None:
    """What gives the CPU an MPS buffer without a copy, from torch 2.13."""
    return getattr(torch.mps, "_host_alias_storage", None)


TWISTER_WORDS = 624
_TWISTER_OFFSET = 24  # in CPUGeneratorImplStateLegacy, after the seed, two counters and the position


def set_twister_words(generator: torch.Generator, words: torch.Tensor) -> None:
    """Fills the state of a CPU generator that has just been seeded."""
    state = generator.get_state()
    state[_TWISTER_OFFSET : _TWISTER_OFFSET + 8 * TWISTER_WORDS] = words.view(torch.uint8)
    generator.set_state(state)


@cache
def _overrides_metadata(kind: type) -> bool:
    names = "shape size dtype device layout ndim dim numel nbytes stride storage_offset is_contiguous is_cpu".split()
    return any(getattr(kind, name) is not getattr(torch.Tensor, name) for name in names)


def as_readable(tensor: torch.Tensor) -> torch.Tensor:
    """A plain alias, if asking for its metadata would run a subclass's code. A lazy parameter's `shape` raises."""
    return torch.Tensor._make_subclass(torch.Tensor, tensor) if _overrides_metadata(type(tensor)) else tensor


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def coo_like(like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A sparse tensor over these very tensors, with no check and no copy."""
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    make = private("ops.aten._sparse_coo_tensor_with_dims_and_tensors").default
    return make(
        like.sparse_dim(), like.dense_dim(), like.shape, indices, values, **options, is_coalesced=like.is_coalesced()
    )


def is_unpickling() -> bool:
    """Whether torch is rebuilding a stored tensor, as it does in `torch.load`."""
    return any(frame.f_globals is vars(private("_utils")) for frame, _ in traceback.walk_stack(None))


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version
