"""Torch 2.10 on macOS 14.4, with PYTORCH_ENABLE_MPS_FALLBACK. Run by test_simulator.py."""

import pytest
import torch
from torch.testing import assert_close

assert torch.backends.mps.is_macos_or_newer(14, 4) and not torch.backends.mps.is_macos_or_newer(15, 0)
x = torch.tensor([[3.0, 1.0], [0.5, 2.0]])
on_device = x.to("mps")

with pytest.warns(UserWarning, match="'aten::linalg_qr.*fall back to run on the CPU"):  # later releases have a kernel
    factors = torch.linalg.qr(on_device)
assert factors.Q.is_mps
assert_close(factors.R.cpu(), torch.linalg.qr(x).R)

out = on_device.new_empty(0)
assert torch.special.log_ndtr(on_device, out=out) is out
assert_close(out.cpu(), torch.special.log_ndtr(x))
with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
    torch.poisson(on_device, torch.Generator("mps"))

# The fallback covers nothing that a kernel raises.
with pytest.raises(RuntimeError, match="cumsum_complex64"):
    on_device.cfloat().cumsum(0)
with pytest.raises(RuntimeError, match="Border padding"):
    torch.nn.functional.grid_sample(on_device[None, None], on_device[None, None], "bilinear", "border", False)
with pytest.raises(NotImplementedError, match="65536"):
    torch.conv1d(on_device.new_ones(1, 1, 70_000), on_device[None, :1])
