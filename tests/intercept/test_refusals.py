"""A clean refusal by the device is retried on the CPU when that is safe, and remembered."""

from contextlib import contextmanager

import pytest
import torch
from support import assert_like_cpu, counts, sample

from dispatchguard import GuardError

REFUSAL = "Failed to create function state object for: something"


@contextmanager
def refusing(ledger, op, dtype):
    ledger.break_op(op, dtype, "raise")
    try:
        yield
    finally:
        ledger.break_op(op, dtype, "")


@pytest.fixture
def extension(device, no_live_tensors):
    """Defines `op(Tensor(a!) x)` or the like, with a kernel for the device that the test supplies."""
    from dispatchguard.backend import BACKENDS

    with torch.library._scoped_library("refusal_test", "DEF") as library:

        def define(schema, on_cpu, on_device):
            library.define(f"op{schema}")
            library.impl("op", on_cpu, "CPU")
            library.impl("op", on_device, BACKENDS[device].dispatch_key)
            return torch.ops.refusal_test.op

        yield define


def test_complex_index_put(protect, device, ledger):
    def compute(device):
        total = torch.zeros(4, dtype=torch.complex64, device=device)
        values = torch.tensor([1j, 2, 3], device=device)
        return total.index_put_((torch.tensor([0, 2, 2], device=device),), values, accumulate=True)

    with refusing(ledger, "_index_put_impl", torch.complex64):
        with pytest.raises(RuntimeError, match="function state"):
            compute(device)
        with protect() as guard:
            assert_like_cpu(compute, device)
    (event,) = guard.report.events
    assert event.action == "cpu"
    assert "function state" in event.reason


def test_an_in_place_op_with_a_scalar_overload(protect, device, ledger):
    with refusing(ledger, "div", torch.half), protect(ignore=["mps-trusted-elementwise"]) as guard:
        assert_like_cpu(lambda d: torch.ops.aten.div_.Scalar(sample(3, dtype=torch.half, device=d), 2), device)
    assert counts(guard, "cpu") == {"div_": 1}


def test_is_remembered_for_that_dtype_alone(protect, device, extension):
    attempts = []

    def on_device(x):
        attempts.append(x.dtype)
        if x.dtype == torch.half:
            raise RuntimeError(REFUSAL)
        return x.clone()

    op = extension("(Tensor x) -> Tensor", torch.clone, on_device)
    with protect() as guard:
        for size in (1, 2, 3):
            op(sample(size, dtype=torch.half, device=device)), op(sample(size, device=device))
    assert attempts == [torch.half, *[torch.float32] * 3]
    assert counts(guard) == {"op": 3}


def test_a_refusal_of_arguments_is_remembered_for_those_alone(protect, device, extension):
    attempts = []

    def on_device(x):
        attempts.append(len(x))
        if len(x) == 7:
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        return x.clone()

    op = extension("(Tensor x) -> Tensor", torch.clone, on_device)
    with protect():
        for size in (7, 8, 7, 8):
            op(sample(size, device=device))
    assert attempts == [7, 8, 8]


def test_what_may_have_written_is_not_retried(protect, device, extension):
    def half_done(x):
        x.add_(1)
        raise RuntimeError(REFUSAL)

    op, total = extension("(Tensor(a!) x) -> ()", lambda x: x.add_(1) is None or None, half_done), torch.zeros(2)
    total = total.to(device)
    with protect():
        with pytest.raises(GuardError, match="may have written"):
            op(total)
        assert total.tolist() == [1, 1]
        op(total)
    assert total.tolist() == [2, 2]


def test_a_list_op_that_fails_on_its_second_member_applies_once(protect, device, ledger):
    members = [torch.zeros(2, device=device), torch.zeros(2, dtype=torch.half, device=device)]
    with refusing(ledger, "cumsum", torch.half), refusing(ledger, "lgamma", torch.half), protect():
        torch._foreach_add_(members, 3)
        torch._foreach_lgamma_(members)
    assert [member.float().tolist() for member in members] == [pytest.approx([0.693] * 2, abs=1e-3)] * 2


@pytest.mark.parametrize(
    "error", [RuntimeError("MPS backend out of memory"), torch.OutOfMemoryError(REFUSAL), ValueError("Its own.")]
)
def test_other_errors_are_no_refusals(protect, device, extension, error):
    def fail(x):
        raise error

    op = extension("(Tensor x) -> Tensor", torch.clone, fail)
    with protect() as guard, pytest.raises(type(error)) as raised:
        op(sample(2, device=device))
    assert raised.value is error
    assert not guard.report.events


@pytest.mark.parametrize(
    "mistake",
    [
        lambda d: sample(2, 3, device=d) @ sample(2, 3, device=d),
        lambda d: torch.arange(4, device=d).softmax(0),
        lambda d: torch._foreach_lerp_([torch.arange(4, device=d)], [torch.arange(4, device=d)], 0.5),
    ],
)
def test_where_the_cpu_refuses_too_the_user_gets_its_error(protect, device, mistake):
    with pytest.raises(RuntimeError) as on_cpu:
        mistake("cpu")
    with protect() as guard, pytest.raises(RuntimeError) as raised:
        mistake(device)
    assert (type(raised.value), str(raised.value)) == (type(on_cpu.value), str(on_cpu.value))
    assert not guard.report.events


def test_strict_raises_instead(protect, device, ledger):
    with refusing(ledger, "cumsum", torch.half), protect(strict=True), pytest.raises(GuardError, match="strict"):
        sample(3, dtype=torch.half, device=device).cumsum(0)


def test_refusal_by_an_op_that_only_the_device_has_retries_the_op_around_it(protect, device):
    from dispatchguard.backend import BACKENDS

    def refuse(x):
        raise RuntimeError(REFUSAL)

    with torch.library._scoped_library("nested_refusal", "DEF") as library:
        library.define("inner(Tensor x) -> Tensor")
        library.define("outer(Tensor x) -> Tensor")
        library.impl("inner", refuse, BACKENDS[device].dispatch_key)
        library.impl("outer", lambda x: torch.ops.nested_refusal.inner(x), BACKENDS[device].dispatch_key)
        library.impl("outer", torch.neg, "CPU")
        with pytest.raises(RuntimeError, match="function state"):
            torch.ops.nested_refusal.outer(sample(3, device=device))
        with protect() as guard:
            assert_like_cpu(lambda device: torch.ops.nested_refusal.outer(sample(3, device=device)), device)
    assert counts(guard) == {"outer": 1}
