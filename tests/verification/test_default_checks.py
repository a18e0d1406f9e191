"""With default options, a fault that no rule names ends in the CPU's answer, and a healthy device is left alone."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, sample

import dispatchguard
from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.verification import comparison, sampling


def in_place_at_an_offset(device):
    rows = sample(3, 8, device=device)
    rows[1].clamp_(-0.5, 0.5)
    return rows


def gradient(device):
    x = sample(4, 6, device=device).requires_grad_()
    return torch.autograd.grad(x.softmax(1), x, sample(4, 6, seed=1, device=device))


FAULTS = {
    "always": ("cumsum", "wrong", lambda d: sample(4, 5, device=d).cumsum(0), "cpu"),
    "NaN on the CPU too": ("log", "wrong", lambda d: sample(9, device=d).log(), "cpu"),
    "trusted op": ("tanh", "tail", lambda d: sample(8, device=d).tanh(), "cpu"),
    "strided": ("cumsum", "wrong if strided", lambda d: sample(4, 5, device=d).T.cumsum(0), "contiguous"),
    "in place": ("clamp", "wrong if offset", in_place_at_an_offset, "contiguous"),
    "backward": ("_softmax_backward_data", "wrong", gradient, "decompose"),
    "unknown words": ("cumsum", "complain", lambda d: sample(5, device=d).cumsum(0), "cpu"),
    "unknown words, in place": ("clamp", "complain", in_place_at_an_offset, "cpu"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(protect, device, breaks, no_live_tensors, caplog, name):
    op, how, compute, action = FAULTS[name]
    breaks(op, how=how)
    with pytest.raises((AssertionError, RuntimeError)):
        assert_like_cpu(compute, device)
    with protect() as guard:
        for _ in range(3):
            assert_like_cpu(compute, device)
    assert [(event.action, event.count) for event in guard.report.events] == [(action, 3)]
    (line,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert op in line
    assert "test_default_checks.py:" in line


def test_a_fault_of_half_precision_is_mended_in_float32(protect, device, breaks):
    breaks("cumsum", torch.half)
    with protect(strict=True) as guard:
        assert_like_cpu(lambda d: sample(9, dtype=torch.half, device=d).cumsum(0), device)
    assert counts(guard, "upcast") == {"cumsum": 1}


def test_strict_raises_where_only_the_cpu_can_mend(protect, device, breaks):
    breaks("cumsum")
    with protect(strict=True), pytest.raises(dispatchguard.GuardError, match="strict"):
        sample(4, device=device).cumsum(0)


@pytest.mark.parametrize("how", ["option", "variable"])
def test_checking_can_be_turned_off(protect, device, breaks, monkeypatch, how):
    breaks("cumsum")
    monkeypatch.setenv("DISPATCHGUARD_VERIFY", " Off" if how == "variable" else "")
    with protect(verify=False if how == "option" else None):
        assert not sample(4, device=device).cumsum(0).any()


LARGE = {
    "mm": lambda d: sample(3000, 300, device=d) @ sample(300, 2000, device=d),
    "bmm": lambda d: torch.bmm(sample(40, 200, 100, device=d), sample(40, 100, 300, device=d)),
    "convolution": lambda d: F.conv2d(sample(24, 8, 100, 100, device=d), sample(8, 8, 1, 1, device=d)),
    "convolution of one image": lambda d: F.conv2d(
        sample(1, 9, 500, 500, device=d), sample(1, 9, 3, 3, device=d), None, 2, 1
    ),
    "convolution transposed": lambda d: F.conv_transpose2d(
        sample(1, 24, 300, 301, device=d), sample(24, 2, 4, 3, device=d), None, (3, 2), (1, 0), (2, 1)
    ),
    "convolution grouped": lambda d: F.conv2d(
        sample(1, 64, 90, 400, device=d), sample(32, 4, 3, 3, device=d), groups=16
    ),
    "native_group_norm": lambda d: F.group_norm(sample(1, 256, 80, 80, device=d), 64, sample(256, device=d)),
    "addr": lambda d: torch.addr(*(sample(2000, seed=seed, device=d) for seed in range(3))),
    "index": lambda d: sample(3000, 1000, device=d)[torch.arange(2900).flip(0).to(d)],
    "native_layer_norm": lambda d: F.layer_norm(sample(4000, 600, device=d), [600]),
    "_softmax": lambda d: sample(4000, 600, device=d).softmax(1),
    "mul": lambda d: sample(3_000_000, device=d).mul_(2),
}


@pytest.mark.parametrize("op", LARGE)
def test_a_large_call_is_checked_by_slices_up_to_its_far_end(protect, device, breaks, monkeypatch, forget, op):
    if op == "native_group_norm" and torch.__version__ < "2.13":
        pytest.skip("it is a composite")
    sizes = []
    monkeypatch.setattr(comparison, "transfer_for", lambda c: sizes.append(sampling.elements(c, [])) or transfer_for(c))
    with protect() as guard:
        LARGE[op](device)
    assert 0 < max(sizes) <= 2 * sampling.WHOLE_ELEMENTS
    assert not guard.report.events
    forget()
    breaks(op.split()[0], how="tail")
    with protect() as guard:
        torch.testing.assert_close(LARGE[op](device).cpu(), LARGE[op]("cpu"), rtol=1e-4, atol=1e-3)
    assert {event.rule for event in guard.report.events} == {"verify"}


def attention(device, heads, key_heads, rows, keys, **options):
    query, key = sample(1, heads, rows, 64, device=device), sample(1, key_heads, keys, 64, seed=1, device=device)
    return F.scaled_dot_product_attention(query, key, key.flip(-1), **options)


WITH_LARGE_SLICES = {
    "upsample_bilinear2d": lambda d: F.interpolate(sample(1, 3, 700, 700, device=d), scale_factor=2, mode="bilinear"),
    "_scaled_dot_product_attention_math_for_mps causal": lambda d: attention(d, 1, 1, 4500, 4500, is_causal=True),
    "_scaled_dot_product_attention_math_for_mps grouped": lambda d: attention(d, 8, 4, 4, 8192, enable_gqa=True),
}


@pytest.mark.parametrize("name", WITH_LARGE_SLICES)
def test_a_large_plane_or_head_is_checked_too(protect, stand_in, device, breaks, forget, name):
    with protect() as guard:
        WITH_LARGE_SLICES[name](device)
    assert not guard.report.events
    forget()
    breaks(name.split()[0], how="tail")
    with protect():
        result = WITH_LARGE_SLICES[name](device)
    torch.testing.assert_close(result.cpu(), WITH_LARGE_SLICES[name]("cpu"), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_a_transposed_convolution_are_the_cpus(monkeypatch, seed):
    monkeypatch.setattr(sampling, "TARGET_ELEMENTS", 100)
    draw = random.Random(seed).randint
    stride, dilation, image, weight = draw(1, 4), draw(1, 3), sample(1, 1, 90), sample(1, 1, draw(1, 5))
    arguments = image, weight, None, [stride], [draw(0, 3)], [dilation], True, [draw(0, stride - 1)], 1
    call = Call(find_operator("aten.convolution"), arguments, {})
    far, near = sampling.slices_of(sampling.Slice(call, call, [call.run()]))
    for part in far, near:
        assert 0 < part.results[0].numel() < 100
        torch.testing.assert_close(part.results[0], part.before.run())


def test_checking_is_invisible(protect, device):
    def observe():
        torch.manual_seed(3)
        x = sample(6, 5, device=device).T
        x.mul_(2).add_(torch.rand_like(x))
        y = F.dropout(x, 0.5).sort(0).values
        return x._version, y.stride(), y.tolist(), torch.rand(2).tolist(), torch.rand(2, device=device).tolist()

    with protect(verify=False):
        unchecked = observe()
    with protect() as guard:
        assert observe() == unchecked
    assert not guard.report.events


def test_a_check_that_fails_does_not_stop_the_call(protect, device, monkeypatch):
    sabotage = mock.Mock(side_effect=MemoryError)
    monkeypatch.setattr(HostTransfer, "to_host", sabotage)
    with protect() as guard:
        assert_like_cpu(lambda d: sample(4, device=d).cumsum(0), device)
    assert sabotage.called
    assert not guard.report.events
    assert guard.report.evidence[:2] == (0, 1)


@pytest.mark.parametrize(
    "message", ["MPS backend out of memory", "Invalid buffer size: 40 GiB", torch.AcceleratorError]
)
def test_errors_that_are_never_retried(protect, device, message):
    from dispatchguard.intercept.refusals import as_refusal
    from dispatchguard.policy.ops.call import Call
    from dispatchguard.policy.ops.names import Catalogue

    call = Call(Catalogue().find("aten.cumsum.default")[0], (sample(2, device=device), 0), {})
    with protect() as guard:
        policy = guard.engine().policy
    assert as_refusal(policy, call, RuntimeError("Words of its own."))
    assert not as_refusal(policy, call, RuntimeError(message) if isinstance(message, str) else message("index"))


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"verify": False}])
def test_a_mistake_in_place_gets_the_cpus_error(protect, device, options):
    with protect(**options), pytest.raises(RuntimeError, match="must match") as raised:
        sample(3, device=device).index_add_(0, torch.tensor([0], device=device), sample(1, 2, device=device))
    assert not isinstance(raised.value, dispatchguard.GuardError)
