"""Refusals leave torch untouched, and `install` works after torch has counted its devices."""

import sys
from unittest import mock

import pytest
import torch

from dispatchguard import simulator
from dispatchguard._torch import simulator as private

x = torch.arange(3.0, requires_grad=True)
x.square().sum().backward()
assert not torch.backends.mps.is_available()
torch.manual_seed(1)
noise = torch.rand(3)

with mock.patch.object(private, "has_real_mps", lambda: True), pytest.raises(RuntimeError, match="already has an mps"):
    simulator.install()
with mock.patch.object(private, "custom_backend_name", lambda: "npu"), pytest.raises(RuntimeError, match="'npu'"):
    simulator.install()
assert not simulator.is_installed()

torch.manual_seed(1)
with torch.inference_mode():
    simulator.install()
simulator.install()
assert simulator.is_installed()
assert torch.backends.mps.is_available()
assert (simulator.jobs(), simulator.allocated_bytes()) == (0, 0)
assert torch.equal(torch.rand(3), noise)

y = torch.arange(3.0, device="mps", requires_grad=True)
y.square().sum().backward()
assert torch.equal(y.grad.cpu(), x.grad)
assert "torch._dynamo" not in sys.modules
assert not hasattr(torch.mps, "_initialized")  # so torch.utils.checkpoint forgets the random state, as on a Mac
