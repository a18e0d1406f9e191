"""Programs that work on the CPU, and that a shortcut, a remedy or the interception itself could spoil."""

import gc
import random
import signal
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample
from torch.fx.experimental.proxy_tensor import make_fx

import dispatchguard
from dispatchguard._torch.operators import has_kernel
from dispatchguard.backend import BACKENDS

DOUBLE = torch.float64


@pytest.fixture
def library():
    with torch.library._scoped_library("harm_test", "DEF") as library:

        def define(schema, kernel, key="CPU"):
            name = schema.partition("(")[0]
            library.define(schema)
            library.impl(name, kernel, key)
            return getattr(torch.ops.harm_test, name)

        yield define


def instance_norm(device):
    return F.instance_norm(sample(4, 300, 6, dtype=DOUBLE, device=device).transpose(1, 2))


def batch_norm(device):
    return torch.nn.BatchNorm1d(6).to(device, DOUBLE)(sample(8, 300, 6, dtype=DOUBLE, device=device).transpose(1, 2))


def growing_in_place(device):
    left, right = sample(2, 4, 3, dtype=DOUBLE, device=device), sample(2, 3, 5, dtype=DOUBLE, device=device)
    return sample(1, 5, dtype=DOUBLE, device=device).zero_().addbmm_(left, right, beta=0)


def restrided_out(device):
    image = sample(2, 4, 6, 6, dtype=DOUBLE, device=device).contiguous(memory_format=torch.channels_last)
    out = torch.ops.aten.replication_pad2d.out(image, [1] * 4, out=image.new_zeros(2, 4, 8, 8))
    return out, torch.tensor(out.stride(), device=device)


def structured_on_other_layouts(device):
    x = sample(5, 5, dtype=DOUBLE, device=device)
    results = [x.exp(), x.T.exp(), x[::2].exp(), x.T * x.T, x.T * x]
    return results, torch.tensor([result.stride() for result in results], device=device)


def attention_with_heads_of_size_zero(device):
    query, key = torch.ones(1, 1, 3, 0, device=device), torch.ones(1, 1, 400, 0, device=device)
    return F.scaled_dot_product_attention(query, key, sample(1, 1, 400, 64, device=device), scale=1.0)


def svd_gradient(device):
    x = sample(4, 3, device=device).requires_grad_()
    return torch.autograd.grad(torch.linalg.svd(x, full_matrices=False).S.square().sum() + torch.svd(x).S[0], x)


def numbers_that_the_kernel_wraps(device):
    table, x = torch.ones(1, dtype=DOUBLE, device=device), torch.arange(4.0).to(device)
    powers = 500.0**x, 2 ** x.long(), 0.5 ** x.long(), 1e5 ** x.half(), torch.pow(3, x, out=torch.empty_like(x))
    return table, powers, torch.searchsorted(x, 2), torch.bucketize(1.5, x), torch.isin(2, x)


def integers_and_a_float64_scalar(device):
    return torch.arange(1, 4, device=device).pow(torch.tensor(1.5, dtype=DOUBLE))


def lazy_modules(device):
    layer = torch.nn.LazyConv1d(2, 1).to(device, DOUBLE)
    return torch.zeros_like(layer(sample(1, 3, 4, dtype=DOUBLE, device=device)))


def state_of_a_lazy_module(device):
    first, second = (torch.nn.LazyConv1d(2, 1).to(device, DOUBLE) for _ in range(2))
    second.load_state_dict(first.state_dict())
    return torch.zeros_like(second(sample(1, 3, 4, dtype=DOUBLE, device=device)))


def write_to_a_subclass_that_misstates_its_shape(device):
    class Packed(torch.Tensor):
        shape = property(lambda self: torch.Size([0, 7]))

    x = sample(3, dtype=DOUBLE, device=device)
    assert (packed := x.as_subclass(Packed)).mul_(2) is packed
    return x


def sparse_writes_through_aliases(device):
    x = torch.sparse_coo_tensor([[0, 2]], [1.0, 4.0], (3,), dtype=DOUBLE, check_invariants=False).coalesce().to(device)
    values = x.values()
    x.data.div_(4), x.detach().neg_(), x.mul_(3)
    before_growing = values.clone()
    x.add_(torch.ones(3, dtype=DOUBLE).to_sparse().to(device))
    return before_growing, values, x.to_dense()


def gradient_of_scattering_nothing(device):
    x, index = sample(2, 3, device=device).requires_grad_(), torch.empty(0, 3, dtype=torch.long, device=device)
    return torch.autograd.grad(x.scatter(0, index, x[:0] * 2).sum(), x)


def tracing(device):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no tracer")
    x = sample(3, device=device).abs() + 1
    traced = torch.jit.trace(lambda x: x * int(x.max()) + int(torch.equal(x[:0], x[:0])), x, check_trace=False)
    assert "aten::numel" not in str(traced.graph)
    return traced(x), make_fx(lambda x: x[:0].sum() + x.cumsum(0))(x)(x)


def literal_in_a_backward_hook(device):
    x = sample(2, device=device).requires_grad_()
    x.register_hook(lambda grad: (grad + torch.tensor([0.3, 0.7], dtype=DOUBLE, device=device)).float())
    return torch.autograd.grad(x.sum(), x)


def renorm_gradient(device):
    x = sample(3, 4, dtype=DOUBLE, device=device).requires_grad_()
    return torch.autograd.grad(x.renorm(1, 1, 0.3).square().sum(), x)


def composite_that_refuses_the_device(device):
    out = torch.empty(0, device=device), torch.empty(0, dtype=torch.long, device=device)
    return tuple(torch.mode(torch.ones(2, 3, device=device), 1, out=out))


def indexing_with_a_slice(device):
    x = sample(3, 4, device=device)
    x[:, torch.tensor([3, 1], device=device)] = sample(3, 2, seed=1, device=device)
    return x


def non_blocking_upload(device):
    return torch.from_numpy(numpy.arange(5, dtype="float32")).to(device, non_blocking=True).sum()


def dtype_left_to_the_schema(device):
    return torch.tril_indices(20, 21, device=device), torch.triu_indices(3, 4, 1, device=device)


def integers_that_require_grad(device):
    x, flags = sample(3, device=device).requires_grad_(), torch.zeros(3, dtype=torch.bool, device=device)
    torch._foreach_copy_([x.new_zeros(3), flags], [x, x])
    return sample(3, dtype=DOUBLE, device=device).masked_select(flags).detach()


def forward_gradient(device):
    x = sample(3, dtype=DOUBLE, device=device)
    return torch.func.jvp(lambda x: x.exp() * 2, (x,), (x + 1,))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("verify", [None, True])
@pytest.mark.parametrize(
    "compute",
    [
        instance_norm,
        batch_norm,
        growing_in_place,
        restrided_out,
        structured_on_other_layouts,
        attention_with_heads_of_size_zero,
        svd_gradient,
        numbers_that_the_kernel_wraps,
        integers_and_a_float64_scalar,
        lazy_modules,
        state_of_a_lazy_module,
        write_to_a_subclass_that_misstates_its_shape,
        sparse_writes_through_aliases,
        gradient_of_scattering_nothing,
        tracing,
        literal_in_a_backward_hook,
        renorm_gradient,
        composite_that_refuses_the_device,
        indexing_with_a_slice,
        non_blocking_upload,
        dtype_left_to_the_schema,
        forward_gradient,
        integers_that_require_grad,
    ],
)
def test_gives_the_cpus_answer_on_every_call(protect, device, compute, verify):
    with protect(verify=verify):
        for _ in range(3):
            assert_like_cpu(compute, device)


@pytest.mark.parametrize("size", [8, 40_000])
def test_a_librarys_op_always_gets_its_true_operands(protect, device, library, size):
    positive = library("positive(Tensor x, Tensor unused) -> Tensor", lambda x, unused: x[x > 0])
    twice = library("twice(Tensor x, Tensor(a!)? extra) -> Tensor", lambda x, extra: x * 2)
    grow = library(
        "grow(Tensor(a!) x, Tensor(b!) log) -> ()", lambda x, log: [x.add_(1), log.resize_(9).zero_()].clear()
    )

    def compute(device):
        x, log = sample(size, device=device), sample(1, device=device)
        grow(x, log)
        return positive(x, x[:0]), twice(x, None), x, log

    with protect():
        for _ in range(3):
            assert_like_cpu(compute, device, exact=True)


def test_an_op_whose_library_has_gone_has_no_kernel():
    with torch.library._scoped_library("short_lived", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", torch.clone, "CPU")
        assert has_kernel("short_lived::op", "CPU")
    assert not has_kernel("short_lived::op", "CPU")


def test_an_empty_operand_keeps_its_conjugation(protect, device):
    with protect(), pytest.raises(RuntimeError, match="conjugate view"):
        torch.ones(0, 2, dtype=torch.complex64).to(device).conj().view(torch.float32)


def test_a_cpu_kernel_sees_which_operands_require_grad(protect, device, library):
    flags = library(
        "flags(Tensor x, Tensor y) -> Tensor", lambda x, y: torch.tensor([x.requires_grad, y.requires_grad])
    )
    with protect():
        assert_like_cpu(lambda d: flags(sample(2, device=d).requires_grad_(), sample(2, device=d)), device)


def test_a_composite_with_a_cpu_kernel_of_its_own_stays_on_the_device(protect, device):
    with protect(strict=True):
        assert_like_cpu(lambda device: sample(4, 4, device=device).narrow_copy(0, 1, 2), device)


def test_routed_draws_have_more_than_2p32_streams(protect, device):
    with protect():
        draws = {tuple(torch.rand(2, dtype=DOUBLE, device=device).tolist()) for _ in range(300)}
    assert len(draws) == 300
    from dispatchguard.remedies.cpu.rng import _seeded

    seed = torch.arange(624)
    streams = [torch.rand(700, generator=_seeded(torch.Generator(), s)) for s in (seed, seed + (seed == 600))]
    assert not torch.equal(*streams)


@pytest.mark.parametrize("action", ["cpu", "contiguous"])
def test_a_routed_list_op_counts_its_writes_as_the_cpu_does(protect, device, rule_file, action):
    def versions(device):
        members = [sample(2, 2, device=device).T.clone(), sample(3, device=device)]
        before = [member._version for member in members]
        torch._foreach_mul_(members, 2)
        return [member._version - old for member, old in zip(members, before, strict=True)]

    with protect(rules=[rule_file('ops = ["_foreach_mul_"]', f'action = "{action}"')]):
        assert versions(device) == versions("cpu") == [1, 1]


def test_a_rule_meets_a_dtype_that_a_number_implies(protect, device, rule_file):
    with protect(rules=[rule_file('ops = ["fill_"]', 'dtypes = ["complex64"]', 'action = "reject"')]):
        for _ in range(3):
            torch.full((2,), 1.0, device=device)
        with pytest.raises(dispatchguard.GuardError):
            torch.full((2,), 2j, device=device)


def test_a_kernel_may_open_a_guard_of_its_own(protect, device, library):
    def kernel(x):
        with dispatchguard.guard() as inner:
            inner_guards.append(inner)
            return x + x[:0].sum()

    inner_guards, op = [], library("own(Tensor x) -> Tensor", kernel, BACKENDS[device].dispatch_key)
    with protect():
        assert op(torch.ones(2, device=device)).tolist() == [1, 1]
    assert counts(inner_guards[0], "empty") == {"sum": 1}


def test_user_code_in_the_middle_of_a_fallback_is_guarded(hooks, device, library):
    class Finalized:
        def __del__(self):
            sums.append(nothing.sum().item())

    def kernel(x):
        Finalized(), gc.collect(0)
        return x.clone()

    sums, nothing, op = [], torch.zeros(0, device=device), library("busy(Tensor x) -> Tensor", kernel)
    with hooks() as guard:
        op(sample(2, device=device))
    assert sums == [0]
    assert counts(guard, "empty") == {"sum": 1}


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
def test_what_a_signal_handler_raises_always_arrives(protect, device, monkeypatch, kind):
    def interrupt(*_):
        fired.append(True)
        raise kind("from the handler")

    fired, lost, timing = [], [], random.Random(0)
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with protect():
            x = sample(4, dtype=DOUBLE if kind is KeyboardInterrupt else torch.float32, device=device)
            x.cumsum(0), x.cumsum(0), gc.collect()
            for _ in range(1000):
                fired.clear()
                with pytest.raises(kind, match="from the handler"):
                    signal.setitimer(signal.ITIMER_REAL, timing.uniform(1e-4, 5e-4))
                    while not fired:
                        x.cumsum(0)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert not lost


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch imports a custom device's module for each new tensor")
def test_an_op_at_interpreter_exit():
    code = """
        import os
        class Closer:
            def __del__(self, x=torch.ones(3, device="mps"), write=os.write):
                write(1, b"%d" % (x.cumsum(0).sum() + x[:0].sum()).item())
        closer = Closer()
    """
    assert (child := run_on_device(code, DISPATCHGUARD="1")).stdout == "6", child.stderr


def test_a_virtual_macs_chip_is_unknown():
    from dispatchguard.policy.rules.schema import Entry
    from dispatchguard.policy.target import Target

    entry = Entry(id="x", reason="y", chips=["M1"])
    covered = [
        Target("mps", frozenset(), chip=chip).is_covered_by(entry) for chip in ("Apple Paravirtual device", "Apple M3")
    ]
    assert covered == [True, False]


@pytest.mark.parametrize("is_causal", [False, True])
def test_efficient_attention_has_a_cpu_version(is_causal):
    from dispatchguard._torch.operators import find_operator
    from dispatchguard.policy.ops.call import Call
    from dispatchguard.remedies.cpu.fallback import cpu_kernel

    def run(name, *args):
        return cpu_kernel(op := find_operator(f"aten::_scaled_dot_product_efficient_{name}"))(Call(op, args, {}))

    inputs = [sample(2, 2, 5, 8, dtype=DOUBLE, seed=seed).requires_grad_() for seed in range(3)]
    expected, grad = F.scaled_dot_product_attention(*inputs, is_causal=is_causal), sample(2, 2, 5, 8, dtype=DOUBLE)
    outputs = run("attention", *inputs, None, True, 0.0, is_causal)
    grads = run("attention_backward", grad, *inputs, None, *outputs, 0.0, [True, True, True, False], is_causal)
    torch.testing.assert_close((outputs[0], grads[:3]), (expected, torch.autograd.grad(expected, inputs, grad)))
