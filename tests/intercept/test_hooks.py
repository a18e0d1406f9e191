"""`enable()` covers the whole process, and `disable()` puts everything back."""

import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_like_cpu, counts, run_python, sample
from torch.utils.flop_counter import FlopCounterMode

import dispatchguard
from dispatchguard._torch.operators import find_operator
from dispatchguard.backend import BACKENDS
from dispatchguard.intercept import threads
from dispatchguard.intercept.hooks import wrapped_numbers
from dispatchguard.intercept.hooks.table import table_for
from dispatchguard.policy.ops.roles import Role, role_of


@pytest.fixture
def key(device, no_live_tensors):
    return BACKENDS[device].dispatch_key


@pytest.fixture
def trusting(key, monkeypatch):
    """`enable()` as users get it, whatever the device does on empty jobs."""
    monkeypatch.setattr(threads, "has_others", lambda: False)  # an earlier test may have left one
    yield dispatchguard.enable
    dispatchguard.disable()


def without_kernel(device):
    return torch.special.log_ndtr(sample(3, 3, device=device))


def enters_a_hook(function):
    files = []
    sys.setprofile(lambda frame, event, _: files.append(frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
    return any(file.endswith("generated") for file in files)


def test_covers_threads_that_were_there_before(hooks, device):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with hooks() as guard:
            pool.submit(assert_like_cpu, without_kernel, device).result()
    assert counts(guard) == {"special_log_ndtr": 1}


def test_disable_restores_torch(hooks, device, key):
    def state():
        kernels = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        return kernels, vars(torch.library.Library)["impl"], torch._C._set_default_dtype

    before = state()
    with warnings.catch_warnings(action="error"), hooks():
        assert state() != before
    assert state() == before
    with pytest.raises(NotImplementedError):
        without_kernel(device)
    dispatchguard.disable()


def test_a_second_enable_replaces_the_first(hooks, device):
    with hooks(strict=True) as first, hooks() as second:
        without_kernel(device)
    assert (counts(first), counts(second)) == ({}, {"special_log_ndtr": 1})


def test_a_failed_enable_leaves_the_first_in_place(hooks, device):
    with hooks():
        with pytest.raises(dispatchguard.RuleError):
            dispatchguard.enable(rules=["no-such-pack"])
        assert_like_cpu(without_kernel, device)


def test_cpu_ops_views_and_trusted_ops_never_enter_python(trusting, device):
    host, matrix = sample(3, 3), sample(3, 3, device=device)
    trusting(verify=False)
    assert enters_a_hook(lambda: matrix @ matrix)
    assert not enters_a_hook(lambda: (host @ host, torch.ones(3), host.double(), matrix.T[1:].view(2, 3), matrix.neg()))


@pytest.mark.parametrize("option", ["strict", "verify", "rules"])
def test_what_ends_trust(trusting, device, rule_file, option):
    vector = sample(3, device=device)
    trusting(
        **{"verify": False}
        | {option: option != "rules" or [rule_file('ops = ["neg"]', 'dtypes = ["int8"]', 'action = "cpu"')]}
    )
    assert enters_a_hook(vector.neg)


def test_the_right_ops_are_hooked(trusting, key):
    policy = trusting(verify=False).engine().policy
    hooked = {find_operator(name) for name in table_for(key).hooked_names() if name.startswith("aten::")}
    assert not [op for op in hooked if role_of(op, key) in (Role.UNGUARDED, Role.COMPOSITE_IMPLICIT)]
    everything = [find_operator(name) for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    unhooked = {op for op in everything if role_of(op, key) in (Role.KERNEL, Role.MISSING)} - hooked
    unhooked = {op for op in unhooked if op.has_kernel(key) or op.has_kernel("CPU")}  # the rest are for sparse tensors
    assert unhooked
    assert all(op.packet in policy.trusted_keys or op.name.lower() in policy.trusted_keys for op in unhooked)
    assert not [op for op in unhooked if "bitwise_not" in op.name]


def test_a_custom_op_defined_later(hooks, device):
    with hooks() as guard:

        @torch.library.custom_op("hooks_test::triple", mutates_args=(), device_types="cpu")
        def triple(x: torch.Tensor) -> torch.Tensor:
            return x * 3

        assert_like_cpu(lambda d: triple(sample(3, device=d)), device)
    assert counts(guard) == {"triple": 1}


def test_an_op_registered_from_native_code(hooks, device):
    with hooks() as guard:
        library = torch._C._dispatch_library("DEF", "hooks_native", "")  # as an extension's initialiser does
        library.define("triple(Tensor x) -> Tensor")
        library.impl("triple", "CPU", lambda x: x * 3, False)
        assert_like_cpu(lambda d: torch.ops.hooks_native.triple(sample(3, device=d)), device)
    assert counts(guard) == {"triple": 1}


def test_a_device_kernel_that_comes_and_goes(hooks, device, key):
    def ran_on_device(matrix):
        return matrix.clone()

    with hooks(verify=False) as guard:
        without_kernel(device)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("special_log_ndtr", ran_on_device, key)
            assert torch.equal(without_kernel(device).cpu(), sample(3, 3))
        assert_like_cpu(without_kernel, device)
    assert counts(guard) == {"special_log_ndtr": 2}


def test_python_kernels_are_reached_while_a_mode_is_switched_off(hooks, device):
    with hooks(), FlopCounterMode(display=False):
        assert torch.tensor([1.0], device=device).tolist() == [1]
    with FlopCounterMode(display=False):
        assert torch.tensor([1.0], device=device).tolist() == [1]


def test_enabling_before_the_simulator_is_there():
    child = run_python("""
        import torch, dispatchguard, dispatchguard.simulator
        dispatchguard.enable()
        dispatchguard.simulator.install_if_needed()
        print(torch.ones(0, device="mps").sum().item())
    """)
    assert child.stdout == "0.0\n", child.stderr


def test_a_trusted_op_that_can_ask_for_float64_keeps_its_hook(trusting, device, tmp_path):
    (pack := tmp_path / "trust.toml").write_text('[[trust]]\nid = "sums"\nreason = "Because."\nops = ["sum"]')
    trusting(rules=[pack], verify=False)
    assert_like_cpu(lambda d: sample(3, device=d).sum(0, dtype=torch.float64), device)


def test_the_variable_leaves_the_device_alone_until_it_is_used(stand_in):
    """Asking for the device starts Metal, which a forked child then cannot use."""
    code = """
        import torch
        from dispatchguard.policy.target import local_target
        print(local_target.cache_info().currsize, torch.ones(0, device="mps").sum().item())
    """
    assert run_python(code, DISPATCHGUARD="1").stdout == "0 0.0\n"


@pytest.mark.parametrize("layout", ["", "Sparse"])
def test_a_kernel_can_be_wrapped_with_get_kernel(hooks, device, key, layout):
    name = "neg" if layout else "cumsum"
    compute = (lambda x: x.to_sparse().neg().to_dense()) if layout else (lambda x: x.cumsum(0))
    with hooks(verify=False), torch.library._scoped_library("aten", "IMPL") as library:
        kernel, calls = torch.library.get_kernel(f"aten::{name}", layout + key), []
        library.impl(
            name, lambda *a, **k: calls.append(a) or kernel.call_boxed(*a, **k), layout + key, with_keyset=True
        )
        assert_like_cpu(lambda d: compute(sample(3, device=d)), device)
    assert len(calls) == 1


def test_a_kernel_whose_own_original_is_gone_raises_as_it_would(hooks, device, key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("special_log_ndtr", torch.clone, key)
        gone = torch.library.get_kernel("aten::special_log_ndtr", key)
    with hooks(verify=False), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("special_log_ndtr", lambda keys, x: gone.call_boxed(keys, x), key, with_keyset=True)
        with pytest.raises(RuntimeError, match="invalidated"):
            without_kernel(device)


@pytest.mark.parametrize(("release", "is_rewritten"), [("2.11.0", True), ("2.12.0", False)])
def test_index_fill_with_a_number_avoids_the_wrapped_scalar(monkeypatch, release, is_rewritten):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    names = runpy.run_path(wrapped_numbers.__file__)
    assert ("aten::index_fill_.int_Scalar" in names["TENSOR_OVERLOADS"]) == is_rewritten
    if is_rewritten:
        arguments = 0, torch.tensor([1]), 0.5
        filled = names["call_tensor_overload"]("aten::index_fill_.int_Scalar", sample(3, 3), *arguments)
        assert torch.equal(filled, sample(3, 3).index_fill_(*arguments))


def test_a_sparse_tensor_is_not_taken_for_an_expanded_one(protect, device):
    def compute(device):
        expanded, sparse = sample(1, device=device).expand(3), sample(3, device=device).to_sparse()
        return [expanded.neg(), expanded.neg(), sparse.neg().to_dense(), sparse.neg().to_dense()]

    with protect(verify=False):
        assert_like_cpu(compute, device)
