"""The pass under Inductor itself, with the mps pack on a CUDA GPU: `pytest -m slow tests/test_inductor.py`.

Without a GPU, the pass alone runs on CPU graphs. That shows what is generated, but nothing reaches a report.
"""

import re
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import counts, sample
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.utils._pytree import tree_map_only

import dispatchguard
from dispatchguard.graphs.compile import integration
from dispatchguard.policy.policy import policy_for
from dispatchguard.policy.target import Target

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
DOUBLE_IN_A_KERNEL = re.compile(r"\*fp64" if DEVICE == "cuda" else r"double\*")


@pytest.fixture(params=["mode", "hooks"] if DEVICE == "cuda" else ["pass"])
def guarded(request, monkeypatch):
    @contextmanager
    def protect(rules=(), **options):
        rules = [*rules, "mps"]
        if request.param == "mode":
            with dispatchguard.guard(DEVICE, rules, **options) as guard:
                yield guard
        elif request.param == "hooks":
            try:
                yield dispatchguard.enable(DEVICE, rules, **options)
            finally:
                dispatchguard.disable()
        else:
            policy = policy_for(Target("mps", frozenset({"cpu"})), rules)
            with monkeypatch.context() as patch:
                patch.setattr(integration, "_active_policy", lambda: policy)
                integration.acquire()
                try:
                    yield None
                finally:
                    integration.release()

    torch.compiler.reset()
    return protect


def check(function, *inputs, backward=False, **options):
    """Compiles, compares with the eager CPU, and returns the generated code."""

    def run(function, device):
        moved = [x.to(device, copy=True).requires_grad_(backward and x.is_floating_point()) for x in inputs]
        result = function(*moved)
        gradients = torch.autograd.grad(result.square().sum(), moved) if backward else ()
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (result, gradients, moved))

    actual, code = run_and_get_code(run, torch.compile(function, fullgraph=True, **options), DEVICE)
    torch.testing.assert_close(actual, run(function, "cpu"))
    return "\n".join(code)


def precise(x):
    wide = (x.sin() * 2 + 1).double()
    return (wide.softmax(0).t() * x.shape[0]).cumsum(0).float().cos().exp()


def test_unguarded_kernels_compute_in_float64():
    torch.compiler.reset()
    dispatchguard.disable()
    assert DOUBLE_IN_A_KERNEL.search(check(lambda x: x.double().exp(), sample(8, 5)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_float64_forward_and_backward(guarded, dynamic):
    with guarded() as guard:
        code = check(precise, sample(8, 5), backward=True, dynamic=dynamic)
    assert not DOUBLE_IN_A_KERNEL.search(code)
    assert re.search(r"fused\w*_mul\w*_sin", code) and re.search(r"fused\w*_cos\w*_exp", code)
    assert guard is None or counts(guard, "cpu").keys() >= {"_softmax", "_softmax_backward_data"}


def test_views_constants_and_writes_in_float64(guarded):
    def function(x, total):
        total[1:].add_(x[0, 1:], alpha=2**-30)
        views = x.diagonal(), x.unfold(1, 2, 2), x.t()[1:], x[0].expand(3, 6), x.t().reshape(-1), *x.split(2)
        constant = torch.tensor([0.1, 0.2], dtype=torch.float64, device=x.device)
        made = torch.ones(3, dtype=torch.float64, device=x.device), (x * 2).diagonal(), (x * 3)[0].expand(2, 6)
        return [view * 2 for view in views], constant * x[0, :2], made, x.max(0), x.view(torch.int64) + 1

    with guarded():
        code = check(function, sample(4, 6).double(), sample(6).double())
    assert not DOUBLE_IN_A_KERNEL.search(code)


def test_empty_operands(guarded):
    def function(x, cache):
        return torch.cat([cache, x]).relu() + cache.sum(0) + F.linear(x[:, :0], cache.t(), x[0])

    with guarded() as guard:
        code = check(function, sample(2, 3), torch.empty(0, 3), backward=True)
    assert "'aten.sum.dim_IntList " in code and re.search(r"fused\w*_relu", code)
    assert guard is None or counts(guard, "empty").keys() >= {"sum"}


def test_bfloat16_argmax_is_upcast_inside_the_fused_kernel(guarded):
    with guarded() as guard:
        code = check(lambda x: x.abs().argmax(-1), sample(2, 5000, dtype=torch.bfloat16))
    assert re.search(r"fused\w*_abs\w*_argmax", code)
    assert "dispatchguard" not in code
    assert guard is None or counts(guard, "upcast") == {"argmax": 1}


def test_chunked_product_is_traced(guarded, rule_file):
    rules = rule_file('ops = ["aten.mm"]', 'predicate = "long_inner_dim"', 'action = "chunk"')
    with guarded([rules]) as guard:
        code = check(lambda a, b: a @ b, sample(16, 40000).sign(), sample(40000, 16, seed=1).sign())
    assert code.count("mm(") > 1 and "dispatchguard" not in code
    assert guard is None or counts(guard, "chunk") == {"mm": 1}


def test_no_cache_hands_over_unguarded_code(guarded, rule_file):
    rules = rule_file('ops = ["aten.sin"]', 'action = "cpu"', 'scope = "compiled"')
    with fresh_cache():
        counters.clear()
        for is_guarded in (False, True, False, True):
            with guarded([rules]) if is_guarded else nullcontext() as guard:
                code = check(lambda x: x.sin().cos(), sample(8))
            assert ("dispatchguard.eager" in code) == is_guarded
            assert guard is None or counts(guard, "cpu") == {"sin": 1}
        assert counters["inductor"]["fxgraph_cache_hit"] == 2


@needs_cuda
def test_oversize_and_strict(guarded):
    one, compiled = torch.ones((), device=DEVICE), torch.compile(lambda x: x.sum(0).cos(), dynamic=True)
    with guarded(strict=True):
        for shape in ((3, 5), (9, 4)):
            torch.testing.assert_close(compiled(one.expand(shape)).cpu(), torch.ones(shape).sum(0).cos())
        with pytest.raises(dispatchguard.OversizeError):
            compiled(one.expand(2**31, 2))
        with pytest.raises(dispatchguard.GuardError, match="strict mode forbids"):
            torch.compile(precise)(sample(8, 5, device=DEVICE))


@needs_cuda
def test_cuda_graphs_do_not_capture_a_fallback(guarded):
    compiled = torch.compile(precise, mode="reduce-overhead")
    with guarded():
        for seed in range(4):
            actual = compiled(sample(8, 5, device=DEVICE, seed=seed)).cpu()
            torch.testing.assert_close(actual, precise(sample(8, 5, seed=seed)))


@needs_cuda
def test_a_wide_product_is_not_padded_where_a_rule_would_copy_it(guarded):
    def scores(x, weight):
        return (x @ weight).logsumexp(-1)

    with guarded() as guard:
        check(scores, sample(64, 8), sample(8, 5003))
    assert not guard.report.events
