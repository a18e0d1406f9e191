"""torch.compile under the guard.

`aot_eager` alone proves little, since its ops still meet the eager guard. So the backend here also keeps each graph
that it is given, and the tests ask of every node what a generated kernel would do with it.
"""

from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from graph_compiler import Compiler, is_double
from support import assert_like_cpu, counts, sample

import dispatchguard
from dispatchguard import GuardError, OversizeError
from dispatchguard.intercept.mode.mode import GuardMode


@pytest.fixture
def compiler(no_live_tensors):
    return Compiler()


def precise(x):
    return (x.sin().double() * (1 + 2**-40)).softmax(0).t().cumsum(0).float().cos()


def with_gradient(function, x):
    result = function(x.requires_grad_())
    return result, torch.autograd.grad(result.square().sum(), x)


def test_float64_reaches_the_compiler_without_the_guard(compiler, device):
    with pytest.raises((TypeError, RuntimeError), match="float64"):
        compiler(precise)(sample(4, 3, device=device))
    assert compiler.names(is_double)


@pytest.mark.parametrize("dynamic", [False, True])
def test_float64_is_kept_out_of_forward_and_backward_and_the_rest_is_compiled(compiler, protect, device, dynamic):
    compiled = compiler(precise, fullgraph=True, dynamic=dynamic)
    with protect() as guard:
        assert_like_cpu(lambda d: with_gradient(precise if d == "cpu" else compiled, sample(4, 3, device=d)), device)
    assert len(compiler.graphs) == 2
    assert compiler.names(is_double) == set()
    assert {"sin", "cos"} <= compiler.names()
    lines = {event.op: event.location for event in guard.report.events}
    expected = f"test_compile.py:{precise.__code__.co_firstlineno + 1}"
    assert lines["aten._softmax.default"] == lines["aten._softmax_backward_data.default"] == expected


def test_write_to_a_float64_input(compiler, protect, device):
    def step(total, x):
        total[1:].add_(x, alpha=2**-40)

    def compute(d):
        total = torch.ones(4, dtype=torch.float64, device=d)
        (step if d == "cpu" else compiler(step, fullgraph=True))(total, torch.ones(3, device=d))
        return total

    with protect():
        assert_like_cpu(compute, device, exact=True)
    assert compiler.names(is_double) == set()


def test_float64_constants(compiler, protect, device):
    def function(x, value):
        return x * torch.tensor([value, 2**-40], dtype=torch.float64, device=x.device)

    with protect():
        for value in (0.1, 0.1 + 2**-40, 0.1):
            result = compiler(function, dynamic=False)(torch.ones(2, device=device), value)
            assert torch.equal(result.cpu(), function(torch.ones(2), value))
    assert compiler.names(is_double) == set()


def test_two_float64_draws_stay_two(compiler, device):
    def draw(x):
        return [torch.rand(x.shape, dtype=torch.float64, device=x.device) * x for _ in range(2)]

    with dispatchguard.guard():
        x = torch.ones(8, device=device, requires_grad=True)
        first, second = torch.compile(draw, backend="aot_eager_decomp_partition")(x)
        assert not torch.equal(first, second)


def test_float64_outlives_its_guard(compiler, device):
    with dispatchguard.guard():
        x = sample(4, 3, dtype=torch.float64, device=device)
    result = compiler(lambda x: x.exp() / 3)(x)
    assert torch.equal(result.cpu(), sample(4, 3, dtype=torch.float64).exp() / 3)
    assert compiler.graphs and compiler.names(is_double) == set()


def test_empty_nodes_are_kept_out(compiler, protect, device):
    def function(x, cache):
        return torch.cat([cache, x]).relu(), cache.sum(0) + x, ~cache.int()

    def compute(d):
        return (function if d == "cpu" else compiler(function))(sample(2, 3, device=d), torch.empty(0, 3, device=d))

    with protect() as guard:
        assert_like_cpu(compute, device)
    assert compiler.names(lambda tensor: tensor.numel() == 0) == set()
    assert {"relu", "add"} <= compiler.names()
    assert counts(guard, "empty").keys() >= {"sum", "bitwise_not"}


def test_dynamic_graph_serves_every_healthy_size_and_refuses_an_oversize_one(compiler, protect, device):
    compiled = compiler(lambda x: x.sum(0).cos(), dynamic=True)
    with protect():
        one = torch.ones((), device=device)
        for shape in ((3, 5), (9, 4), (300, 2)):  # whichever dimension is the longer
            torch.testing.assert_close(compiled(one.expand(shape)).cpu(), torch.ones(shape).sum(0).cos())
        assert len(compiler.graphs) == 1
        with pytest.raises(OversizeError, match="2147483648"):
            compiled(one.expand(2**31, 2))


def test_size_that_depends_on_data_is_judged_when_it_is_known(compiler, device):
    def function(x):
        return (~x[x > 9].int()).sum() + x.cos()

    with dispatchguard.guard() as guard, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = compiler(function, fullgraph=True)
        for scale in (1, 100):
            assert_like_cpu(lambda d: (function if d == "cpu" else compiled)(sample(9, device=d) * scale), device)  # noqa: B023
    assert counts(guard, "empty")["bitwise_not"] == 1
    assert "cos" in compiler.names() and "bitwise_not" not in compiler.names()


def test_branches_of_cond(compiler, device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.double().exp().float(), lambda x: x.sin(), (x,))

    with dispatchguard.guard():
        result = compiler(function, fullgraph=True)(torch.ones(3, device=device))
    torch.testing.assert_close(result.cpu(), torch.ones(3).exp())
    assert compiler.names(is_double) == set() and "sin" in compiler.names()


def in_range(rule_id):
    from dispatchguard.policy.rules.loading import load
    from dispatchguard.policy.target import Target

    return Target("mps", frozenset()).is_covered_by(next(r for r in load("mps").pack.rule if r.id == rule_id))


@pytest.mark.parametrize(
    ("rule", "function", "faulty"),
    [
        ("mps-compiled-argmax-bfloat16", lambda x: x.argmax(-1), ("argmax", torch.bfloat16)),
        ("mps-compiled-argmax-bfloat16", lambda x: x.max(-1), ("max", torch.bfloat16)),
        ("mps-compiled-half-literals", lambda x: F.pad(x, (2, 1)), ("constant_pad_nd", torch.bfloat16)),
        ("mps-compiled-eye", lambda x: torch.eye(256, device=x.device), ("iota", torch.uint16)),
    ],
)
def test_rules_for_generated_code_fire_there_alone(compiler, protect, device, rule, function, faulty):
    if not in_range(rule):
        pytest.skip("this torch release has the fix")
    x = sample(2, 50, dtype=torch.bfloat16, device=device)
    compiled, (op, dtype) = compiler(function), faulty
    with suppress(NotImplementedError):  # no eager kernel counts in uint16 either
        compiled(x)
    assert op in compiler.names(lambda tensor: tensor.dtype == dtype)
    compiler.graphs.clear()
    with protect(strict=True) as guard:
        function(x)
        assert guard.report.events == []
        for _ in range(2):
            assert_like_cpu(lambda d: function(x.cpu()) if d == "cpu" else compiled(x), device, exact=True)
    assert [(event.rule, event.count) for event in guard.report.events] == [(rule, 2)]
    assert len(compiler.graphs) == 1
    assert op not in compiler.names(lambda tensor: tensor.dtype == dtype)


def test_remedy_in_a_backward_graph_counts_when_that_runs(compiler, device, rule_file):
    rules = rule_file('ops = ["aten.tanh_backward"]', 'dtypes = ["float16"]', 'action = "upcast"')
    with dispatchguard.guard(rules=rules) as guard:
        x = sample(8, dtype=torch.float16, device=device).requires_grad_()
        result = compiler(lambda x: x.tanh())(x)
        assert "tanh_backward" not in counts(guard)
        result.sum().backward()
    assert counts(guard, "upcast") == {"tanh_backward": 1}
    torch.testing.assert_close(x.grad.cpu(), 1 - sample(8, dtype=torch.float16).tanh() ** 2, atol=2e-3, rtol=0)


@pytest.mark.parametrize("scope", ["always", "compiled"])
def test_strict_and_reject_raise_guard_errors(compiler, protect, device, rule_file, scope):
    x, compiled = sample(4, device=device), compiler(lambda x: x.sin().cos())
    rules = rule_file('ops = ["aten.sin"]', 'action = "cpu"', f'scope = "{scope}"')
    with protect(rules=rules) as guard:
        torch.testing.assert_close(compiled(x).cpu(), sample(4).sin().cos())
    assert counts(guard, "cpu") == {"sin": 1}
    with protect(rules=rules, strict=True), pytest.raises(GuardError, match="strict mode forbids"):
        compiled(x)
    assert len(compiler.graphs) == 1
    rules = rule_file('ops = ["aten.cos"]', 'action = "reject"', f'scope = "{scope}"')
    with protect(rules=rules), pytest.raises(GuardError, match="rejected by rule test-rule"):
        compiled(x)


def test_code_is_reused_under_the_same_rules_only(compiler, device, rule_file):
    x, compiled = sample(4, device=device), compiler(lambda x: x.sin().cos())
    rules = rule_file('ops = ["aten.sin"]', 'action = "cpu"', 'scope = "compiled"')
    for _ in range(3):
        compiled(x)
        with dispatchguard.guard() as plain:
            compiled(x)
            with dispatchguard.guard(rules=rules) as inner:
                compiled(x)
        assert (counts(plain), counts(inner)) == ({}, {"sin": 1})
    assert len(compiler.graphs) == 3


def test_graph_breaks(compiler, protect, device):
    def function(x):
        x = x.sin().double().exp()
        torch._dynamo.graph_break()
        return x.log().float().cos()

    with protect():
        assert_like_cpu(lambda d: (function if d == "cpu" else compiler(function))(sample(4, device=d)), device)
    assert len(compiler.graphs) == 2
    assert compiler.names() == {"sin", "cos"}


def test_guard_inside_the_compiled_function(compiler, device):
    guard = dispatchguard.guard()
    assert_like_cpu(lambda d: (precise if d == "cpu" else compiler(guard(precise)))(sample(4, 3, device=d)), device)
    assert "cumsum" in counts(guard, "cpu")
    assert "sin" in compiler.names() and compiler.names(is_double) == set()


def test_healthy_graph_is_untouched(compiler, protect, device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True).to(device, torch.bfloat16)
    compiled, x = compiler(layer), sample(2, 5, 16, dtype=torch.bfloat16, device=device)
    compiled(x).sum().backward()
    with protect(strict=True, ignore=["mps-compiled-half-literals"]) as guard:  # a true fault, on torch 2.10
        compiled(x).sum().backward()
    ops = [[node.target for node in module.graph.nodes] for module in compiler.graphs]
    assert ops[:2] == ops[2:] and guard.report.events == []


def test_mode_watches_a_graph_until_a_run_like_this_one_was_clean(compiler, device, rule_file):
    rules = rule_file('ops = ["aten.sin"]', "operand = { elements = 5 }", 'action = "cpu"', 'scope = "eager"')
    compiled, inputs = compiler(lambda x: x.sin(), dynamic=True), [sample(n, device=device) for n in (4, 5)]
    with dispatchguard.guard(rules=rules) as guard:
        for _ in range(3):
            compiled(inputs[0])
        with patch.object(GuardMode, "__torch_dispatch__", side_effect=AssertionError("still watched")):
            compiled(inputs[0])
        for _ in range(4):
            compiled(inputs[1])
    assert counts(guard, "cpu") == {"sin": 4} and len(compiler.graphs) == 1
