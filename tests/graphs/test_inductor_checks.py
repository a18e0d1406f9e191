"""The check of compiled graphs under Inductor itself, on a CUDA GPU if there is one and else on CPU graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import sample
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchguard
from dispatchguard.graphs.compile.checked_graph import CheckedGraph

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
aten = torch.ops.aten


@pytest.fixture
def guard(monkeypatch, request):
    torch.compiler.reset()
    if DEVICE == "cpu":
        request.getfixturevalue("device")  # without one, a guard does nothing
        monkeypatch.setattr(CheckedGraph, "_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: None, raising=False)
        monkeypatch.setattr(torch.cpu, "set_rng_state", lambda *_: None, raising=False)
    with dispatchguard.guard("cuda" if DEVICE == "cuda" else "mps") as entered:
        yield entered


def miscompiling(op, instead):
    def swap(graph):
        for node in graph.find_nodes(op="call_function", target=op):
            node.target = instead

    return torch._inductor.config.patch(post_grad_custom_post_pass=swap, fx_graph_cache=False)


def faulty(guard):
    return sorted({event.op.split()[0] for event in guard.report.events if event.action == "eager"})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)

    def forward(self, x):
        return F.max_pool2d(self.norm(self.convolution(x)).sin(), 2).flatten(1)


@pytest.mark.parametrize(
    ("op", "graphs"), [(aten.sin.default, ["compiled"]), (aten.cos.default, ["backward"]), (aten.tan.default, [])]
)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"] if DEVICE == "cuda" else ["default"])
def test_training_steps(guard, op, graphs, mode):
    eager = Net().to(DEVICE)
    net = copy.deepcopy(eager)
    compiled = torch.compile(net, mode=mode)
    with miscompiling(op, aten.tanh.default), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for seed in range(4):
            for model in (eager, compiled):
                model.zero_grad()
                model(sample(4, 3, 10, 10, device=DEVICE, seed=seed)).square().mean().backward()
            got, wanted = ([*each.buffers(), *(p.grad for p in each.parameters())] for each in (net, eager))
            torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-3)
    assert faulty(guard) == graphs


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wrong_graph_with_a_dropout_has_one_mask_in_both_passes(guard, is_checkpointed, dtype):
    def layer(x):
        return F.dropout(x * 2, 0.5)

    def function(x):
        return x.exp(), checkpoint(layer, x, use_reentrant=False) if is_checkpointed else layer(x)

    x = sample(500, dtype=dtype, device=DEVICE).requires_grad_()
    with miscompiling(aten.exp.default, aten.tanh.default):
        grown, dropped = torch.compile(function)(x)
        dropped.sum().backward()
    torch.testing.assert_close((grown, x.grad), (x.exp(), (dropped != 0).to(dtype) * 4))
    assert faulty(guard) == ["compiled"]


def test_routing_in_bfloat16_raises_no_alarm(guard):
    def route(x, weights):
        scores, experts = (F.layer_norm(x, (64,)) * 3).softmax(-1).topk(2)
        order = experts.flatten().argsort()
        return weights[experts.flatten()[order]] * scores.flatten()[order, None] * x[order // 2]

    compiled = torch.compile(route, dynamic=True)
    for rows in (40, 129):
        x = sample(rows, 64, dtype=torch.bfloat16, device=DEVICE).requires_grad_()
        compiled(x, sample(64, 64, dtype=torch.bfloat16, device=DEVICE).requires_grad_()).sum().backward()
    assert faulty(guard) == [] and guard.report.evidence.checks
