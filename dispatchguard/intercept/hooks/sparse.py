"""Which ops get a hook on the keys of the device's other layouts."""

from __future__ import annotations

from typing import Any, NoReturn

from dispatchguard._torch.operators import has_kernel, is_dispatched, names_with_kernel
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


def sparse_ops(dispatch_key: str) -> dict[str, list[str]]:
    """The keys of each op that computes on a sparse tensor, on the device or on the CPU alone."""
    keys: dict[str, list[str]] = {}
    # A CSR tensor on the CPU and a dense one on the device meet under the device's CSR key.
    for layout in ("Sparse", "SparseCsr"):
        if has_dispatch_key(key := f"{layout}{dispatch_key}"):
            for name in {*names_with_kernel(key), *names_with_kernel(f"{layout}CPU")}:
                if _computes(keys_of(name)[0]):
                    keys.setdefault(name, []).append(key)
    return keys


def _computes(packet: str) -> bool:
    return not any(packet in each for each in (SPARSE_METADATA, NOT_JOBS, ALLOCATIONS))


def refuse_other_layouts(dispatch_key: str, device: str) -> list[Registration]:
    """In place of torch's error, which lists every backend. They are not installed yet."""
    registrations = []
    for layout, factories in _FACTORIES.items():

        def refuse(*args: Any, layout_name: str = layout, **kwargs: Any) -> NoReturn:
            raise layout_error(kwargs.get("layout") if layout_name == "SparseCsr" else "quantized", device)

        if has_dispatch_key(key := f"{layout}{dispatch_key}"):
            names = filter(is_dispatched, (f"aten::{name}" for name in factories))
            registrations += [Registration(name, key, refuse) for name in names if not has_kernel(name, key)]
    return registrations
