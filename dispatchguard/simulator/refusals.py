"""The jobs that a Mac refuses although it has a kernel for the op: recorded dtype gaps, and reported cases."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dispatchguard.simulator import torchvision_ops
from dispatchguard.simulator.counters import PUBLIC_NAMES
from dispatchguard.simulator.limits import SimulatedAbort
from dispatchguard.simulator.mac import Mac, Version
from dispatchguard.simulator.releases import Release

Arguments = dict[str, Any]

NEVER = (1 << 30, 0)
_PYTORCH = "https://github.com/pytorch/pytorch"
_VISION = "https://github.com/pytorch/vision/tree/main/torchvision/csrc/ops/mps"
_EMPTY = "[srcBuf length] > 0 INTERNAL ASSERT FAILED. Placeholder tensor is empty!"


class Refusal(NamedTuple):
    ops: str
    applies: Callable[[Arguments], bool]
    message: str
    source: str
    error: type[Exception] = RuntimeError
    fixed_in_torch: Version = NEVER
    fixed_in_macos: Version = NEVER
    since_torch: Version = (0, 0)

    def holds_on(self, mac: Mac) -> bool:
        return self.since_torch <= mac.torch < self.fixed_in_torch and mac.macos < self.fixed_in_macos


def _empty(*names: str) -> Callable[[Arguments], bool]:
    return lambda a: any(a[name].numel() == 0 for name in names)


def _pools_unevenly(a: Arguments) -> bool:
    sizes = list(zip(a["self"].shape[-2:], a["output_size"], strict=False))
    return not any(all(pair[1 - side] and pair[side] % pair[1 - side] == 0 for pair in sizes) for side in (0, 1))


def _convolved(a: Arguments) -> tuple[torch.Tensor, torch.Tensor, bool]:
    """The input, the weight and whether it is transposed, of `convolution` or of the op inside it."""
    return a.get("input", a.get("self")), a["weight"], a.get("transposed", "output_padding" in a)  # type: ignore[return-value]


def _convolves_widely(a: Arguments) -> bool:
    """Despite its message, `_mps_convolution` tests every dimension of its result."""
    x, weight, is_transposed = _convolved(a)
    if is_transposed or x.dim() != weight.dim() or x.numel() == 0 or not all(a["stride"]):
        return False
    windows = zip(x.shape[2:], weight.shape[2:], a["padding"] * 3, a["dilation"] * 3, a["stride"] * 3, strict=False)
    sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, pad, gap, step in windows]
    return max(len(x), len(weight), *sizes) > 65536


# The messages, and the releases that have them, are those of the macOS wheels.
REPORTED = (
    Refusal(
        "grid_sampler_2d",
        _empty("input", "grid"),
        _EMPTY,
        "https://github.com/kornia/kornia/pull/4354",
        fixed_in_torch=(2, 14),
    ),
    Refusal("baddbmm", _empty("batch1", "batch2"), _EMPTY, f"{_PYTORCH}/issues/187399", fixed_in_torch=(2, 14)),
    Refusal(
        "index_add",
        lambda a: a["source"].numel() == 0 < a["index"].numel(),
        _EMPTY,
        f"{_PYTORCH}/issues/186972",
        fixed_in_torch=(2, 13),
    ),
    # The OpInfo samples of 2.14 have this case, and pass.
    Refusal(
        "linear",
        lambda a: a["input"].shape[-1:] == (0,) and 0 not in (*a["input"].shape[:-1], *a["weight"].shape[:-1]),
        "Metal would abort the process here: no input features in aten::linear",
        f"{_PYTORCH}/issues/190050",
        SimulatedAbort,
        fixed_in_torch=(2, 14),
    ),
    Refusal(
        "_adaptive_avg_pool2d adaptive_avg_pool2d",
        _pools_unevenly,
        "Adaptive pool MPS: input sizes must be divisible by output sizes. "
        "Non-divisible input sizes are not implemented on MPS device yet.",
        f"{_PYTORCH}/issues/143864",
        fixed_in_torch=(2, 16),
    ),
    Refusal(
        "grid_sampler_2d",
        lambda a: a["interpolation_mode"] == 2,
        "MPS: Unsupported Bicubic interpolation",
        f"{_PYTORCH}/blob/v2.10.0/aten/src/ATen/native/mps/operations/GridSampler.mm",
        fixed_in_torch=(2, 11),
    ),
    Refusal(
        "grid_sampler_2d",
        lambda a: a["padding_mode"] == 1,
        "MPS: Unsupported Border padding mode",
        f"{_PYTORCH}/issues/125098",
        fixed_in_torch=(2, 11),
    ),
    Refusal(
        "convolution",
        _convolves_widely,
        "Output channels > 65536 not supported at the MPS device. ",
        f"{_PYTORCH}/issues/134416",
        NotImplementedError,
        fixed_in_macos=(15, 1),
    ),
    Refusal(
        "_scaled_dot_product_attention_math_for_mps",
        lambda a: a.get("dropout_p", 0) > 0,
        "scaled_dot_product_attention for MPS does not support dropout.",
        f"{_PYTORCH}/pull/184126",
        NotImplementedError,
        since_torch=(2, 13),
    ),
    Refusal(
        "_lstm_mps",
        lambda a: a["hx"][0].shape[-1] != a["hx"][1].shape[-1],
        "LSTM with projections is not currently supported with MPS.",
        f"{_PYTORCH}/blob/main/aten/src/ATen/native/mps/operations/RnnOps.mm",
    ),
    *(
        Refusal(
            op,
            lambda a: a["grad"].dtype is torch.float16,
            f"MPS does not support {op[1:].removesuffix('_backward')} backward with float16 inputs.",
            _VISION,
        )
        for op in torchvision_ops.BACKWARD
    ),
    # The shaders are compiled for float and half only.
    Refusal(
        " ".join((*torchvision_ops.FORWARD, *torchvision_ops.BACKWARD)),
        lambda a: dtype_of(a) == "bfloat16",
        "Failed to create function state object for: a torchvision kernel in bfloat16",
        _VISION,
    ),
)


def functional(op: str) -> str:
    op = PUBLIC_NAMES.get(op, op)
    return op if op.endswith("__") else op.removesuffix("_")


def reported_for(op: str) -> list[Refusal]:
    return [refusal for refusal in REPORTED if op in refusal.ops.split()]


def forms_of(op: str, a: Arguments) -> tuple[str, ...]:
    """The names under which a job's gaps are listed: "div", and "div:floor" where an argument picks the kernel.

    "addmm:complex" is a call with a complex scalar.
    """
    if op == "convolution":
        x, weight, is_transposed = _convolved(a)
        was_1d = x.dim() == 4 and x.shape[2] == weight.shape[2] == 1  # torch hands those on as 2-D
        return op, f"{op}:{'transposed' * is_transposed}{x.dim() - 2 - was_1d}d"
    words = [value for value in a.values() if isinstance(value, str)] + ["complex"] * (complex in map(type, a.values()))
    return (op, ":".join([op, *words])) if words else (op,)


def dtype_of(a: Arguments) -> str:
    """The dtype that a job computes in: its first operand's, unless another is of a higher kind."""
    values = (value for name, value in a.items() if name != "condition")
    items = (item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,)))
    dtypes = (item.dtype for item in items if isinstance(item, torch.Tensor))
    dtype = max(dtypes, key=lambda dtype: (dtype.is_complex, dtype.is_floating_point), default=a.get("dtype"))
    return str(dtype).removeprefix("torch.")


def checker(name: str, mac: Mac, release: Release) -> Callable[[Arguments], None] | None:
    """A function that raises for the calls of `name`, such as "add" or "add_", which `mac` refuses. Or None."""
    op = functional(name)
    reported = [refusal for refusal in reported_for(op) if refusal.holds_on(mac)]
    gaps = {(form, dtype) for form, dtype in release.gaps if form.partition(":")[0] == op}

    def check(arguments: Arguments) -> None:
        if gaps and any((form, dtype_of(arguments)) in gaps for form in forms_of(op, arguments)):
            # The record has no messages. This is Metal's for a shader that was not compiled for the dtype.
            raise RuntimeError(
                f"Failed to create function state object for: {op}_{dtype_of(arguments)} "
                "(simulated: PyTorch's own tests expect this op to fail in this dtype on a Mac)"
            )
        for refusal in reported:
            if refusal.applies(arguments):
                raise refusal.error(refusal.message)

    return check if gaps or reported else None
