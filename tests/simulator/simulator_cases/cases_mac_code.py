"""Code written for a Mac runs unchanged and gives the CPU's answers. Run by test_simulator.py."""

import copy
import io
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dispatchguard
from dispatchguard.backend import BACKENDS
from dispatchguard.simulator import NotSimulated


def test_torch_reports_the_device():
    assert torch.backends.mps.is_available() and torch.backends.mps.is_built()
    assert torch.backends.mps.is_macos_or_newer(14, 0) and not torch.backends.mps.is_macos_or_newer(99, 0)
    assert "simulated" in torch.backends.mps.get_name()
    assert torch.accelerator.current_accelerator().type == "mps"
    assert BACKENDS["mps"].dispatch_key == "PrivateUse1"


@pytest.mark.parametrize("device", ["mps", "mps:0", torch.device("mps")])
def test_names_work_on_a_new_thread(device):
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(lambda: torch.tensor([1.0, 2.0], device=device) + torch.ones(2).to(device)).result()
    assert type(x) is torch.Tensor
    assert x.is_mps and not x.cpu().is_mps
    assert repr(x) == "tensor([2., 3.], device='mps:0')"


def test_default_device():
    with torch.device("mps"):
        assert nn.Linear(2, 2)(torch.ones(2)).is_mps


def test_backward_runs_on_the_calling_thread():
    x, seen = torch.ones(2, device="mps", requires_grad=True), []
    x.register_hook(lambda grad: seen.append((threading.get_ident(), grad.device.type)))
    x.sum().backward()
    assert seen[0][0] == threading.get_ident() and seen[0][1] == "mps"


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: (x % 2.5, 2**x, 1 - x, x // 2, torch.where(x > 1, x, 0.1), torch.xlogy(2, x + 1)),
        lambda x: (x.byte() & 3, x.int() << 1, x.int() % 2.5, x.half() * 1e-3, x.int() / 2, x + torch.tensor(2)),
        lambda x: (x.T.contiguous(), x[torch.tensor([1, 0])], x[x > 2], x.unfold(1, 2, 1), x.sort(descending=True)[1]),
        lambda x: (torch.complex(x, x).conj() @ torch.complex(x, x).T, torch.complex(x, x).conj().imag.clone()),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: (x[0].mul_(2), x.T[1].copy_(x[:, 0]), x),
        lambda x: (torch.tril_indices(3, 3, device=x.device), x.to("cpu", non_blocking=True)),
    ],
)
def test_ops_match_the_cpu(compute):
    x = torch.arange(6.0).view(2, 3)
    assert_close(compute(x.to("mps")), compute(x), check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2).eval(), nn.MaxPool2d(2)), (2, 1, 6, 6)),
        (lambda: nn.Sequential(nn.Linear(3, 4), nn.RMSNorm(4), nn.SiLU()), (2, 5, 3)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
        (lambda: nn.LSTM(3, 4), (2, 2, 3)),
        (lambda: nn.GRU(3, 4), (2, 2, 3)),
    ],
)
def test_training_matches_the_cpu(make, shape):
    def step(model, x):
        y = model(x)
        (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True).step()
        with torch.inference_mode():
            return model.state_dict(), model(x)

    torch.manual_seed(0)
    model, x = make(), torch.randn(shape)
    assert_close(step(copy.deepcopy(model).to("mps"), x.to("mps")), step(model, x), check_device=False)


def test_mac_only_kernels_match_the_cpu():
    aten, x, weight = torch.ops.aten, torch.randn(1, 2, 4, 4), torch.randn(2, 2, 3, 3)
    mask, one, none = torch.eye(4, dtype=torch.bool), [1, 1], [0, 0]
    a, w, m = x.to("mps"), weight.to("mps"), mask.to("mps")
    on_device = (
        aten._mps_convolution(a, w, None, none, one, one, 1),
        aten._mps_convolution_transpose(a, w, none, none, one, one, 1),
        aten._scaled_dot_product_attention_math_for_mps(a, a, a, m)[0],
    )
    attention = nn.functional.scaled_dot_product_attention(x, x, x, mask)
    assert_close(on_device, (torch.conv2d(x, weight), torch.conv_transpose2d(x, weight), attention), check_device=False)


def test_the_device_has_its_own_random_stream():
    def draw():
        return torch.rand(8, device="mps").cpu(), nn.functional.dropout(torch.ones(64, device="mps")).cpu()

    torch.manual_seed(3)
    on_cpu = torch.rand(8)
    torch.manual_seed(3)
    state, first = torch.mps.get_rng_state(), draw()
    assert torch.equal(torch.rand(8), on_cpu)
    assert not torch.equal(first[0], on_cpu) and not torch.equal(draw()[1], first[1])
    torch.mps.set_rng_state(state)
    assert_close(draw(), first)


def test_generators():
    generator = torch.Generator("mps").manual_seed(5)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert (generator.device.type, generator.initial_seed()) == ("mps", 5)
    twin = copy.deepcopy(generator)
    for source in (twin, generator):
        torch.mps.manual_seed(5)
        assert_close(torch.randn(4, device="mps", generator=source), torch.randn(4, device="mps"))
    with pytest.raises(RuntimeError, match="Expected a 'mps' device type for generator but found 'cpu'"):
        torch.rand(2, device="mps", generator=torch.Generator())


@pytest.mark.parametrize("make", [lambda: torch.Event("mps", enable_timing=True), lambda: torch.mps.Event(True)])
def test_events(make):
    start, end = make(), make()
    start.record()
    torch.mps.synchronize()
    end.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) > 0


def test_autocast():
    x = torch.ones(2, 2, device="mps", requires_grad=True)
    with torch.autocast("mps", dtype=torch.bfloat16):
        y = x @ x
        dtypes = [t.dtype for t in (y, y.relu(), y.exp(), torch.atan2(y, y), torch.atan2(x, y), x.cpu() @ x.cpu())]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.bfloat16, torch.float32, torch.float32]
    y.sum().backward()
    assert x.grad.tolist() == [[4, 4], [4, 4]]


@pytest.mark.parametrize(("source", "location"), [("mps", None), ("cpu", "mps"), ("mps", "cpu")])
def test_save_and_load(source, location):
    x, file = torch.arange(4.0, device=source), io.BytesIO()
    torch.save([x, x[2:]], file)
    file.seek(0)
    whole, part = torch.load(file, map_location=location)
    part.neg_()
    assert (whole.device.type, whole.tolist()) == (location or source, [0, 1, -2, -3])


def test_cpu_code_still_compiles():
    def noisy(x):
        return x.sin() + torch.rand(3, generator=torch.Generator().manual_seed(1))

    x = torch.ones(3)
    assert_close(torch.compile(noisy, backend="eager")(x), noisy(x))
    assert_close(torch.compile(lambda x: x.cos() * x.is_mps, backend="eager", fullgraph=True)(x), torch.zeros(3))


def test_code_that_chooses_a_device_is_told_of_apple_silicon():
    def choose():
        facts = platform.system(), platform.machine(), platform.processor(), platform.mac_ver()[0][:2]
        return "mps" if facts == ("Darwin", "arm64", "arm", "15") else "cpu"

    assert choose() == "mps"


def test_other_code_is_told_the_truth():
    assert (platform.system(), platform.machine()) == (os.uname().sysname, os.uname().machine)


@pytest.mark.parametrize(
    ("call", "lacked"),
    [
        (lambda: torch.ones(2).pin_memory(), "pinned memory"),
        (lambda: torch.mps.compile_shader("kernel void nothing() {}"), "Metal shaders, and so Inductor"),
        (lambda: torch._convert_weight_to_int4pack(torch.ones(8, 64, device="mps").byte(), 2), "the kernel of aten"),
    ],
)
def test_what_the_simulator_lacks_is_named_with_or_without_the_guard(call, lacked):
    for context in (nullcontext(), dispatchguard.guard()):
        with context, pytest.raises(NotSimulated, match=f"The MPS simulator lacks {lacked}"):
            call()


def test_torchvision_has_the_kernels_of_its_macos_wheel():
    ops = pytest.importorskip("torchvision.ops")
    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 7, 7]]), torch.tensor([0.5, 0.9, 0.1])
    for dtype in (torch.float32, torch.float16):
        assert ops.nms(boxes.to("mps", dtype), scores.to("mps", dtype), 0.5).tolist() == [1, 2]

    def run(device):
        x = torch.arange(64.0, device=device).view(1, 1, 8, 8).requires_grad_()
        ops.roi_align(x, [boxes.to(device)], 2).sum().backward()
        return x.grad, ops.deform_conv2d(x, x.new_full((1, 2, 8, 8), 0.5), x.new_ones(1, 1, 1, 1))

    assert_close(results := run("mps"), run("cpu"), check_device=False)
    with pytest.raises(NotImplementedError, match="_deform_conv2d_backward"):
        results[1].sum().backward()


def test_a_kept_host_view_follows_its_tensor():
    def compute(device):
        x = torch.arange(6.0, device=device)
        seen = [x + 0, x.view(2, 3).T + 0, x.view(torch.int32) + 0, torch._neg_view(x) + 0, x[1:] + 0, x + 0]
        x.resize_(600).fill_(2)
        return *seen, x + 0, torch.add(x[:3], 1, out=x.resize_(0).resize_(3)) + 0

    assert_close(compute("mps"), compute("cpu"), check_device=False)


def attend(x):
    with torch.no_grad():
        weights = nn.functional.scaled_dot_product_attention(x, x, x)
    return x * weights


@pytest.mark.parametrize(
    ("make", "inner"),
    [
        (lambda: nn.Conv1d(2, 3, 2), {"_mps_convolution", "mps_convolution_backward"}),
        (lambda: nn.ConvTranspose1d(2, 3, 2), {"_mps_convolution_transpose", "mps_convolution_transpose_backward"}),
        (lambda: nn.Linear(4, 3), {"linear", "linear_backward"}),
        (lambda: nn.LSTM(4, 3, 2, bidirectional=True), {"_lstm_mps", "lstm_mps_backward"}),
        (lambda: attend, {"_scaled_dot_product_attention_math_for_mps"}),
    ],
)
@pytest.mark.parametrize("start", ["guard", "enable"])
def test_layers_reach_the_ops_that_they_reach_on_a_mac(make, inner, start, tmp_path):
    def step(layer, x):
        y = layer(x.requires_grad_())
        (y[0] if isinstance(y, tuple) else y).sin().sum().backward()
        return x.grad, [each.grad for each in getattr(layer, "parameters", list)()]

    def on_device():
        copied = copy.deepcopy(layer)
        return step(copied.to("mps") if isinstance(copied, nn.Module) else copied, x.to("mps"))

    torch.manual_seed(0)
    layer, x, rules = make(), torch.randn(3, 2, 4), tmp_path / "inner.toml"
    expected = step(copy.deepcopy(layer), x.clone())
    assert_close(on_device(), expected, check_device=False)
    rules.write_text(f'[[rule]]\nid = "inner"\nops = {sorted(inner)}\naction = "cpu"\nreason = "To be seen."')
    guard = getattr(dispatchguard, start)(rules=rules, verify=False)
    try:
        with guard if start == "guard" else nullcontext():
            assert_close(on_device(), expected, check_device=False)
    finally:
        dispatchguard.disable()
    assert inner <= {event.op.split(".")[1] for event in guard.report.events}


def test_metals_convolution_gives_no_bias_gradient():
    x, weight = torch.ones(1, 1, 2, 2, device="mps"), torch.ones(1, 1, 1, 1, device="mps")
    grads = torch.ops.aten.mps_convolution_backward(x, x, weight, [0, 0], [1, 1], [1, 1], 1, [True] * 3)
    assert (grads[1].item(), grads[2]) == (4, None)


def test_an_lstms_gradient_has_the_dropout_of_its_forward_pass():
    def run(x):
        torch.mps.manual_seed(1)
        return lstm(x)[0].sum()

    torch.manual_seed(0)
    lstm, x = nn.LSTM(3, 8, 2, dropout=0.5).to("mps"), torch.randn(2, 1, 3).to("mps").requires_grad_()
    run(x).backward()
    step = 0.05 * x.grad.sign()
    assert_close((run(x + step) - run(x - step)) / 2, (x.grad * step).sum(), rtol=0.02, atol=0)
