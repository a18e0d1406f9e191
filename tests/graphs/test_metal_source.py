"""What Inductor's Metal generator writes, with and without the guard. No shader is compiled or run.

It needs torch's own `mps` dispatch key, which the simulator does not have.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from graph_models import export
from support import sample
from torch._inductor.graph import GraphLowering

import dispatchguard
from dispatchguard import simulator

pytestmark = pytest.mark.slow


class Generated(BaseException):
    pass


@pytest.fixture
def source(device, monkeypatch):
    if simulator.is_installed():
        pytest.skip("Inductor has no Metal generator for the simulated device")

    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    def generate(function, *inputs):
        torch.compiler.reset()
        with pytest.raises(Generated) as stopped, torch._inductor.config.patch(force_disable_caches=True):
            torch.compile(function)(*(x.to(device) for x in inputs))
        return stopped.value.args[0]

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop)
    return generate


@pytest.mark.skipif(torch.__version__ >= "2.15", reason="this torch release has the fix")
def test_argmax_accumulates_in_float(source):
    logits, faulty = sample(1, 51865, dtype=torch.bfloat16), re.compile(r"bfloat tmp_acc")
    program = export(lambda x: x.argmax(-1), logits)
    assert faulty.search(source(lambda x: x.argmax(-1), logits))
    assert not faulty.search(source(dispatchguard.rewrite(program, target="executorch-metal").graph_module, logits))
    with dispatchguard.guard():
        assert not faulty.search(source(lambda x: x.argmax(-1), logits))


def test_float64_is_not_narrowed(source):
    def function(x):
        return x.sin().double().exp().float()

    assert "metal::precise::exp" in source(function, sample(8))
    with dispatchguard.guard():
        code = source(function, sample(8))
    assert "metal::precise::exp" not in code and "metal::precise::sin" in code


def test_float64_constant_is_not_rebuilt_in_a_shader(source, protect):
    with protect():
        code = source(lambda x: x * torch.tensor([0.1, 0.2], dtype=torch.float64, device=x.device), sample(2))
    assert "dispatchguard.eager" in code and "kernel void" not in code


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(0), (64,)),
        (lambda x: x.argsort(), (64,)),
        (lambda x: x.median(), (64,)),
        (lambda x: torch.rand_like(x), (64,)),
        (lambda x: torch.addmm(x[0], x, x), (16, 16)),
        (lambda x: torch.baddbmm(x, x, x), (2, 16, 16)),
        (lambda x: F.adaptive_avg_pool2d(x, 3), (1, 4, 16, 16)),
        (lambda x: F.adaptive_avg_pool2d(x, 4), (1, 4, 16, 16)),
        (lambda x: F.max_pool2d(F.group_norm(x, 2), 2).softmax(1), (1, 4, 16, 16)),
        (lambda x: (x @ x).topk(2), (16, 16)),
    ],
)
def test_audit_for_metal_flags_the_ops_that_get_no_shader(source, function, shape):
    called = set(
        re.findall(
            r"^ +(?:buf\d+ = )?(?:extern_kernels|(?:torch\.ops\.)?aten)\.(\w+)", source(function, sample(*shape)), re.M
        )
    )
    lacking = called - {"mm", "bmm", "convolution", "topk"}
    assert bool(dispatchguard.audit(export(function, sample(*shape)), target="executorch-metal").events) == bool(
        lacking
    )
