"""An op that runs on the CPU behaves as it would on the device."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, sample

from dispatchguard import GuardError
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu import transfer
from dispatchguard.remedies.cpu.shared_memory import is_unified


@pytest.fixture
def routing(protect, rule_file):
    """`with routing("aten.add"):` sends those ops to the CPU."""
    return lambda *ops, **options: protect(rules=[rule_file(f"ops = {list(ops)}", 'action = "cpu"')], **options)


@pytest.fixture(params=[6, 300], ids=["small", "large"])
def side(request):
    """Large tensors are aliased where memory is unified, and small ones copied."""
    return request.param


@pytest.fixture
def copying(monkeypatch):
    monkeypatch.setattr(transfer, "is_unified", lambda device_type: False)


def without_kernel(device):
    return torch.special.log_ndtr(sample(4, 4, device=device))


def test_a_missing_kernel(protect, device, no_live_tensors):
    with pytest.raises(NotImplementedError):
        without_kernel(device)
    with protect() as guard:
        assert_like_cpu(without_kernel, device, exact=True)
    (event,) = guard.report.events
    assert (event.rule, event.action, event.count) == ("missing-kernel", "cpu", 1)


@pytest.mark.parametrize(
    "compute",
    [
        lambda d: tuple(torch.frexp(sample(5, device=d))),
        lambda d: torch.logspace(0, 1, 5, device=d),
        lambda d: sample(5, device=d).put(torch.tensor([1], device=d), torch.tensor([9.0], device=d)),
    ],
)
def test_a_composite_that_calls_a_missing_op(protect, device, compute):
    with protect():
        assert_like_cpu(compute, device)


def test_an_extension_op_with_a_cpu_kernel_only(protect, device):
    with torch.library._scoped_library("fallback_test", "DEF") as library:
        library.define("bump(Tensor(a!) total, Tensor[] parts) -> Tensor")
        library.impl("bump", lambda total, parts: total.add_(sum(parts)) * 2, "CPU")

        def compute(device):
            total = sample(3, device=device)
            return torch.ops.fallback_test.bump(total, [sample(3, device=device, seed=n) for n in (1, 2)]), total

        with protect() as guard:
            assert_like_cpu(compute, device)
    assert counts(guard) == {"bump": 1}


def test_an_extension_op_whose_device_argument_is_no_device(protect, device):
    with torch.library._scoped_library("fallback_test", "DEF") as library:
        library.define("shift(Tensor x, int device) -> Tensor")
        library.impl("shift", lambda x, device: x + device, "CPU")
        with protect():
            assert_like_cpu(lambda d: torch.ops.fallback_test.shift(sample(3, device=d), 2), device)


def test_an_earlier_fallback_does_not_draw_in_calls_on_other_devices(protect, device):
    with protect() as guard:
        results = [torch.special.log_ndtr(torch.ones(3, device=place)) for place in (device, device, "meta", "cpu")]
    assert [result.device.type for result in results] == [device, device, "meta", "cpu"]
    assert counts(guard) == {"special_log_ndtr": 2}


def test_strict_raises_and_names_the_op_and_the_rule(protect, device):
    with (
        protect(strict=True),
        pytest.raises(GuardError, match=r"aten.\w*special_log_ndtr.*float32\[4, 4\].*missing-kernel"),
    ):
        without_kernel(device)


@pytest.mark.parametrize("allowed", ["missing-kernel", "aten.special_log_ndtr", "SPECIAL_LOG_NDTR"])
def test_strict_permits_what_is_allowed(protect, device, allowed):
    with protect(strict=True, allow=[allowed]):
        assert_like_cpu(lambda d: torch.special.log_ndtr(sample(4, 4, device=d)), device)


def test_ignore_lets_the_device_fail(protect, device):
    with protect(ignore=["missing-kernel"]), pytest.raises(NotImplementedError):
        without_kernel(device)


def test_reject(protect, device, rule_file):
    with protect(rules=[rule_file('ops = ["aten.cumsum"]', 'action = "reject"')]):
        with pytest.raises(GuardError, match=r"test-rule: Because\."):
            sample(3, device=device).cumsum(0)
        assert torch.ones(3).cumsum(0).tolist() == [1, 2, 3]


WRITES = {
    "in place": lambda x: x.add_(1),
    "a row": lambda x: x[2].add_(1),
    "a column": lambda x: x[:, 2].add_(1),
    "transposed": lambda x: x.T.add_(torch.arange(len(x), device=x.device)),
    "itself": lambda x: x.add_(x),
    "interleaved views": lambda x: x[:, 0].add_(x[:, 1]),
    "far-apart views": lambda x: x[0].add_(x[-1]),
    "expanded operand": lambda x: x.add_(x[0].clone().expand_as(x)),
    "out is an operand": lambda x: torch.add(x, 1, out=x),
    "out is strided": lambda x: torch.add(x[0].clone(), 1, out=x[:, 1]),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("may_alias", [True, False])
def test_writes_land_where_they_should(routing, device, side, name, may_alias, request):
    if not may_alias:
        request.getfixturevalue("copying")

    def compute(device):
        base = sample(side, side, device=device)
        result = WRITES[name](base)
        assert result.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
        return base, result

    with routing("aten.add", "aten.add_") as guard:
        assert_like_cpu(compute, device, exact=True)
    assert counts(guard, "cpu")


@pytest.mark.parametrize("write", [lambda x: x[1:].add_(x[:-1]), lambda x: x[:1].expand(5).add_(1)])
def test_overlap_is_refused_as_on_the_cpu(routing, device, side, write):
    with routing("aten.add_"), pytest.raises(RuntimeError, match="single memory location"):
        write(sample(side * side, device=device))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("rows", [0, 1, 100, 400])
def test_out_is_resized_with_its_strides_and_returned(routing, device, side, rows):
    def compute(device):
        out = torch.empty(rows, side, device=device)
        assert torch.add(sample(side, side, device=device).T, 1, out=out) is out
        return out, out.stride()

    with routing("aten.add"):
        assert_like_cpu(compute, device, exact=True)


def test_results_keep_their_strides_and_own_their_memory(routing, device, side):
    image = sample(2, side, 5, side, device=device).contiguous(memory_format=torch.channels_last)
    with routing("aten.add"):
        results = [image + n for n in (1, 1, 2)]
    assert {result.stride() for result in results} == {image.stride()}
    assert [torch.equal(result.cpu(), image.cpu() + n) for result, n in zip(results, (1, 1, 2), strict=True)] == [
        True
    ] * 3


def test_conjugate_views(routing, device, side):
    def compute(device):
        matrix = torch.complex(sample(side, side), sample(side, side, seed=1)).to(device)
        return matrix.mH @ matrix

    with routing("aten.mm"):
        assert_like_cpu(compute, device)


@pytest.mark.parametrize("view", [lambda x: x[7], lambda x: x[:, 7], lambda x: x[7].expand(512, 512)])
def test_only_the_bytes_that_are_needed_move(routing, device, ledger, copying, view):
    big = sample(512, 512, device=device)
    with routing("aten.sum") as guard:
        before = ledger.copied_bytes()
        view(big).sum()
        assert ledger.copied_bytes() - before == guard.report.events[0].bytes_moved == 512 * 4 + 4


def test_what_is_only_written_is_not_read(routing, device, copying):
    source, out = sample(64, device=device), sample(64, device=device)
    with routing("aten.add") as guard:
        torch.add(source, 1, out=out)
    assert guard.report.events[0].bytes_moved == 2 * source.nbytes


def test_unified_memory_needs_no_copies(routing, device, ledger):
    if not is_unified(device):
        pytest.skip("this device has no host aliases")
    big = sample(512, 512, device=device)
    with routing("aten.add", "aten.add_"):
        big + 1  # teaches the guard the result's layout
        before = ledger.copied_bytes()
        result = big.add_(1) + 1
        assert ledger.copied_bytes() == before
    assert torch.equal(result.cpu(), sample(512, 512) + 1 + 1)


@pytest.mark.skipif(not hasattr(torch.mps, "_host_alias_storage"), reason="this torch shares no memory")
@pytest.mark.filterwarnings("error")
def test_a_repeated_call_may_meet_a_private_buffer(protect, stand_in, device, monkeypatch):
    def compute(device):
        return sample(3, 4, dtype=torch.float64, device=device).T.max(0)

    def refuse(storage):
        raise RuntimeError("the buffer is private")

    with protect():
        for _ in range(2):
            assert_like_cpu(compute, device)
        monkeypatch.setattr(torch.mps, "_host_alias_storage", refuse)
        before = stand_in.copied_bytes()
        assert_like_cpu(compute, device)
    assert stand_in.copied_bytes() > before


def test_a_kernel_that_uses_its_result_as_scratch_space(routing, device, side):
    with routing("aten.mse_loss", "aten.huber_loss"):
        for loss in [F.mse_loss, F.huber_loss] * 3:
            assert_like_cpu(lambda d, loss=loss: loss(*sample(2, side, side, device=d)), device, exact=True)


def test_big_copies_go_in_chunks(routing, device, copying, monkeypatch):
    monkeypatch.setattr(raw_bytes, "CHUNK_BYTES", 1000)
    with routing("aten.add"):
        assert_like_cpu(lambda d: sample(200, 300, device=d).T + 1, device, exact=True)


def test_running_statistics_are_written_although_the_schema_hides_it(routing, device):
    def compute(device):
        norm = torch.nn.BatchNorm1d(3).to(device)
        return norm(sample(5, 3, device=device)), norm.running_mean, norm.running_var

    with routing("aten.native_batch_norm") as guard:
        assert_like_cpu(compute, device)
    assert counts(guard, "cpu") == {"native_batch_norm": 1}


def test_a_list_op_is_judged_member_by_member(protect, device, rule_file):
    def compute(device):
        members = [sample(3, device=device), sample(3, device=device).half(), sample(0, device=device)]
        torch._foreach_add_(members, 1)
        assert [member._version for member in members] == [1, 1, 1]
        return members

    with protect(rules=[rule_file('ops = ["aten.add_"]', 'dtypes = ["half"]', 'action = "cpu"')]) as guard:
        assert_like_cpu(compute, device)
    assert counts(guard, "cpu") == {"add_": 1}


def test_autograd_and_version_counters(routing, device):
    def compute(device):
        leaf = sample(4, device=device).requires_grad_()
        return torch.autograd.grad((leaf * leaf).mul_(3).sum(), leaf)

    with routing("aten.mul", "aten.mul_"):
        assert_like_cpu(compute, device)
        saved = sample(4, device=device).requires_grad_().exp()
        saved.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_the_devices_autocast_applies_and_the_cpus_does_not(routing, device):
    matrix = sample(3, 3, device=device)
    with routing("aten.mm"):
        with torch.autocast(device, torch.float16):
            assert (matrix @ matrix).dtype == torch.float16
        with torch.autocast("cpu", torch.bfloat16):
            assert (matrix @ matrix).dtype == torch.float32


@pytest.mark.parametrize(
    "compute",
    [
        lambda d: torch.ones(3, dtype=torch.int8, device=d) * 2,
        lambda d: torch.ones(3, dtype=torch.int8, device=d) * 2.5,
        lambda d: torch.tensor(0.01, dtype=torch.half, device=d) * 65536.0,
        lambda d: sample(3, device=d).half() % 0.3,
        lambda d: 1 / (torch.ones(2, device=d) * -0.0 * 0.0),
    ],
)
@pytest.mark.parametrize("routed", ["aten.cumsum", "aten.mul", "aten.remainder"])
def test_python_scalars_promote_as_usual(routing, device, compute, routed):
    with routing(routed, verify=False, strict=routed == "aten.cumsum"):
        assert_like_cpu(compute, device, exact=True)


RANDOM = {
    "aten.poisson": lambda d, **g: torch.poisson(torch.full((50,), 9.0, device=d), *g.values()),
    "aten.normal_": lambda d, **g: torch.empty(50, device=d).normal_(**g),
    "aten.rand": lambda d, **g: torch.rand(50, device=d, **g),
}


@pytest.mark.parametrize("op", RANDOM)
def test_random_ops_follow_the_devices_seed(routing, device, op):
    draw, cpu_stream = RANDOM[op], torch.get_rng_state()
    with routing(op) as guard:
        torch.mps.manual_seed(1)
        first, second = draw(device), draw(device)
        torch.mps.manual_seed(1)
        repeated = draw(device)
        own = [draw(device, generator=torch.Generator(device).manual_seed(seed)) for seed in (5, 5, 6)]
    assert sum(counts(guard, "cpu").values()) == 6
    assert first.tolist() == repeated.tolist() != second.tolist()
    assert own[0].tolist() == own[1].tolist() != own[2].tolist()
    assert torch.equal(torch.get_rng_state(), cpu_stream)


def test_a_random_op_without_a_generator_argument(routing, device):
    cpu_stream, masks = torch.get_rng_state(), []
    with routing("aten.native_dropout"):
        for seed in (1, 1, 2):
            torch.mps.manual_seed(seed)
            masks.append(torch.native_dropout(torch.ones(64, device=device), 0.5, True)[1].tolist())
    assert masks[0] == masks[1] != masks[2]
    assert torch.equal(torch.get_rng_state(), cpu_stream)


def test_mixed_devices_are_refused_as_on_the_device(routing, device):
    vector = sample(3, device=device)
    with routing("aten.add", "aten.add_", "aten.index"):
        for mistake in (lambda: vector + sample(3), lambda: torch.ones(()).add_(vector[0])):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        assert torch.equal((vector + torch.ones(())).cpu(), sample(3) + 1)
        assert torch.equal(vector[torch.tensor([2])].cpu(), sample(3)[2:])


def test_ctc_lengths_may_be_on_the_cpu(protect, device):
    def compute(device):
        scores, labels = sample(6, 1, 4, device=device).log_softmax(2), torch.tensor([[1, 2]], device=device)
        return F.ctc_loss(scores, labels, torch.tensor([6]), torch.tensor([2]))

    with protect():
        assert_like_cpu(compute, device)
        with torch.inference_mode():
            assert_like_cpu(compute, device)


def test_ctrl_c_during_write_back_leaves_nothing_half_written(routing, device, copying, monkeypatch):
    monkeypatch.setattr(raw_bytes, "CHUNK_BYTES", 1000)
    target, copy_bits, interruptions = torch.zeros(2000, device=device), raw_bytes.copy_bits, []

    def interrupted(to, source):
        if to.is_cpu or interruptions:
            return copy_bits(to, source)
        interruptions.append(copy_bits(to[:500], source[:500]))
        raise KeyboardInterrupt

    monkeypatch.setattr(raw_bytes, "copy_bits", interrupted)
    with routing("aten.add_") as guard:
        with pytest.raises(KeyboardInterrupt):
            target.add_(1)
        assert target.cpu().eq(1).all()
        assert target.add_(1).cpu().eq(2).all()
    assert counts(guard) == {"add_": 1}


def test_out_that_is_resized_to_a_layout_with_gaps(routing, device):
    def solve(device):
        return torch.linalg.lstsq(sample(4, 3, device=device), sample(4, 3, seed=1, device=device), driver="gels")[0]

    with routing("aten.linalg_lstsq.out"):
        assert_like_cpu(solve, device)
