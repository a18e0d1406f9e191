"""Wider trials of the compile pass, with Inductor's decompositions: `pytest -m slow tests/test_sweep.py`."""

from functools import partial

import pytest
import torch
from graph_compiler import Compiler, is_double
from support import sample
from test_shipped_rules import RUNNABLE, filled_in, pack_of_only
from torch.utils._pytree import tree_leaves

import dispatchguard
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.remedies.cpu.mps_only_ops import MPS_ONLY_CPU_KERNELS

pytestmark = pytest.mark.slow


def is_traceable(rule):
    """Autograd alone calls the ops that only Metal has, and tracing turns a write into other ops."""
    op = example_call(rule.example).op
    return op.packet not in MPS_ONLY_CPU_KERNELS and not op.written


@pytest.mark.parametrize("rule", list(filter(is_traceable, RUNNABLE)), ids=lambda rule: rule.id)
def test_compiled_example_gives_the_cpu_answer(rule, device, tmp_path):
    example = example_call(rule.example)
    expected, call = filled_in(example, "cpu").run(), filled_in(example, device)
    overload = call.op.overload
    with dispatchguard.guard(rules=[pack_of_only(rule, tmp_path)]) as guard:
        result = Compiler()(lambda args, kwargs: overload(*args, **kwargs), fullgraph=True)(call.args, call.kwargs)
    # Tracing replaces this one with another op, so the faulty kernel is never called.
    is_replaced = call.op.packet == "aten.native_batch_norm"
    assert is_replaced or rule.id in {event.rule for event in guard.report.events}
    for got, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        if wanted is not None and wanted.numel():
            tolerance = 1e-4 if wanted.dtype in (torch.float32, torch.complex64) else 2e-2
            torch.testing.assert_close(got.cpu().to(wanted.dtype), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dynamic", [False, True])
def test_float64_network_trains_as_on_the_cpu(protect, device, dynamic):
    def train(device, wrap):
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.AvgPool2d(2), torch.nn.Flatten(2)
        encoder = torch.nn.TransformerEncoderLayer(9, 3, 16, dropout=0.0, batch_first=True)
        model = torch.nn.Sequential(*layers, encoder).double().to(device)
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        forward, step = wrap(model, fullgraph=True), wrap(optimizer.step)
        for batch in (7, 5, 21):
            optimizer.zero_grad()
            forward(sample(batch, 2, 8, 8, dtype=torch.float64, device=device)).sin().sum().backward()
            step()
        return {name: value.cpu() for name, value in model.state_dict().items()}

    compiler = Compiler()
    with protect():
        trained = train(device, partial(compiler, dynamic=dynamic))
    torch.testing.assert_close(trained, train("cpu", lambda function, **_: function))
    assert len(compiler.graphs) == (3 if dynamic else 7)  # forward and backward for each size, and the step
    assert compiler.names(is_double) == set()
