"""Modules whose composites reach ops that only MPS has. Healthy ones give the CPU's answers and stay on the device."""

import json
import textwrap

import pytest
from standin.running import on_standin

_PROGRAM = """
import contextlib, copy, json, os, sys, torch, dispatchguard, standin_mps
from torch import nn
from torch.utils._pytree import tree_leaves

def results(module, x, device):
    module, x = copy.deepcopy(module).to(device), x.clone().to(device).requires_grad_()
    outputs = tree_leaves(module(x))
    sum(each.square().sum() for each in outputs).backward()
    return [each.detach().cpu() for each in (*outputs, x.grad, *(each.grad for each in module.parameters()))]

def jobs_of(module, x):
    wanted = results(module, x, "cpu")
    for _ in range(3):
        with standin_mps.trace() as reached:
            torch.testing.assert_close(results(module, x, "mps"), wanted, rtol=1e-4, atol=1e-4)
    return sorted({op for op, _, _ in reached if "mps" in op or "linear" in op or op == "mm"})

for how in ("none", "guard", "enable"):
    torch.manual_seed(0)
    os.environ["DISPATCHGUARD_CACHE"] = os.path.join(sys.argv[1], how)
    guard = how != "none" and getattr(dispatchguard, how)(strict=True)
    with guard if how == "guard" else contextlib.nullcontext():
        exec(sys.argv[2])
    assert not guard or not guard.report.events, (how, guard.report.events)
"""


def printed(source, folder, **variables):
    """What the source prints, which is the same with no guard and under each interceptor."""
    lines = on_standin("-c", _PROGRAM, folder, textwrap.dedent(source), **variables).splitlines()
    assert lines == lines[: len(lines) // 3] * 3
    return list(map(json.loads, lines[: len(lines) // 3]))


def test_the_gradient_of_a_convolution_with_a_bias_stays_on_the_device(tmp_path):
    source = """
        for rank in (1, 2, 3):
            for kind in ("Conv", "ConvTranspose"):
                module = getattr(nn, f"{kind}{rank}d")(4, 6, 3, stride=2, padding=1, groups=2)
                print(json.dumps(jobs_of(module, torch.randn(2, 4, *[7] * rank))))
        x, weight, grad = (torch.ones(1, 1, 1, 1, device="mps") for _ in range(3))
        grads = torch.ops.aten.mps_convolution_backward(x, grad, weight, [0, 0], [1, 1], [1, 1], 1, [True] * 3)
        assert grads[2] is None
    """
    plain = ["_mps_convolution", "mps_convolution_backward"]
    transposed = ["_mps_convolution_transpose", "mps_convolution_transpose_backward"]
    assert printed(source, tmp_path) == [plain, transposed] * 3


def test_the_gradient_of_a_one_layer_lstm_stays_on_the_device(tmp_path):
    source = """
        for options in {}, {"bias": False, "batch_first": True}, {"num_layers": 2, "bidirectional": True}:
            print(json.dumps(jobs_of(nn.LSTM(3, 5, **options), torch.randn(4, 2, 3))))
        x, state = torch.ones(4, 2, 3, device="mps"), [torch.ones(1, 2, 5, device="mps")] * 2
        weights = list(nn.LSTM(3, 5, device="mps").parameters())
        assert torch._lstm_mps(x, state, weights, True, 1, 0.0, True, False, False)[5].numel() == 0
    """
    assert printed(source, tmp_path, STANDIN_TORCH="2.16") == [["_lstm_mps", "lstm_mps_backward"]] * 3


@pytest.mark.parametrize(("release", "backward"), [("2.13", "linear_backward"), ("2.16", "mm")])
def test_linear_and_attention_raise_no_alarm_by_their_layouts_and_unwritten_weights(release, backward, tmp_path):
    source = """
        images = torch.randn(2, 5, 6, 4).contiguous(memory_format=torch.channels_last)
        print(json.dumps(jobs_of(nn.Linear(4, 3), images)))
        query, key = torch.randn(1, 2, 1, 64), torch.randn(1, 2, 9, 64)
        attend = nn.functional.scaled_dot_product_attention
        torch.testing.assert_close(attend(query.to("mps"), *[key.to("mps")] * 2).cpu(), attend(query, key, key))
    """
    assert printed(source, tmp_path, STANDIN_TORCH=release) == [["linear", backward]]


def test_the_lstms_gradient_passes_through_its_own_dropout():
    source = """
        import torch
        lstm, x, step = torch.nn.LSTM(3, 5, 3, dropout=0.5, device="mps"), *torch.randn(2, 4, 2, 3, device="mps")

        def loss(x):
            torch.mps.manual_seed(1)
            return lstm(x)[0].sum()

        with torch.autograd.set_multithreading_enabled(False):  # its thread can abort a Python that is exiting
            (grad,) = torch.autograd.grad(loss(x.requires_grad_()), x)
        print([(grad * step).sum().item(), (loss(x + step / 20) - loss(x - step / 20)).item() * 10])
    """
    derivative, difference = json.loads(on_standin("-c", textwrap.dedent(source)))
    assert derivative == pytest.approx(difference, rel=0.02)
