"""Each way of capturing a graph gives under the guard the graph that it gives without."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import counts, sample
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch.operators import wrapped_number

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
pytestmark = pytest.mark.filterwarnings("ignore:.*trace", "ignore::DeprecationWarning")


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.transposed = nn.Conv2d(2, 2, 3, padding="same"), nn.ConvTranspose2d(2, 2, 2, 2)
        self.line, self.norm = nn.Conv1d(2, 3, 2, bias=False), nn.BatchNorm2d(2)

    def forward(self, x):
        return self.line(F.max_pool2d(self.transposed(self.norm(self.plain(x)).relu()), 2).flatten(2))


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.rnn, self.lstm = nn.GRUCell(4, 4), nn.RNNCell(4, 4), nn.LSTMCell(4, 4)

    def forward(self, x):
        rows = x[0, 0]
        return self.lstm(self.rnn(self.gru(rows, rows), rows), (rows, rows))[0]


class Numbers(nn.Module):
    def forward(self, x):
        return 2 ** (x * 3).softmax(-1)[:, 1] + torch.zeros(x.size(3), device=x.device) - x.size(2)


class Literals(nn.Module):
    """Under `guard()` each is a constant on the device, where torch alone records a CPU constant and its move."""

    def forward(self, x):
        y = x * torch.tensor([0.5, 1.0, 2.0, 3.0], device=x.device) + x.new_tensor(2.0)
        y[0, 1] = 3
        y[:, :, [0, 2]] += 1
        return y


def model_on(kind, device):
    torch.manual_seed(0)
    return kind().to(device).eval()


def skip_unless_traceable(kind, device):
    if not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    one = torch.ones(1, 1, 1, device=device)
    try:
        kind is Convolutions and torch._convolution(one, one, None, [1], [0], [1], False, [0], 1, *[False] * 4)
    except NotImplementedError:
        pytest.skip("this device runs `convolution` whole, and a traced graph calls the op inside it")


def plain(graph):
    """Without source lines and notes on gradients, and with values numbered in order."""
    text, numbers = re.sub(r"\.___torch_mangle_\d+| # .*|, scope: .*|requires_grad=\d", "", str(graph)), {}
    return re.sub(r"%[\w./:]+", lambda name: f"%{numbers.setdefault(name[0], len(numbers))}", text)


def traced(model, x):
    return torch.jit.trace(model, x, check_trace=False).inlined_graph


def for_onnx(model, x):
    utilities = pytest.importorskip("torch.onnx._internal.torchscript_exporter.utils")
    with utilities.exporter_context(model, torch.onnx.TrainingMode.EVAL, False):
        return utilities._model_to_graph(model, (x,))[0]


CAPTURES = {
    "trace": traced,
    "onnx": for_onnx,
    "script": lambda model, x: torch.jit.script(model).inlined_graph,
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model).code,
    "make_fx": lambda model, x: make_fx(model)(x).code,
    "export": lambda model, x: torch.export.export(model, (x,)).graph_module.code,
}
# Torch itself cannot capture these.
IMPOSSIBLE = {("onnx", Cells), ("symbolic_trace", Numbers)}
CASES = [(name, kind) for name in CAPTURES for kind in (Convolutions, Cells, Numbers) if (name, kind) not in IMPOSSIBLE]


@pytest.mark.parametrize(("name", "kind"), CASES)
@pytest.mark.parametrize("place", ["cpu", "mps"])
def test_the_graph_is_the_unguarded_one(protect, name, kind, place):
    if name in ("trace", "onnx", "script"):
        skip_unless_traceable(kind, place)
    x = sample(1, 2, 4, 4, device=place)
    expected = plain(CAPTURES[name](model_on(kind, place), x))
    with protect():
        assert plain(CAPTURES[name](model_on(kind, place), x)) == expected


@pytest.mark.parametrize("kind", [Convolutions, Cells, Numbers, Literals])
@pytest.mark.parametrize(
    ("context", "dtype"),
    [(nullcontext, torch.float32), (torch.no_grad, torch.float64), (torch.inference_mode, torch.float32)],
)
def test_a_traced_model_heeds_its_input(protect, device, kind, context, dtype):
    skip_unless_traceable(kind, device)
    first, second = sample(2, 1, 2, 4, 4, dtype=dtype)
    with protect():
        model = model_on(kind, device).to(dtype)
        with context():
            actual = torch.jit.trace(model, first.to(device), check_trace=False)(second.to(device)).cpu()
    torch.testing.assert_close(actual, model_on(kind, "cpu").to(dtype)(second))


def test_a_number_that_was_first_met_in_inference_mode_serves_outside_it():
    with torch.inference_mode():
        wrapped_number(1234)
    assert not (number := wrapped_number(1234)).is_inference()
    assert (torch.ones(2, dtype=torch.int16) * number).dtype == torch.int16


@needs_torchscript
def test_a_rule_on_convolution_holds_while_it_is_traced(protect, device, rule_file):
    first, second = sample(2, 1, 2, 4, 4)
    model = model_on(Convolutions, device)
    with protect(rules=[rule_file('ops = ["convolution"]', 'action = "cpu"')]) as active:
        module = torch.jit.trace(model, first.to(device), check_trace=False)
        assert counts(active, "cpu")["convolution"] == 3
    torch.testing.assert_close(module.cpu()(second), model_on(Convolutions, "cpu")(second))


@needs_torchscript
def test_without_the_guard_any_mode_loses_the_convolution(no_live_tensors):
    class Idle(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    model, x = nn.Conv1d(1, 1, 1), sample(1, 1, 2)
    with torch.no_grad(), Idle():
        module = torch.jit.trace(torch.nn.Sequential(model, nn.ReLU()), x, check_trace=False)
    assert torch.equal(module(x), module(x + 100))
    assert "_convolution" not in str(module.inlined_graph)


@pytest.mark.parametrize("gradients", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("action", ["cpu", "upcast"])
def test_a_rule_on_convolution_holds_when_the_graph_is_run(protect, device, rule_file, breaks, action, gradients):
    skip_unless_traceable(Convolutions, device)
    x, model = sample(1, 2, 4, 4).half(), model_on(Convolutions, device).half()
    expected, module = model(x.to(device)).cpu(), torch.jit.trace(model, x.to(device))
    breaks("convolution", torch.float16)
    assert not torch.allclose(module(x.to(device)).cpu(), expected, atol=1e-2)
    rule = rule_file('ops = ["convolution"]', 'dtypes = ["float16"]', f'action = "{action}"')
    with protect(rules=[rule], verify=False) as active, gradients():
        torch.testing.assert_close(module(x.to(device)).cpu(), expected, atol=1e-2, rtol=0)
    assert counts(active, action) == {"_convolution": 2, "convolution": 1}  # padding="same" is traced as another op


def test_tracing_just_after_the_last_float64_tensor_has_died(protect, device, no_live_tensors):
    skip_unless_traceable(Convolutions, device)
    (first, second), model = sample(2, 1, 2, 5, 5, device=device), model_on(Convolutions, device)
    with protect():
        kept = first.double()
    del kept
    module = torch.jit.trace(model, first, check_trace=False)
    assert torch.equal(module(second), model(second))


def test_a_rule_on_a_convolutions_result_holds_when_the_graph_is_run(protect, device, rule_file):
    skip_unless_traceable(Convolutions, device)
    model, x = nn.Conv1d(2, 2, 3), sample(1, 2, 20)
    expected, module = model(x), torch.jit.trace(model.to(device), x.to(device))
    lines = "result = { longest_dim = { above = 8 } }", 'action = "chunk"', "parameters = { max_extent = 4 }"
    with protect(rules=[rule_file('ops = ["convolution"]', *lines)]) as active:
        torch.testing.assert_close(module(x.to(device)).cpu(), expected)
    assert counts(active, "chunk") == {"_convolution": 1}
