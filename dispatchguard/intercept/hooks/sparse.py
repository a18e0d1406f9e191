"""Which ops get a hook on the keys of the device's other layouts."""

from __future__ import annotations

from typing import Any, NoReturn

from dispatchguard._torch.operators import is_dispatched, names_with_kernel
from dispatchguard._torch.registration import Registration, has_dispatch_key
from dispatchguard.policy.ops.names import keys_of
from dispatchguard.policy.ops.roles import ALLOCATIONS, NOT_JOBS, SPARSE_METADATA
from dispatchguard.remedies.cpu.transfer import layout_error

_FACTORIES = {
    "SparseCsr": "empty.memory_format _sparse_compressed_tensor_with_dims _sparse_compressed_tensor_unsafe "
    "sparse_compressed_tensor.comp_plain_value sparse_compressed_tensor.comp_plain_value_size".split(),
    "Quantized": "empty.memory_format empty_quantized _empty_affine_quantized "
    "_empty_per_channel_affine_quantized".split(),
}


def coo_hooks(dispatch_key: str) -> tuple[str, set[str]]:
    """The key of the device's sparse COO tensors, and the ops that compute on one there or on the CPU."""
    if not has_dispatch_key(key := f"Sparse{dispatch_key}"):
        return key, set()
    names = {*names_with_kernel(key), *names_with_kernel("SparseCPU")}
    return key, {name for name in names if keys_of(name)[0] not in SPARSE_METADATA | NOT_JOBS | ALLOCATIONS}


def refuse_other_layouts(dispatch_key: str, device: str) -> list[Registration]:
    """In place of torch's error, which lists every backend."""
    registrations = []
    for layout, factories in _FACTORIES.items():

        def refuse(*args: Any, layout_name: str = layout, **kwargs: Any) -> NoReturn:
            raise layout_error(kwargs.get("layout") if layout_name == "SparseCsr" else "quantized", device)

        if has_dispatch_key(key := f"{layout}{dispatch_key}"):
            missing = {f"aten::{name}" for name in factories} - set(names_with_kernel(key))
            registrations += [Registration(name, key, refuse) for name in filter(is_dispatched, missing)]
    return registrations
