"""A strict stand-in for Apple's MPS backend on a Linux CPU build of PyTorch. See README.md."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch

EMPTY_JOBS = ("abort", "abort-unless-elementwise", "allow")

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(torch.__file__).parent
_METADATA_OPS = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "resize_", "set_", "is_set_to",
}  # fmt: skip
# Allocation is written in device.cpp; the rest have no CPU kernel to borrow.
_NOT_JOBS = {
    "empty", "empty_strided", "permute", "record_stream", "_copy_from", "_copy_from_and_resize",
    "linear_backward", "max_pool2d_backward",
    "_efficientzerotensor", "_fused_rms_norm",
}  # fmt: skip
# On a Mac these reach MPS kernels through code that a Linux build leaves out.
_EXTRA_JOBS = ["copy_", "convolution", "convolution_backward"]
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
    cache = _cache()
    _native = ctypes.CDLL(str(_built(cache)))
    for counter in (_native.standin_jobs, _native.standin_copied_bytes, _native.standin_allocated_bytes):
        counter.restype = ctypes.c_int64
    major, minor = map(int, macos.split("."))
    stock_fallback = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"
    _native.standin_start(major, minor, EMPTY_JOBS.index(empty_jobs), stock_fallback)
    for op in _ops_with_mps_kernels(cache) + _EXTRA_JOBS:
        name = op.partition(".")[0]
        if name not in _NOT_JOBS and op != "pow.Scalar":
            _native.standin_register(op.encode(), name in _METADATA_OPS)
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
    for name in (op, f"{op}_"):
        _native.standin_fault(name.encode(), _C10_NAMES[dtype].encode(), how.encode())


def abort_on_overlap(on: bool = True) -> None:
    """Abort when two threads run jobs or copies at once, as Metal can. Each then takes 0.1 ms longer."""
    _native.standin_abort_on_overlap(on)


def jobs(op: str = "") -> int:
    """Compute jobs dispatched so far, of one op or of all. Copies and views are not jobs."""
    return _native.standin_jobs(op.encode())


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


def _cache() -> Path:
    digest = hashlib.sha256(_SOURCE.read_bytes() + str(_TORCH).encode()).hexdigest()[:12]
    folder = Path.home() / ".cache" / "standin_mps" / f"{torch.__version__}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _built(cache: Path) -> Path:
    library = cache / "device.so"
    if not library.exists():
        draft = cache / f"device.{os.getpid()}.so"
        subprocess.run(
            ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", _SOURCE, f"-I{_TORCH}/include",
             f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{_TORCH}/lib", "-o", draft],
            check=True,
        )  # fmt: skip
        draft.rename(library)
    return library


def _ops_with_mps_kernels(cache: Path) -> list[str]:
    """The ops that this torch release implements for MPS, by its own operator list."""
    listing = cache / "ops.txt"
    if not listing.exists():
        import torchgen
        import yaml

        path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
        entries = {e["func"].split("(")[0]: e for e in yaml.safe_load(path.read_text())}

        def on_mps(entry: dict) -> bool:
            keys = {key.strip() for group in entry.get("dispatch", {}) for key in group.split(",")}
            delegate = entry.get("structured_delegate")
            return "MPS" in keys or (delegate is not None and on_mps(entries[delegate]))

        draft = cache / f"ops.{os.getpid()}.txt"
        draft.write_text("\n".join(name for name, entry in entries.items() if on_mps(entry)))
        draft.rename(listing)
    return listing.read_text().split()


def _fill_in_what_linux_builds_lack() -> None:
    aten = torch.ops.aten

    def linear_backward(x, grad, weight, mask):
        rows = grad.reshape(-1, weight.shape[0])
        with torch.autocast("mps", enabled=False) if torch.is_autocast_enabled("mps") else contextlib.nullcontext():
            inputs = x.reshape(-1, weight.shape[1]).conj()
            return grad @ weight.conj(), rows.t() @ inputs, rows.sum(0) if mask[2] else None

    def max_pool2d_backward(grad, x, kernel, stride=(), padding=(0,), dilation=(1,), ceil_mode=False):
        window = (kernel, stride, padding, dilation, ceil_mode)
        return aten.max_pool2d_with_indices_backward(grad, x, *window, aten.max_pool2d_with_indices(x, *window)[1])

    def attention(q, k, v, mask=None, dropout_p=0.0, is_causal=False, **options):
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, float("-inf"))
        trains = dropout_p or (torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v)))
        op = aten._scaled_dot_product_attention_math if trains else aten._scaled_dot_product_attention_math_for_mps
        return op(q, k, v, mask, dropout_p, is_causal, **options)[0]

    def storage_on_device(storage):
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).to("mps").untyped_storage()

    def copy_from_and_resize(source, target):
        return target.resize_(source.shape).copy_(source)

    library = torch.library.Library("aten", "IMPL")
    library.impl("linear_backward", linear_backward, "MPS")
    library.impl("max_pool2d_backward", max_pool2d_backward, "MPS")
    library.impl("scaled_dot_product_attention", attention, "MPS")
    library.impl("scaled_dot_product_attention", attention, "AutogradMPS")
    library.impl("_copy_from", lambda source, target, non_blocking=False: target.copy_(source), "MPS")
    library.impl("_copy_from_and_resize", copy_from_and_resize, "MPS")
    _keep.append(library)
    torch.UntypedStorage.mps = storage_on_device
