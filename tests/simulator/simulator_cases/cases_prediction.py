"""By default the simulator does what a Mac with torch 2.13 does. Run by test_simulator.py."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import dispatchguard
from dispatchguard import simulator
from dispatchguard.simulator import SimulatedAbort


def ones(*shape, dtype=None, device="mps"):
    return torch.ones(shape, dtype=dtype).to(device)


def scatter(x, how):
    return x.scatter_reduce_(0, torch.zeros_like(x, dtype=torch.int64), x.clone(), how)


REFUSED = [
    (lambda d: F.conv1d(*[ones(1, 1, 2, dtype=torch.int64, device=d)] * 2), "convolution_int64"),
    (lambda d: F.conv_transpose3d(*[ones(1, 1, 2, 2, 2, device=d).half()] * 2), "convolution_float16"),
    (lambda d: scatter(ones(2, dtype=torch.int64, device=d), "prod"), "scatter_reduce_int64"),
    (lambda d: torch.linalg.inv(torch.eye(2, dtype=torch.complex64, device=d)), "linalg_inv_ex_complex64"),
    (lambda d: F.adaptive_avg_pool2d(ones(1, 1, 5, 4, device=d), 2), "must be divisible"),
    (lambda d: F.grid_sample(ones(1, 1, 2, 2, device=d), ones(1, 0, 2, 2, device=d)), "Placeholder tensor is empty"),
    (lambda d: ones(1, device=d).baddbmm(ones(2, 0, 3, device=d), ones(2, 3, 1, device=d)), "Placeholder"),
    (lambda d: F.linear(ones(2, 0, device=d), ones(3, 0, device=d), ones(3, device=d)), "would abort"),
    (lambda d: torch.linalg.svdvals(ones(2, 2, device=d)), "not currently implemented"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_what_a_mac_refuses_works_under_the_guard(call, message):
    with pytest.raises(RuntimeError, match=message):
        call("mps")
    with dispatchguard.guard():
        assert_close(call("mps").cpu(), call("cpu"))


@pytest.mark.parametrize(
    "call",
    [
        lambda d: (ones(0, device=d).sum(), ~ones(0, dtype=torch.int32, device=d), ones(2, device=d).repeat(0)),
        lambda d: (ones(2, 0, device=d) @ ones(0, 2, device=d), F.linear(ones(0, 2, device=d), ones(3, 2, device=d))),
        lambda d: torch.nn.BatchNorm1d(2, device=d)(ones(0, 2, device=d)),
        lambda d: F.conv_transpose2d(*[ones(1, 1, 2, 2, device=d).half()] * 2),
        lambda d: (scatter(ones(2, dtype=torch.int64, device=d), "sum"), scatter(ones(2, device=d), "prod")),
        lambda d: [F.adaptive_avg_pool2d(ones(1, 1, 4, 4, device=d), size) for size in (2, 8)],
        lambda d: F.conv1d(ones(1, 1, 70_000, device=d), ones(1, 1, 3, device=d)),
    ],
)
def test_their_neighbours_work(call):
    assert_close(call("mps"), call("cpu"), check_device=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [(lambda: ones(1).expand(2**31 + 5).sum(), "larger than INT_MAX"), (lambda: ones(*[1] * 17).neg(), "<= 16")],
)
def test_limits_are_errors_and_no_aborts(call, message):
    with pytest.raises(RuntimeError, match=message) as raised:
        call()
    assert not isinstance(raised.value, SimulatedAbort)


def test_what_a_mac_always_sends_to_the_cpu():
    def compute(device):
        x = torch.tensor([[3.0, 1.0], [0.0, 2.0]], device=device, requires_grad=True)
        torch.linalg.svd(x).S.square().sum().backward()
        weight = x.detach().clone()
        return x.grad, F.embedding(torch.tensor([0], device=device), weight, max_norm=1.0), weight

    copied = simulator.copied_bytes()
    with pytest.warns(UserWarning, match="will fall back to run on the CPU"):
        results = compute("mps")
    assert all(result.is_mps for result in results) and simulator.copied_bytes() > copied + 24
    assert_close(results, compute("cpu"), check_device=False)


def test_it_cannot_become_another_mac():
    simulator.install()
    simulator.install(worst_case=False, torch="2.13.0")
    with pytest.raises(RuntimeError, match="already installed as"):
        simulator.install(worst_case=True)
