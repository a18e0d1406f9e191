"""Moves bytes between the host and the device without asking the device to understand them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import modes_lifted
from dispatchguard._torch.operators import find_operator
from dispatchguard._torch.tensors import negated_view
from dispatchguard.errors import GuardError
from dispatchguard.policy.ops.shapes import span

_CPU = torch.device("cpu")
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every device allocates and copies these itself.
NATIVE_DTYPES = frozenset({torch.float32, torch.float16, torch.bool, torch.int8, *INTEGERS.values()})
# Bounds the temporary that a device may make for one copy.
CHUNK_BYTES = 1 << 30
MAX_STRIDED_RANK = 8
_view_as_dtype = find_operator("aten::view.dtype").composite_kernel(implicit=False)  # it passes no hook


def _on_host(value: complex, dtype: torch.dtype) -> Tensor:
    return torch.full((), value, dtype=dtype, device="cpu")


def bit_pattern(value: complex, dtype: torch.dtype) -> Any:
    with modes_lifted():  # a constant, even while a graph is being traced
        return _on_host(value, dtype).view(INTEGERS[dtype.itemsize]).item()


def rounded(value: complex, dtype: torch.dtype) -> Any:
    with modes_lifted():
        return _on_host(value, torch.complex128 if dtype.is_complex else torch.float64).to(dtype).item()


def byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of storage, each once, in whatever order."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def with_lazy_bits_of(like: Tensor, tensor: Tensor) -> Tensor:
    """Flips the conjugate and negative flags that `like` has. No data changes."""
    if like.is_conj():
        tensor = tensor.conj()
    return negated_view(tensor) if like.is_neg() else tensor


def as_bits(tensor: Tensor) -> Tensor:
    """A view of what is stored, in a dtype that every device can copy."""
    tensor = with_lazy_bits_of(tensor, tensor)
    if tensor.dtype in NATIVE_DTYPES:
        return tensor
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS[tensor.element_size()])


def unexpanded(tensor: Tensor) -> Tensor:
    """The tensor with each expanded dimension cut to one element."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides, strict=True)]
    return tensor.as_strided(shape, strides)


def copy_bits(target: Tensor, source: Tensor) -> None:
    """Copies what is stored, between tensors of one dtype and shape. Lazy flags play no part."""
    target, source = as_bits(target), as_bits(source)
    is_modest = target.nbytes <= CHUNK_BYTES and target.dim() <= MAX_STRIDED_RANK
    if is_modest or target.stride() != source.stride() or not is_dense(target):
        target.copy_(source)
        return
    flat_target, flat_source = (tensor.as_strided((tensor.numel(),), (1,)) for tensor in (target, source))
    step = CHUNK_BYTES // target.element_size()
    for start in range(0, target.numel(), step):
        flat_target[start : start + step].copy_(flat_source[start : start + step])


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor of any dtype, the device's allocator seeing bytes alone where it must."""
    if dtype in NATIVE_DTYPES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    check_storage(dtype, device)
    return _over_bytes(shape, strides, dtype, device)


def _over_bytes(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    raw = torch.empty(span(shape, strides) * dtype.itemsize, dtype=torch.uint8, device=device)
    return _view_as_dtype(raw, dtype).as_strided(shape, strides)


@cache
def check_storage(dtype: torch.dtype, device: torch.device) -> None:
    """That Metal lets such views through is not documented, so it is tried once before it is relied on."""
    if device.type == "meta":
        return
    sent = torch.arange(6 * dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype).view(2, 3)
    received = torch.empty_like(sent.T)
    problem = f"{device} cannot hold {dtype} as raw bytes. Use another dtype, or keep this tensor on the CPU."
    try:
        held = _over_bytes(sent.shape, sent.stride(), dtype, device)
        copy_bits(held, sent)
        copy_bits(received, held.T)
    except (RuntimeError, TypeError) as error:
        raise GuardError(problem) from error
    if not torch.equal(as_bits(received), as_bits(sent.T)):
        raise GuardError(problem)


def tensor_over(storage: torch.UntypedStorage, start: int, like: Tensor) -> Tensor:
    """A CPU tensor laid out like `like`, from byte `start` of a host storage."""
    tensor = torch.empty(0, dtype=like.dtype, device=_CPU)
    return with_lazy_bits_of(like, tensor.set_(storage, start // like.itemsize, like.shape, like.stride()))


def view_like(owner: Tensor, like: Tensor) -> Tensor:
    """A view of the storage of `owner`, with the dtype and layout of `like`."""
    if owner.dtype != like.dtype:
        storage = owner.untyped_storage()
        whole = storage.nbytes() // like.itemsize * like.itemsize
        owner = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(storage, 0, (whole,), (1,)).view(like.dtype)
    view = with_lazy_bits_of(owner, owner).as_strided(like.shape, like.stride(), like.storage_offset())
    return with_lazy_bits_of(like, view)
