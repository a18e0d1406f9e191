"""With default options, a fault that no rule names ends in the CPU's answer, and a healthy device is left alone."""

import json
import os
import random
import signal
import tomllib

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample

import dispatchguard
from dispatchguard._torch.operators import find_operator
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.remedies.cpu.transfer import HostTransfer
from dispatchguard.verification import comparison, findings, sampling


def checks(caplog):
    lines = [record.getMessage() for record in caplog.records if "checking" in record.getMessage()]
    caplog.clear()
    return lines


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
    "backward": ("_softmax_backward_data", "wrong", gradient, "cpu"),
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
def test_a_large_call_is_checked_by_slices_up_to_its_far_end(protect, device, breaks, monkeypatch, op):
    if op == "native_group_norm" and torch.__version__ < "2.13":
        pytest.skip("it is a composite")
    sizes = []
    monkeypatch.setattr(comparison, "transfer_for", lambda c: sizes.append(sampling.elements(c, [])) or transfer_for(c))
    with protect() as guard:
        LARGE[op](device)
    assert 0 < max(sizes) <= 2 * sampling.TARGET_ELEMENTS
    assert not guard.report.events
    breaks(op.split()[0], how="tail")
    with protect() as guard:
        torch.testing.assert_close(LARGE[op](device).cpu(), LARGE[op]("cpu"), rtol=1e-4, atol=1e-3)
    assert [event.rule for event in guard.report.events] == ["verify"]


def attention(device, heads, key_heads, rows, keys, **options):
    query, key = sample(1, heads, rows, 64, device=device), sample(1, key_heads, keys, 64, seed=1, device=device)
    return F.scaled_dot_product_attention(query, key, key.flip(-1), **options)


WITH_LARGE_SLICES = {
    "upsample_bilinear2d": lambda d: F.interpolate(sample(1, 3, 700, 700, device=d), scale_factor=2, mode="bilinear"),
    "_scaled_dot_product_attention_math_for_mps causal": lambda d: attention(d, 1, 1, 4500, 4500, is_causal=True),
    "_scaled_dot_product_attention_math_for_mps grouped": lambda d: attention(d, 8, 4, 4, 8192, enable_gqa=True),
}


@pytest.mark.parametrize("name", WITH_LARGE_SLICES)
def test_a_large_plane_or_head_is_checked_too(protect, stand_in, device, breaks, name):
    with protect() as guard:
        WITH_LARGE_SLICES[name](device)
    assert not guard.report.events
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
    monkeypatch.setattr(HostTransfer, "to_host", torch.empty)  # it raises TypeError
    with protect() as guard:
        assert_like_cpu(lambda d: sample(4, device=d).cumsum(0), device)
    assert not guard.report.events


def test_a_growing_cache_soon_stops_making_signatures(protect, device, caplog):
    cache, step = sample(1, 2, 100, 8, device=device), sample(1, 2, 1, 8, device=device)
    with protect(), caplog.at_level("DEBUG", "dispatchguard"):
        for _ in range(800):
            cache = torch.cat([cache, step], 2)
            step @ cache.mT
    assert 2 <= len(checks(caplog)) <= 8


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


@pytest.fixture
def next_run(tmp_path, monkeypatch):
    """Each call starts as a new process would, with the same folder."""
    monkeypatch.setenv("DISPATCHGUARD_CACHE", str(tmp_path / "cache"))
    yield findings._shared.cache_clear
    findings._shared.cache_clear()


def test_a_second_run_checks_nothing_and_knows_the_fault(protect, device, breaks, next_run, caplog, tmp_path):
    def compute(device):
        x = torch.full((3, 3), 1234.5).to(device)
        return x.cumsum(0), x @ x

    breaks("cumsum")
    for is_first in (True, False):
        next_run()
        with protect() as guard, caplog.at_level("DEBUG", "dispatchguard"):
            assert_like_cpu(compute, device)
        assert bool(checks(caplog)) is is_first
        assert counts(guard) == {"cumsum": 1}
    (stored,) = tmp_path.glob("cache/*/*.jsonl")
    assert "1234" not in stored.read_text()


@pytest.mark.parametrize("damage", ["torn", "foreign", "a file", "a folder"])
def test_a_damaged_cache_stops_nothing(protect, device, breaks, next_run, tmp_path, damage):
    with protect() as guard:
        folder = findings.folder_for(guard.engine().policy.target)
    if damage == "a file":
        (tmp_path / "cache").write_text("mine")
    elif damage == "a folder":
        (folder / findings.FAULTS).mkdir(parents=True)
    else:
        (folder / "running").mkdir(parents=True)
        foreign = json.dumps({"op": "aten::cumsum", "signature": 1, "action": "exec"}).encode() + b"\n[]\n\xff\x00"
        for path in (folder / findings.FAULTS, folder / "running" / "old.note"):
            path.write_bytes(b'{"op": "aten::cum' if damage == "torn" else foreign)
    breaks("cumsum")
    for _ in range(2):
        next_run()
        with protect():
            assert_like_cpu(lambda d: sample(4, device=d).cumsum(0), device)


def test_the_simulator_keeps_nothing_unasked_and_never_shares_a_folder(monkeypatch, tmp_path):
    from dispatchguard.policy.target import Target

    real = Target("mps", frozenset({"mps"}), "MPS", macos="15.0", chip="Apple M2")
    simulated = real._replace(dispatch_key="PrivateUse1")
    monkeypatch.delenv("DISPATCHGUARD_CACHE")
    assert findings.folder_for(simulated) is None
    monkeypatch.setenv("DISPATCHGUARD_CACHE", str(tmp_path))
    others = [simulated, real._replace(macos="26.0"), real._replace(chip="Apple M3"), real._replace(torch="2.14.0")]
    assert len(set(map(findings.folder_for, [real, *others]))) == 5


ENDING = """
    import os, signal
    from dispatchguard.backend import BACKENDS
    library = torch.library.Library("ending", "DEF")
    library.define("op(Tensor x) -> Tensor")
    library.impl("op", lambda x: x + 1, "CPU")
    library.impl("op", lambda x: ({}, x + 1)[1], BACKENDS["mps"].dispatch_key)
    with dispatchguard.guard() as guard:
        print(torch.ops.ending.op(torch.ones(1, device="mps")).item(), [event.rule for event in guard.report.events])
"""


@pytest.mark.parametrize(
    ("ending", "later_runs"),
    [
        ("os.abort()", ["['aborted']", "['aborted']"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["['aborted']", "[]"]),
        ("signal.raise_signal(signal.SIGINT)", ["[]"]),
    ],
)
def test_an_abort_happens_once_and_a_kill_is_forgiven(tmp_path, ending, later_runs):
    assert run_on_device(ENDING.format(ending), DISPATCHGUARD_CACHE=tmp_path).returncode
    for at, rules in enumerate(later_runs):
        child = run_on_device(ENDING.format(None), DISPATCHGUARD_CACHE=tmp_path)
        assert child.stdout == f"2.0 {rules}\n", child.stderr
        assert ("ended inside ending.op, at <string>:" in child.stderr) is (at == 0 and rules != "[]")


def test_a_process_that_is_still_running_is_no_finding(tmp_path):
    finding = findings.Finding("aten::cumsum", "0")
    entered, enter = os.pipe()
    if (pid := os.fork()) == 0:
        with findings.MachineCache(tmp_path).noting(finding):
            os.write(enter, b".")
            signal.pause()
    os.read(entered, 1)
    assert not findings.MachineCache(tmp_path).faulty_ops
    os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
    assert findings.MachineCache(tmp_path).faulty_ops == {"aten::cumsum"}


def test_the_command_shows_saves_and_clears(protect, device, breaks, ledger, next_run, tmp_path, capsys):
    from dispatchguard.cli import main

    breaks("cumsum", how="wrong if strided")
    with protect():
        sample(3, 4, device=device).cumsum(0), sample(3, 4, device=device).T.cumsum(0)
    (tmp_path / "cache" / "mine.txt").write_text("mine")
    saved = tmp_path / "found.toml"
    assert main(["cache"]) == main(["cache", "--save", str(saved)]) == 0
    assert "aten.cumsum | wrong | contiguous" in capsys.readouterr().out
    (rule,) = tomllib.loads(saved.read_text())["rule"]
    assert (rule["ops"], rule["operand"]) == (["aten.cumsum"], {"contiguous": False})

    program = "\n".join(line[2:] for line in saved.read_text().partition("reproduce it:\n")[2].splitlines())
    with pytest.raises(AssertionError, match="not close"):
        exec(program, {})
    breaks("cumsum", how="")
    exec(program, {})
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine.txt"]
