"""What the simulated device refuses, counts and stores. Run by test_simulator.py."""

import gc

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard import simulator
from dispatchguard._torch import simulator as private
from dispatchguard.simulator import SimulatedAbort, releases
from dispatchguard.simulator.mac import INSTALLED_TORCH

HUGE = 2**31 + 5


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype).to("mps")


def test_kernels_are_those_that_torch_lists_for_mps():
    entries = yaml.load(releases.NATIVE_FUNCTIONS.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    entries = {entry["func"].partition("(")[0]: entry for entry in entries}
    listed = {name for name, e in entries.items() if any("MPS" in keys.split(", ") for keys in e.get("dispatch", ()))}
    listed |= set(private.aten_ops_registered_for("MPS"))
    listed |= {name for name, entry in entries.items() if entry.get("structured_delegate") in listed}
    assert set(releases.ops_with_mps_kernels(INSTALLED_TORCH, releases.nearest(INSTALLED_TORCH))) == listed
    assert listed - set(private.aten_ops_registered_for("PrivateUse1")) <= {"_fused_rms_norm"}


def test_an_op_without_a_kernel_is_refused():
    library = torch.library.Library("simulator_cases", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "CPU")
    with pytest.raises(NotImplementedError, match="'simulator_cases::twice' is not currently implemented for the MPS"):
        torch.ops.simulator_cases.twice(ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ones(2, dtype=torch.float64), TypeError, "doesn't support float64"),
        (lambda: torch.empty(2, dtype=torch.complex128, device="mps"), TypeError, "doesn't support float64"),
        (lambda: ones(2).view(torch.float64).neg(), TypeError, "doesn't support float64"),
        (lambda: ones(2).view(torch.float64).float(), TypeError, "doesn't support float64"),
        (lambda: ones(2).long().mul(torch.tensor(2.0).double()), TypeError, "doesn't support float64"),
        (lambda: ones(2, dtype=torch.float8_e5m2).abs(), TypeError, "Trying to convert Float8_e5m2 to the MPS"),
        (lambda: ones(2) + torch.ones(2), RuntimeError, "two devices, mps:0 and cpu"),
        (lambda: torch.ones(()).add_(ones()), RuntimeError, "two devices"),
        (lambda: torch.cat([ones(2), torch.ones(2)]), RuntimeError, "two devices"),
        (lambda: ones(2).set_(torch.ones(2).untyped_storage()), RuntimeError, "devices must match"),
        (lambda: torch.ones(HUGE, dtype=torch.int8, device="mps"), SimulatedAbort, "INT_MAX"),
        (lambda: ones(1).expand(HUGE).sum(), SimulatedAbort, "INT_MAX"),
        (lambda: ones(2**16).repeat(2**30), SimulatedAbort, "INT_MAX"),
        (lambda: torch.cat([ones(1, 1).expand(2**30, 2**20)] * 2), SimulatedAbort, "INT_MAX"),
        (lambda: torch.arange(2**50, device="mps"), SimulatedAbort, "INT_MAX"),
        (lambda: torch.nn.functional.pad(ones(1), (0, 2**50)), SimulatedAbort, "INT_MAX"),
        (lambda: ones(*[1] * 17).neg(), SimulatedAbort, "rank 17"),
        (lambda: ones(0).sum(), SimulatedAbort, "empty operand"),
        (lambda: ~ones(0, dtype=torch.int32), SimulatedAbort, "empty operand"),
        (lambda: ones(2).repeat(0), SimulatedAbort, "empty result"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_elementwise_jobs_survive_empties():
    empty = torch.zeros(0, 2, device="mps")
    assert (empty.fill_(1) + empty).shape == (0, 2)
    assert torch.cat([empty, ones(1, 2)]).tolist() == [[1, 1]]
    assert ones(2).neg().relu().nonzero().shape == (0, 1)


def test_pinv_needs_no_float64():
    x = torch.tensor([[2.0, 0.0], [0.0, 1e-3]])
    for options in ({}, {"atol": 0.1}, {"rtol": 0.1}):
        try:
            result = torch.linalg.pinv(x.to("mps"), **options)
        except NotImplementedError as refusal:  # in the releases that have no SVD for MPS
            assert "svd" in str(refusal)
        else:
            torch.testing.assert_close(result.cpu(), torch.linalg.pinv(x, **options))


def test_counters():
    before = simulator.jobs(), simulator.jobs("neg"), simulator.copied_bytes(), simulator.allocated_bytes()
    ones(4).view(2, 2).T.clone().neg().cpu()
    after = simulator.jobs(), simulator.jobs("neg"), simulator.copied_bytes(), simulator.allocated_bytes()
    assert [b - a for a, b in zip(before, after, strict=True)] == [1, 1, 32, 48]


def test_memory_lives_as_long_as_its_last_view():
    gc.collect()
    before = torch.mps.current_allocated_memory()
    view = ones(256)[1:3]
    gc.collect()
    assert (torch.mps.current_allocated_memory() - before, view.tolist()) == (1024, [1, 1])
    del view
    assert torch.mps.current_allocated_memory() == before


def test_break_op():
    x = ones(2)
    try:
        simulator.break_op("cumsum", torch.float32, "abort")
        with pytest.raises(SimulatedAbort):
            x.cumsum(0)
        simulator.break_op("cumsum", torch.float32, "raise")
        with pytest.raises(RuntimeError, match="Failed to create function state object for: cumsum_"):
            x.cumsum_(0)
        simulator.break_op("cumsum", torch.float32, "wrong")
        assert (x.cumsum(0).tolist(), x.long().cumsum(0).tolist()) == ([0, 0], [1, 2])
    finally:
        simulator.break_op("cumsum", torch.float32, "")
    assert x.cumsum(0).tolist() == [1, 2]
    for op, how in (("cumsum", "explode"), ("cumsum", "wrong if big"), ("aten.cumsum", "wrong")):
        with pytest.raises(ValueError, match="must be"):
            simulator.break_op(op, torch.float32, how)


@pytest.mark.parametrize(
    ("condition", "provoke"),
    [("strided", lambda x: x[::2]), ("offset", lambda x: x[4:]), ("rank5", lambda x: x[:4].view(4, 1, 1, 1, 1))],
)
def test_break_op_for_some_operands(condition, provoke):
    x = ones(8)
    try:
        simulator.break_op("neg", torch.float32, f"tail if {condition}")
        assert (x[:4].neg().tolist(), provoke(x).neg().flatten().tolist()) == ([-1] * 4, [-1, -1, -1, 0])
        simulator.break_op("neg", torch.float32, f"complain if {condition}")
        assert x.neg().tolist() == [-1] * 8
        with pytest.raises(RuntimeError, match="words of its own"):
            provoke(x).neg()
    finally:
        simulator.break_op("neg", torch.float32, "")


def test_new_memory_holds_junk():
    assert torch.empty(4, device="mps").min() > 1e30
    assert ones(1).resize_(4)[1:].min() > 1e30


def test_big_buffers_can_be_allocated_viewed_and_copied():
    buffer = torch.empty(HUGE, dtype=torch.uint8, device="mps")
    buffer[-2:].copy_(torch.tensor([3, 4]))
    assert buffer[-2:].tolist() == [3, 4]


def test_bytes_can_be_viewed_resized_and_set_as_float64():
    values = torch.tensor([0.1, 0.2], dtype=torch.float64)
    raw = values.view(torch.uint8).to("mps")
    doubles = raw.view(torch.float64)
    doubles.resize_(1000)
    assert raw.untyped_storage()._cdata == doubles.untyped_storage()._cdata
    assert raw.untyped_storage().nbytes() == 8000
    assert raw.cpu().view(torch.float64).tolist() == [0.1, 0.2]
    other = torch.empty(0, dtype=torch.int64, device="mps").view(torch.float64)
    assert other.set_(raw.untyped_storage(), 1, (1,), (1,)).tolist() == [0.2]
    assert other.set_(raw.untyped_storage()).shape == (1000,)
    assert other.set_(doubles.as_strided((2,), (0,))).tolist() == [0.1, 0.1]
    assert other.set_().untyped_storage().nbytes() == 0
    raw.untyped_storage().resize_(16)
    assert doubles.untyped_storage().nbytes() == 16


def test_a_mode_sees_the_op_and_not_its_insides():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, kwargs.get("generator")))
            return op(*args, **kwargs)

    x, generator, seen = ones(2, 2), torch.Generator("mps"), []
    with Log():
        (x @ x).uniform_(generator=generator)
    assert seen == [(torch.ops.aten.mm.default, None), (torch.ops.aten.uniform_.default, generator)]


@pytest.mark.parametrize("culprit", ["mode", "hook", "kernel"])
def test_an_error_in_backward_reaches_the_caller(culprit):
    def fail(*args):
        raise SimulatedAbort(culprit)

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return fail() if culprit == "mode" and op is torch.ops.aten.cos.default else op(*args, **kwargs)

    x = ones(2).requires_grad_()
    if culprit == "hook":
        x.register_hook(fail)
    simulator.break_op("cos", torch.float32, "abort" if culprit == "kernel" else "")
    try:
        with Mode():
            loss = x.sin().sum()
            with pytest.raises(SimulatedAbort, match=culprit):
                loss.backward()
    finally:
        simulator.break_op("cos", torch.float32, "")
