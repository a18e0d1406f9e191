"""Fills the dispatcher's table for the simulated device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dispatchguard._torch import simulator as private
from dispatchguard._torch.dispatch import never_compiled
from dispatchguard.simulator import (
    fallback,
    limits,
    mps_only_ops,
    nesting,
    releases,
    storage_ops,
    torchvision_ops,
    workarounds,
)
from dispatchguard.simulator.compute import Job
from dispatchguard.simulator.mac import Mac
from dispatchguard.simulator.releases import Release

KEY = "PrivateUse1"

# A Mac calls its kernel only when no gradient is needed. Here it would always be called, and it has no backward.
_LEFT_COMPOSITE = ("_fused_rms_norm",)
# These end in `new_compressed_tensor`, which refuses MPS but not a custom device.
_COMPRESSED_FACTORIES = (
    *("empty.memory_format", "_sparse_compressed_tensor_with_dims", "_sparse_compressed_tensor_unsafe", "_to_copy"),
    *("sparse_compressed_tensor.comp_plain_value_size", "sparse_compressed_tensor.comp_plain_value"),
)
# Every device shares the sparse kernels of these, which reach the indices and values through dense ops.
_SPARSE_STORAGE_OPS = frozenset(
    "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty empty_like zeros zero_ clone copy_ "
    "copy_sparse_to_sparse_ sparse_resize_ sparse_resize_and_clear_ sparse_dim dense_dim _nnz is_coalesced "
    "_coalesced_".split()
)


def register(aten: torch.library.Library, everything: torch.library.Library, mac: Mac, release: Release) -> None:
    mps_ops = releases.ops_with_mps_kernels(mac.torch, release)
    for name in dict.fromkeys([*mps_ops, *storage_ops.KERNELS]):
        if name not in _LEFT_COMPOSITE:
            aten.impl(name, _kernel(functools.partial(_body, name, mac, release)), KEY)
    nesting.register(aten)
    for name, needed in fallback.ALWAYS_ON_CPU.items():
        if needed not in mps_ops and not mac.worst_case:
            aten.impl(name, functools.partial(fallback.run_on_cpu, private.find_op(name)), KEY)
    for name, decomposition in workarounds.DECOMPOSITIONS.items():
        aten.impl(name, decomposition, KEY)
        aten.impl(name, decomposition, f"Autograd{KEY}")
    # Above autograd only: these ops are composites on a Mac, and the table of device kernels must say so.
    for packet in ("linalg_pinv", "linalg_matrix_rank"):
        kernel = workarounds.with_float32_tolerances(packet)
        for overload in ("atol_rtol_tensor", "atol_rtol_float"):
            aten.impl(f"{packet}.{overload}", kernel, f"Autograd{KEY}", with_keyset=True)
    if not mac.worst_case:
        aten.impl("_batch_norm_impl_index", workarounds.with_float32_statistics(), f"Autograd{KEY}", with_keyset=True)
    aten.impl("_to_copy", never_compiled(workarounds.blocking_to_copy), KEY)
    # Else `module.to("mps")` makes new parameters, which an earlier optimizer or hook knows nothing of.
    for key in (KEY, f"Sparse{KEY}", f"Autograd{KEY}"):
        aten.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    aten.impl("_pin_memory", functools.partial(limits.lack, "pinned memory"), "CPU")
    everything.fallback(fallback.for_missing_kernels(mac.worst_case), KEY)
    for name, keys in releases.installed_keys().items():
        if "SparseMPS" in keys:
            aten.impl(name, _kernel(functools.partial(_sparse_body, name, mac, release)), f"Sparse{KEY}")
    everything.fallback(fallback.refuse_sparse, f"Sparse{KEY}")
    for name in _COMPRESSED_FACTORIES:
        aten.impl(name, fallback.refuse_compressed, f"SparseCsr{KEY}")


def register_torchvision(library: torch.library.Library, mac: Mac, release: Release) -> None:
    for name in (*torchvision_ops.FORWARD, *torchvision_ops.BACKWARD):
        if hasattr(torch.ops.torchvision, name):  # not if its extension failed to load
            op = getattr(torch.ops.torchvision, name).default
            compute = functools.partial(torchvision_ops.compute, op)
            library.impl(name, _kernel(functools.partial(Job, op, mac, release, compute)), KEY)


def _kernel(build: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    body: Callable[..., Any] | None = None  # built at the first call: a program uses few of the ops

    @never_compiled  # after a graph break, Dynamo would trace the simulator itself
    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal body
        with private.below_dispatch_modes(), private.no_torch_function():
            if body is None:
                body = build()
            return body(*args, **kwargs)

    return kernel


def _body(name: str, mac: Mac, release: Release) -> Callable[..., Any]:
    if name in storage_ops.KERNELS:
        return storage_ops.KERNELS[name]
    op = private.find_op(name)
    if op.is_view:  # the CPU's kernel touches metadata only
        return private.cpu_kernel_of(op)
    if name not in mps_only_ops.COMPUTE and not private.runs_on_cpu(op):
        return functools.partial(limits.lack, f"the kernel of {op.name()}")
    return Job(op, mac, release, mps_only_ops.COMPUTE.get(name))


def _sparse_body(name: str, mac: Mac, release: Release) -> Callable[..., Any]:
    op = private.find_op(name)
    if op.is_view or name.partition(".")[0] in _SPARSE_STORAGE_OPS:
        return functools.partial(private.call_sparse_cpu_kernel, op)
    return Job(op, mac, release)


def _can_share_data(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.layout is other.layout and all(side.device.type in ("cpu", "mps") for side in (tensor, other))
