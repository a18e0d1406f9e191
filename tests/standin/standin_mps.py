"""A strict stand-in for Apple's MPS backend on a Linux CPU build of PyTorch. See README.md."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

import standin_build
import torch

EMPTY_JOBS = ("abort", "abort-unless-elementwise", "allow")

# One function serves the CPU and MPS: it touches metadata only, or dispatches again.
_SHARED_OPS = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "resize_", "set_", "is_set_to", "_to_sparse",
}  # fmt: skip
# Allocation is written in device.cpp; the rest have no CPU kernel to borrow.
_NOT_JOBS = {
    "empty", "empty_strided", "permute", "record_stream", "_copy_from", "_copy_from_and_resize",
    "_efficientzerotensor", "_fused_rms_norm",
}  # fmt: skip
# On a Mac these reach MPS kernels through code that a Linux build leaves out.
_EXTRA_JOBS = ["copy_"]
if torch.__version__ >= "2.14":  # before that, its stub has no kernel on a Mac either
    _EXTRA_JOBS.append("conj_physical_")
_EXTRA_SPARSE_JOBS = {"sparse_mask", "_sparse_mask_projection"}
# To break or count one of these composites is to break or count the jobs inside it.
_INNER_JOBS = {
    "convolution": ("_mps_convolution", "_mps_convolution_transpose"),
    "convolution_backward": ("mps_convolution_backward", "mps_convolution_transpose_backward"),
}
_C10_NAMES = {
    torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16", torch.bool: "Bool",
    torch.int64: "Long", torch.int32: "Int", torch.int16: "Short", torch.int8: "Char",
    torch.uint8: "Byte", torch.complex64: "ComplexFloat",
}  # fmt: skip

_native: ctypes.CDLL
_keep: list[torch.library.Library] = []


def install(macos: str = "15.0", empty_jobs: str = "abort") -> None:
    """Make `mps` a working device in this process. Call it once, right after `import torch`."""
    global _native
    _native = ctypes.CDLL(str(standin_build.library()))
    _native.standin_trace.restype = ctypes.c_char_p
    for counter in ("jobs", "waits", "copied_bytes", "allocated_bytes"):
        getattr(_native, f"standin_{counter}").restype = ctypes.c_int64
    major, minor = map(int, macos.split("."))
    stock_fallback = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"
    release = [int(part) for part in os.environ.get("STANDIN_TORCH", torch.__version__).split(".")[:2]]
    _native.standin_start(major, minor, EMPTY_JOBS.index(empty_jobs), stock_fallback, 100 * release[0] + release[1])
    kernels = standin_build.kernels()
    for op in kernels["dense"] + _EXTRA_JOBS:
        name = op.partition(".")[0]
        if name not in _NOT_JOBS and op != "pow.Scalar":
            _native.standin_register(op.encode(), False, name in _SHARED_OPS)
    for op, is_shared in kernels["sparse"].items():
        _native.standin_register(op.encode(), True, is_shared and op not in _EXTRA_SPARSE_JOBS)
    _native.standin_register_by_hand()
    _fill_in_what_linux_builds_lack()
    torch._C._has_mps = True
    torch._C._mps_get_name = lambda: "Apple M2 (stand-in)"
    torch._C._mps_get_core_count = lambda: 8
    torch._C._mps_host_alias_storage = _host_alias_storage
    if not torch._C._mps_is_available():
        raise RuntimeError("install() came too late: something has already asked torch about MPS")


def break_op(op: str, dtype: torch.dtype, how: str) -> None:
    """Break every form of `op` for `dtype`, in one of the ways that README.md lists; '' mends it."""
    for name in _INNER_JOBS.get(op, (op, f"{op}_")):
        _native.standin_fault(name.encode(), _C10_NAMES[dtype].encode(), how.encode())


@contextlib.contextmanager
def trace() -> Iterator[set[tuple[str, torch.dtype, str]]]:
    """After the block, the set holds each (op, dtype, condition) for which `break_op` would have struck in it."""
    dtypes = {name: dtype for dtype, name in _C10_NAMES.items()}
    reached: set[tuple[str, torch.dtype, str]] = set()
    _native.standin_trace(True)
    try:
        yield reached
    finally:
        rows = [line.split(",") for line in _native.standin_trace(False).decode().splitlines()]
        reached.update((op, dtypes[dtype], condition) for op, dtype, condition in rows if dtype in dtypes)


def abort_on_overlap(on: bool = True) -> None:
    """Abort when two threads run jobs or copies at once, as Metal can. Each then takes 0.1 ms longer."""
    _native.standin_abort_on_overlap(on)


def jobs(op: str = "") -> int:
    """Compute jobs dispatched so far, of one op or of all. Copies and views are not jobs."""
    return sum(_native.standin_jobs(name.encode()) for name in _INNER_JOBS.get(op, (op,)))


def waits() -> int:
    """How often the host has waited for the device so far: blocking copies, `item()` and `synchronize()`."""
    return _native.standin_waits()


def copied_bytes() -> int:
    """Bytes copied between host and device so far."""
    return _native.standin_copied_bytes()


def allocated_bytes() -> int:
    """Bytes asked of the device's allocator so far."""
    return _native.standin_allocated_bytes()


def _host_alias_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    if _native.standin_queued():
        raise RuntimeError("stand-in MPS: a buffer was aliased with jobs queued; synchronize first")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias.keeps_alive = storage
    return alias


def _fill_in_what_linux_builds_lack() -> None:
    def storage_on_device(storage):
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).to("mps").untyped_storage()

    def copy_from_and_resize(source, target):
        return target.resize_(source.shape).copy_(source)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", lambda source, target, non_blocking=False: target.copy_(source), "MPS")
    library.impl("_copy_from_and_resize", copy_from_and_resize, "MPS")
    _keep.append(library)
    torch.UntypedStorage.mps = storage_on_device
