"""A check clears only what it has seen, and condemns only what it has seen twice."""

import gc
import itertools
import threading
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, sample
from triggers import plant, zeros_if  # noqa: F401 - a fixture

import dispatchguard
from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.verification import budget, own_values
from dispatchguard.verification.private_copies import MAX_OFFSET, copied

# ruff: noqa: F811


def assert_mended(protect, compute, device, **options):
    """The fault shows without the guard, and not with it."""
    with pytest.raises(AssertionError):
        assert_like_cpu(compute, device)
    with protect(**options) as guard:
        assert_like_cpu(compute, device)
    return guard


def faults(guard):
    return [event for event in guard.report.events if event.rule == "verify"]


# The condition, a healthy operand and a faulty one.
CLASSES = {
    "a dimension of 1": (lambda x, *_: x.shape[1] == 1, lambda x: x[:, :2, :8].clone(), lambda x: x[:, :1].clone()),
    "alignment": (lambda x, *_: x.shape[2] % 4, lambda x: x[..., :12].clone(), lambda x: x[..., :14].clone()),
    "a power of two": (lambda x, *_: x.shape[0] > 16, lambda x: x[:16].clone(), lambda x: x[:17].clone()),
    "an odd offset": (lambda x, *_: x.storage_offset() % 4, lambda x: x.flatten()[8:20], lambda x: x.flatten()[9:21]),
}


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_checked_whatever_the_budget(protect, device, plant, monkeypatch, name):
    condition, *operands = CLASSES[name]
    monkeypatch.setattr(budget.Budget, "is_spent", lambda self: True)
    plant("cumsum", zeros_if(condition))
    assert_mended(protect, lambda d: [each(sample(20, 3, 16, device=d)).cumsum(0) for each in operands], device)


def test_each_shape_and_each_integer_is_checked(protect, device, plant):
    plant("cumsum", zeros_if(lambda x, *_: len(x) == 43))
    plant("topk", zeros_if(lambda x, k, *_: k == 23))
    for compute in (
        lambda d: [sample(length, device=d).cumsum(0) for length in (41, 43)],
        lambda d: [sample(50, device=d).topk(k).values for k in (21, 23)],
    ):
        assert_mended(protect, compute, device)


def test_ever_new_lengths_stop_at_the_budget_and_a_skipped_shape_is_checked_later(protect, device, plant, monkeypatch):
    is_spent = [True]
    monkeypatch.setattr(budget.Budget, "is_spent", lambda self: is_spent[0])
    plant("cumsum", zeros_if(lambda x, *_: len(x) == 701))
    with protect() as guard:
        for length in range(513, 1024):
            torch.ones(length).to(device).cumsum(0)
        assert guard.report.evidence.checks <= 5  # one for each alignment, and one inside the planted kernel
        assert not torch.ones(701).to(device).cumsum(0).cpu().any()
        is_spent[0] = False
        assert_like_cpu(lambda d: torch.ones(701).to(d).cumsum(0), device)


def test_the_budget_is_some_seconds_and_then_a_share(monkeypatch):
    now, spent = [1000.0], 0.0
    monkeypatch.setattr(budget, "perf_counter", lambda: now[0])
    allowance = budget.Budget()
    for _ in range(60_000):
        now[0] += 0.01
        if not allowance.is_spent():
            allowance.charge(0.01)
            spent += 0.01
    assert spent == pytest.approx(3 + 0.02 * 600, abs=0.1)


PROVING_LITTLE = {
    "zeros": lambda: torch.zeros(8, 8),
    "NaN": lambda: torch.full((8, 8), torch.nan),
    "padding": lambda: F.pad(sample(5, 8), (0, 0, 0, 3)),
}


@pytest.mark.parametrize("name", PROVING_LITTLE)
def test_values_that_prove_little_clear_nothing(protect, device, plant, next_run, name):
    def spoil_last_row(healthy, left, right):
        result = healthy(left, right)
        return torch.cat([result[:-1], result[-1:] * 0])

    plant("mm", spoil_last_row)
    with protect():
        for _ in range(5):
            PROVING_LITTLE[name]().to(device) @ sample(8, 8, device=device)
    next_run()
    assert_mended(protect, lambda d: sample(8, 8, device=d) @ sample(8, 8, device=d), device)


def test_a_bias_of_zeros_does_not_hide_that_it_is_dropped(protect, device, plant):
    plant("addmm", lambda healthy, bias, *rest, **options: healthy(bias * 0, *rest, **options))

    def compute(device):
        x = sample(400, 400, device=device) / 20
        return [torch.addmm(bias.to(device), x, x) for bias in (torch.zeros(400), sample(400))]

    assert_mended(protect, compute, device)


def test_repeated_indices_do_not_hide_that_they_are_ignored(protect, device, plant):
    plant("index_select", lambda healthy, x, dim, index: healthy(x, dim, index * 0))
    indices = torch.zeros(4, dtype=torch.long), torch.arange(4)
    assert_mended(protect, lambda d: [sample(6, 3, device=d).index_select(0, i.to(d)) for i in indices], device)


@pytest.mark.parametrize("rates", [(1e-4,), (0.0, 1e-4), (1e-12, 1e-4)])
def test_a_small_write_that_is_lost(protect, device, plant, rates):
    plant("addcmul_", lambda healthy, x, *rest, **options: x)

    def compute(device):
        x, step = sample(6, 5, device=device), sample(6, 5, seed=1, device=device)
        for rate in rates:
            x.addcmul_(step, step, value=rate)
        return x

    assert_mended(protect, compute, device)


def test_a_write_beside_the_view(protect, device, plant):
    def also_the_next_column(healthy, x, *rest):
        if not x.is_contiguous():
            x.as_strided(x.shape, x.stride(), x.storage_offset() + 1).fill_(7)
        return healthy(x, *rest)

    def compute(device):
        boxes = sample(5, 4, device=device)
        boxes[:, 1].clamp_(0, 1)
        return boxes

    plant("clamp_", also_the_next_column)
    assert "outside its results" in faults(assert_mended(protect, compute, device))[0].reason


def test_one_large_row_does_not_hide_a_fault_in_another(protect, device, plant):
    plant("mm", lambda healthy, *operands: torch.cat([(result := healthy(*operands))[:-1], result[-1:] * 0]))

    def compute(device):
        left = sample(8, 16)
        left[0] *= 1e8
        return (left.to(device) @ sample(16, 8, device=device))[1:]

    assert_mended(protect, compute, device)


def test_a_tiny_draw_is_repeated_without_moving_the_stream(protect, device, breaks):
    def draw():
        torch.manual_seed(1)
        return torch.empty(2, device=device).uniform_().tolist(), torch.rand(3, device=device).tolist()

    unguarded = draw()
    with protect():
        assert draw() == unguarded
    breaks("normal")
    with protect():
        assert torch.empty(3, device=device).normal_().cpu().all()


LARGE_VALUES = {
    "tanh": (lambda healthy, x: healthy(x).masked_fill(x > 88, torch.nan), torch.half, 300, "upcast"),
    "sum.dim_IntList": (lambda healthy, x, *a, **k: healthy(x.float().long(), *a, **k), torch.long, 2**24 + 1, "cpu"),
}


@pytest.mark.parametrize("op", LARGE_VALUES)
def test_large_values_are_tried_once_for_each_op_and_dtype(protect, device, plant, op):
    kernel, dtype, large, action = LARGE_VALUES[op]
    plant(op, lambda healthy, x, *a, **k: kernel(healthy, x, *a, **k) if x.dtype == dtype else healthy(x, *a, **k))

    def compute(device):
        operands = [torch.tensor([[1, 2, 3], [1, most, 4]], dtype=dtype).to(device) for most in (2, large)]
        return [x.tanh() if op == "tanh" else x.sum(1) for x in operands]

    with pytest.raises(AssertionError):
        assert_like_cpu(compute, device, exact=True)
    with protect() as guard:
        assert_like_cpu(compute, device, exact=True)
    assert {event.action for event in faults(guard)} == {action}


def test_a_fault_is_mended_by_torchs_decomposition_where_that_is_right(protect, device, breaks):
    breaks("hardswish")
    guard = assert_mended(protect, lambda d: F.hardswish(sample(9, device=d)), device, strict=True)
    assert counts(guard, "decompose") == {"hardswish": 1}


@pytest.mark.usefixtures("one_thread")  # another could have changed the operand
def test_one_odd_result_is_mended_and_not_kept(protect, device, plant, next_run):
    calls = itertools.count()
    plant("cumsum", zeros_if(lambda x, *_: torch.equal(x.cpu(), sample(9)) and next(calls) == 0))
    for alarms in (1, 0):
        next_run()
        with protect() as guard:
            for _ in range(3):
                assert_like_cpu(lambda d: sample(9, device=d).cumsum(0), device)
        assert sum(event.count for event in faults(guard)) == alarms


def test_nothing_is_kept_while_every_op_is_wrong(protect, device, breaks, next_run):
    ops = ("cumsum", "add", "mul", "sum")
    for how in ("wrong", ""):
        next_run()
        for op in ops:
            breaks(op, how=how)
        with protect() as guard:
            assert_like_cpu(lambda d: sample(9, device=d).cumsum(0), device)
        assert bool(faults(guard)) is bool(how)
        assert not guard.engine().checker.findings.faults


def test_infinite_operands_raise_no_alarm(protect, device, plant):
    plant("mm", lambda healthy, *operands: (result := healthy(*operands)).masked_fill(result.isinf(), torch.nan))
    gradient = sample(4, 4)
    gradient[1, 2] = torch.inf
    with protect() as guard:
        assert (gradient.to(device) @ sample(4, 4, device=device)).cpu()[1].isnan().all()
    assert not guard.report.events


def test_subnormal_operands_raise_no_alarm(protect, device, plant):
    plant("sign", lambda healthy, x: healthy(x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)))
    with protect() as guard:
        assert torch.tensor([1e-40, 1, -1]).to(device).sign().tolist() == [0, 1, -1]
    assert not guard.report.events


def test_a_thread_that_changes_an_operand_raises_no_alarm(hooks, device):
    values, stop = [sample(32, 32, seed=seed, device=device) for seed in range(2)], threading.Event()
    weight = values[0].clone()

    def learn():
        for each in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(values)):
            weight.copy_(each)
            time.sleep(0)

    with hooks() as guard:
        (learner := threading.Thread(target=learn)).start()
        for rows in range(1, 20):
            sample(rows, 32, device=device) @ weight
        stop.set()
        learner.join()
    assert not guard.report.events


def test_a_librarys_op_runs_once_unless_a_pack_lists_it_as_pure(protect, device, tmp_path):
    from dispatchguard.backend import BACKENDS

    runs = []
    with torch.library._scoped_library("counted", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: runs.append("cpu") or x * 2, "CPU")
        library.impl("twice", lambda x: runs.append(device) or x * 3, BACKENDS["mps"].dispatch_key)
        with protect() as guard:
            assert torch.ops.counted.twice(torch.ones(1).to(device)).item() == 3
        assert runs == [device]
        assert guard.report.evidence.uncompared == 1
        (pack := tmp_path / "pure.toml").write_text('pure = "counted.twice"')
        with protect(rules=[pack]):
            assert torch.ops.counted.twice(torch.ones(1).to(device)).item() == 2


def test_a_call_that_the_mode_and_a_hook_both_meet_is_checked_once(hooks, device):
    x = sample(9, device=device)
    with hooks(), dispatchguard.guard() as guard:
        x.cumsum(0)
    assert guard.report.evidence.checks == 1


def test_a_check_holds_no_tensor_of_the_users(protect, device):
    gc.disable()
    try:
        with protect():
            reference = weakref.ref((x := sample(9, device=device)).untyped_storage())
            x.cumsum(0), x.add_(1)
            del x
            assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("compute", [lambda x: x.cumsum(0), lambda x: x.cumsum_(0)], ids=["new", "in place"])
def test_verify_all_mends_a_fault_that_begins_late(protect, device, plant, next_run, compute):
    def kernel(healthy, x, *rest, **options):
        return healthy(x, *rest, **options).zero_() if x.cpu()[0] == 5 else healthy(x, *rest, **options)

    plant("cumsum", kernel)
    plant("cumsum_", kernel)

    def steps(device):
        return [compute(torch.tensor([step, 1.0, 2.0]).to(device)) for step in range(8)]

    with protect(), pytest.raises(AssertionError):
        assert_like_cpu(steps, device)
    for verify in ("all", None):  # and later runs know
        next_run()
        assert_mended(protect, steps, device, verify=verify)


def test_another_word_for_verify_is_an_error():
    with pytest.raises(dispatchguard.GuardError, match="'every' is not understood"):
        dispatchguard.guard(verify="every")


# An op, its fault, a first call that hides the fault, and one that shows it.
ECHOES = {
    "clamp": (lambda _, x, *bounds: x.clone(), lambda x: x.clamp(-50, 50), lambda x: (x * 100).clamp(-50, 50)),
    "tanh": (lambda _, x: x.clone(), lambda x: (x / 50).tanh(), lambda x: x.tanh()),
    "_softmax": (lambda _, x, *rest: torch.full_like(x, 1 / 8), lambda x: (x / 999).softmax(1), lambda x: x.softmax(1)),
    "sort.stable": (
        lambda healthy, x, **options: tuple(each.flip(-1) for each in healthy(x, stable=True, descending=True)),
        lambda x: x.sort(stable=True),
        lambda x: x.sign().sort(stable=True),
    ),
}


@pytest.mark.parametrize("op", ECHOES)
def test_a_result_that_a_lazy_kernel_would_give_too_clears_nothing(protect, device, plant, op):
    kernel, *calls = ECHOES[op]
    plant(op, kernel)
    assert_mended(protect, lambda d: [each(sample(6, 8, device=d)) for each in calls][1], device)


@pytest.mark.parametrize("verify", [None, "all"])
def test_a_kernel_that_spoils_its_operand_never_gets_the_users(protect, device, plant, verify):
    plant("cumsum", lambda healthy, x, *rest, **options: (healthy(x, *rest, **options), x.zero_())[0])
    assert_mended(protect, lambda d: ((x := sample(7, device=d)).cumsum(0), x), device, verify=verify)


def test_a_step_in_a_function_is_no_alarm(protect, device, plant):
    plant("remainder.Scalar", lambda _, x, divisor: x - divisor * (x / divisor).floor())
    with protect() as guard:
        torch.arange(1.0, 65).to(device) % 0.1
    assert not guard.report.events


def test_a_default_run_does_not_lift_a_fault_that_only_a_close_look_shows(protect, device, plant, next_run):
    plant("cumsum", lambda healthy, *args, **options: healthy(*args, **options) * 1.01)
    for verify in (True, None, None):
        next_run()
        assert_mended(protect, lambda d: sample(7, device=d).cumsum(0), device, verify=verify)


def test_an_op_that_only_selects_is_allowed_no_rounding(protect, device, plant):
    plant("amax", lambda healthy, *args, **options: healthy(*args, **options) * 1.1)
    assert_mended(protect, lambda d: sample(6, 8, dtype=torch.bfloat16, device=d).amax(1), device)


def test_a_pure_library_op_keeps_the_floats_that_may_be_indices(protect, device, tmp_path):
    from dispatchguard.backend import BACKENDS

    (pack := tmp_path / "pure.toml").write_text('pure = "boxes.pick"')
    seen = []
    with torch.library._scoped_library("boxes", "DEF") as library:
        library.define("pick(Tensor x, Tensor rows) -> Tensor")
        for key in ("CPU", BACKENDS["mps"].dispatch_key):
            library.impl("pick", lambda x, rows: seen.append(rows.tolist()) or x[rows.long()], key)
        with protect(rules=[pack]):
            torch.ops.boxes.pick(torch.zeros(3, 2).to(device), torch.zeros(2).to(device))
    assert len(seen) > 2
    assert all(rows == [0, 0] for rows in seen)


def test_a_slice_of_few_channels_does_not_crash_the_cpu(protect, device):
    def weight_gradient(device):
        x, weight = (
            sample(*shape).to(memory_format=torch.channels_last) for shape in [(2, 256, 32, 48), (512, 256, 1, 1)]
        )
        weight = weight.to(device).requires_grad_()
        return torch.autograd.grad(F.conv2d(x.to(device), weight, stride=2).square().mean(), weight)

    with protect() as guard:
        assert_like_cpu(weight_gradient, device)
    assert not faults(guard)


def test_members_of_one_large_buffer_are_copied_without_it():
    members = list(torch.zeros(MAX_OFFSET).as_strided((16, 8), (MAX_OFFSET // 16, 1)))
    _, windows = copied(Call(find_operator("aten._foreach_neg_"), (members,), {}), lambda *_: True)
    assert sum(window.elements.untyped_storage().nbytes() for window in windows) < 4 * 1.1 * MAX_OFFSET


def test_of_a_very_large_call_only_the_weak_operand_is_replaced(protect, device, next_run, monkeypatch):
    monkeypatch.setattr(own_values, "MAX_WEAK", 100)
    for is_first in (True, False):
        with protect() as guard:
            torch.add(sample(8, 8).to(device), torch.zeros(8, 8).to(device))
        assert bool(guard.report.evidence.checks) == is_first
        next_run()


def test_a_large_group_norm_is_compared_by_slices(protect, device):
    with protect() as guard:
        assert_like_cpu(lambda d: F.group_norm(sample(2, 64, 16, 16, 16, device=d), 4), device)
    assert guard.report.evidence.compared and not guard.report.evidence.uncompared


def test_a_dtype_that_the_cpu_lacks_is_tried_in_one_run_only(protect, device, plant, next_run):
    plant("histc", lambda healthy, x, *args, **options: healthy(x.float(), *args, **options))
    for is_first in (True, False):
        with protect() as guard:
            torch.histc(torch.arange(8, dtype=torch.int32).to(device), 4, 0, 7)
        assert bool(guard.report.evidence.checks) == is_first
        next_run()


def test_an_out_form_is_judged_by_what_it_writes(protect, device):
    def solve(device):
        factors = [each.to(device) for each in torch.linalg.lu_factor(sample(5, 5))]
        return torch.linalg.lu_solve(*factors, sample(5, 1, device=device), out=torch.empty(5, 1, device=device))

    with protect() as guard:
        assert_like_cpu(solve, device)
    assert not faults(guard)
