"""What an active dispatch mode would break, and how guards nest."""

import asyncio
import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, run_python, sample
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from dispatchguard import GuardError, guard
from dispatchguard._torch.operators import find_operator
from dispatchguard.backend import BACKENDS
from dispatchguard.policy.ops.roles import Role, role_of


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def empty_job(device):
    return ~torch.empty(0, dtype=torch.int32, device=device)


def test_lazy_conjugation_works_inside_kernels(protect, device):
    matrix = torch.complex(sample(4, 3), sample(4, 3, seed=1))
    expected = torch.linalg.pinv(matrix)
    with protect():
        assert torch.equal(torch.linalg.pinv(matrix), expected)


@pytest.mark.parametrize("place", ["cpu", "mps"])
def test_list_ops_bump_versions_once(protect, place):
    members = [torch.zeros(2, device=place) for _ in range(2)]
    with protect():
        torch._foreach_add_(members, 1)
    assert [member._version for member in members] == [1, 1]


def test_rrelu_backward(protect, device):
    leaf = sample(20, device=device).requires_grad_()
    with protect():
        out = F.rrelu(leaf, training=True)
        out.sum().backward()
        torch.testing.assert_close((leaf.grad * leaf).cpu(), out.cpu())


class TestInferenceMode:
    def test_composites_are_opened(self, protect, device):
        with protect(strict=True, allow="mps-float64") as active, torch.inference_mode():
            assert_like_cpu(lambda d: sample(1, device=d).diff(), device)
            assert torch.as_tensor(sample(2).double(), device=device).dtype == torch.float64
        assert counts(active, "empty") == {"sub": 1}

    @pytest.mark.parametrize("place", ["cpu", "mps"])
    @pytest.mark.parametrize(
        "compute",
        [lambda x: torch.tensordot(x, x, 1), lambda x: torch.linalg.multi_dot([x] * 3), lambda x: torch.cdist(x, x)],
    )
    def test_autocast_is_as_without_the_guard(self, protect, place, compute):
        matrix = sample(30, 30, device=place)
        with torch.inference_mode(), torch.autocast(place, torch.bfloat16):
            expected = compute(matrix)
            with protect():
                actual = compute(matrix)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)

    def test_a_write_to_a_normal_tensor_is_counted(self, protect, device):
        tensor = sample(3, device=device)
        with protect(), torch.inference_mode():
            tensor.square_()
        assert tensor._version == 1


def test_the_inside_of_an_explicit_composite_is_guarded(protect, device):
    def compute(device):
        ends = torch.tensor([8, 8, 16], dtype=torch.int32, device=device)  # the second expert gets no rows
        return torch._grouped_mm(sample(16, 8, device=device), sample(3, 8, 8, device=device), ends)

    with protect() as active:
        assert_like_cpu(compute, device)
    has_own_kernel = role_of(find_operator("aten._grouped_mm"), BACKENDS[device].dispatch_key) is Role.KERNEL
    assert counts(active, "empty") == ({} if has_own_kernel else {"mm": 1})


def test_vmap_and_forward_mode(protect, device):
    def compute(device):
        x = sample(3, 4, device=device)
        return torch.vmap(torch.func.jacfwd(lambda row: torch.heaviside(row.detach(), row.detach()) * row.sin()))(x)

    with protect():
        assert_like_cpu(compute, device)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_jit_trace_with_a_python_scalar(protect, device):
    with protect():
        assert_like_cpu(lambda d: torch.jit.trace(lambda x: x * 2, sample(3, device=d))(sample(3, device=d)), device)


def test_a_wrapper_subclass_unwraps_with_the_guard_on(protect, device):
    with protect() as active:
        pair = ~TwoTensor(*(torch.empty(0, dtype=torch.int32, device=device) for _ in range(2)))
    assert isinstance(pair, TwoTensor)
    assert counts(active) == {"bitwise_not": 2}


def test_higher_order_ops_are_guarded_inside(protect, device):
    nothing = torch.empty(0, dtype=torch.int32, device=device)
    with protect() as active:
        torch.ops.higher_order.cond(torch.tensor(True), lambda x: (~x,), lambda x: (x.clone(),), (nothing,))
    assert counts(active) == {"bitwise_not": 1}


def test_export_keeps_its_dynamic_shapes(protect, device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.cat([x, torch.ones(x.shape[0], 3)]).relu()

    with protect():
        program = torch.export.export(Model(), (sample(4, 3),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert program.module()(sample(9, 3)).shape == (18, 3)


def test_torch_compile_compiles_the_users_code_and_not_ours(protect, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    torch._dynamo.reset()
    with protect():
        assert_like_cpu(
            lambda d: (function if d == "cpu" else torch.compile(function, backend=backend))(sample(3, device=d)),
            device,
        )
    assert len(graphs) == 2


def test_dynamo_is_never_imported():
    child = run_on_device("""
        import sys
        with dispatchguard.guard():
            x = torch.ones(3, 3, device="mps")
            torch.special.log_ndtr(x), x[:0].sum(), x.double() + 1
        assert "torch._dynamo" not in sys.modules
    """)
    assert child.returncode == 0, child.stderr


def test_a_guard_inside_compiled_code(device):
    @torch.compile(backend="eager")
    def function(x):
        with guard() as active:
            return x[:0].sum() + x.sin(), active

    torch._dynamo.reset()
    for _ in range(2):
        torch.testing.assert_close(function(sample(3, device=device))[0].cpu(), sample(3).sin())
        assert not _get_current_dispatch_mode_stack()


def test_other_modes_see_the_users_ops_and_not_the_fallback(device):
    matrix = sample(3, 3, device=device)
    with Recording() as outer, guard(), Recording() as inner:
        torch.special.log_ndtr(matrix)
    assert outer.seen == inner.seen == [torch.ops.aten.special_log_ndtr.default]


def test_the_innermost_guard_wins_and_counts_once(protect, device, rule_file):
    reject = rule_file('ops = ["aten.cumsum"]', 'action = "reject"')
    with protect(rules=[reject]) as outer:
        with guard() as inner:
            sample(3, device=device).cumsum(0), empty_job(device)
        assert (counts(inner), counts(outer)) == ({"bitwise_not": 1}, {})
        with pytest.raises(GuardError):
            sample(3, device=device).cumsum(0)


def test_the_innermost_guard_wins_in_backward_too(hooks, device, rule_file):
    leaf = sample(3, device=device).requires_grad_()
    with hooks(rules=[rule_file('ops = ["aten.cos"]', 'action = "reject"')]), guard():
        leaf.sin().sum().backward()
    torch.testing.assert_close(leaf.grad.cpu(), sample(3).cos())


def test_guards_may_be_left_in_any_order(device):
    first, second, other = guard(), guard(), Recording()
    first.__enter__(), other.__enter__(), second.__enter__()
    first.__exit__()
    empty_job(device)
    second.__exit__()
    assert _get_current_dispatch_mode_stack() == [other]
    other.__exit__(None, None, None)
    assert (counts(first), counts(second)) == ({}, {"bitwise_not": 1})
    assert not torch._C._only_lift_cpu_tensors()


def test_leaving_on_another_thread_is_an_error(device):
    errors = []

    def leave():
        with pytest.raises(GuardError, match="thread") as raised:
            active.__exit__()
        errors.append(raised.value)

    with guard() as active:
        thread = threading.Thread(target=leave)
        thread.start(), thread.join()
    assert errors


def test_as_a_decorator(device):
    active = guard()

    @active
    def function(depth):
        return function(depth - 1) if depth else empty_job(device)

    @active
    def generator():
        yield empty_job(device)

    @active
    async def coroutine():
        await asyncio.sleep(0)
        return empty_job(device)

    function(2), list(generator()), asyncio.run(coroutine())
    assert counts(active) == {"bitwise_not": 3}
    assert not _get_current_dispatch_mode_stack()


def test_a_guard_that_is_never_left_does_not_spoil_the_exit():
    child = run_on_device("dispatchguard.guard().__enter__(); print(torch.ones(0, device='mps').sum().item())")
    assert (child.returncode, child.stdout) == (0, "0.0\n"), child.stderr


def test_without_the_device_it_does_nothing():
    child = run_python(
        """
        import torch, dispatchguard
        with dispatchguard.guard() as guard:
            print(torch.backends.mps.is_available() or torch._C._len_torch_dispatch_stack() + len(guard.report.events))
        """,
        STANDIN_MPS="",
    )
    assert child.stdout in ("0\n", "True\n"), child.stderr


def test_an_unknown_device():
    with pytest.raises(GuardError, match="did you mean 'mps'"):
        guard("mpss")
