"""What one run leaves for the next."""

import json
import os
import signal
import tomllib

import pytest
import torch
from support import assert_like_cpu, counts, run_on_device, sample

import dispatchguard
from dispatchguard.verification import findings, line_file
from dispatchguard.verification.findings import Finding, Findings


def cumsum(device):
    return sample(4, device=device).cumsum(0)


def test_a_second_run_checks_nothing_and_knows_the_fault(protect, device, breaks, next_run, own_cache):
    def compute(device):
        x = torch.full((3, 3), 1234.5).to(device)
        return x.cumsum(0), x @ x

    breaks("cumsum")
    for checks in (2, 1):  # the fault is tried again
        next_run()
        with protect() as guard:
            assert_like_cpu(compute, device)
        assert guard.report.evidence[:3] == (2, 0, checks)
        assert counts(guard) == {"cumsum": 1}
    assert "2 kinds of call compared with the CPU" in str(guard.report)
    assert not any("1234" in path.read_text() for path in own_cache.glob("*/*.jsonl"))


def test_a_fault_that_has_gone_is_lifted(protect, device, breaks, next_run):
    for how, events in (("wrong", 1), ("wrong", 1), ("", 0), ("", 0)):
        next_run()
        breaks("cumsum", how=how)
        with protect() as guard:
            assert_like_cpu(cumsum, device)
        assert len(guard.report.events) == events
    assert guard.report.evidence.checks == 0


@pytest.mark.parametrize("options", [{"ignore": ["verify"]}, {"verify": False}])
def test_a_run_without_checks_clears_nothing(protect, device, breaks, next_run, options):
    breaks("cumsum")
    with protect(**options):
        assert not cumsum(device).cpu().any()
    for _ in range(2):
        with protect():
            assert_like_cpu(cumsum, device)
        next_run()


def test_an_op_that_hooks_mended_inside_is_not_healthy_for_the_mode(
    hooks, stand_in, device, breaks, rule_file, next_run
):
    def power(device):
        return 2.0 ** sample(5, device=device)

    breaks("pow")
    for protect in (hooks, dispatchguard.guard):
        next_run()
        with protect():
            assert_like_cpu(power, device)


def test_rules_are_saved_from_every_guard_of_a_run(ledger, tmp_path):
    code = f"""
        for op in ("cumsum", "cumprod"):
            __import__("importlib").import_module("{ledger.__name__}").break_op(op, torch.float32, "wrong")
            with dispatchguard.guard(verify=True):
                getattr(torch.ones(3).to("mps"), op)(0)
    """
    run_on_device(code, DISPATCHGUARD_REPORT=(path := tmp_path / "found.toml"), DISPATCHGUARD_CACHE="off")
    assert [rule["ops"] for rule in tomllib.loads(path.read_text())["rule"]] == [["aten.cumprod"], ["aten.cumsum"]]


@pytest.mark.parametrize("damage", ["torn", "foreign", "a file", "a folder"])
def test_a_damaged_cache_stops_nothing(protect, device, breaks, next_run, own_cache, damage):
    with protect() as guard:
        folder = findings.folder_for(guard.engine().policy.target)
    if damage == "a file":
        own_cache.parent.mkdir(exist_ok=True)
        own_cache.write_text("mine")
    elif damage == "a folder":
        (folder / findings.FAULTS).mkdir(parents=True)
    else:
        (folder / "running").mkdir(parents=True)
        foreign = json.dumps({"op": "aten::cumsum", "signature": 1, "action": "exec"}).encode() + b"\n[]\n\xff\x00"
        for path in (folder / findings.FAULTS, folder / findings.PASSES, folder / "running" / "old.note"):
            path.write_bytes(b'{"op": "aten::cum' if damage == "torn" else foreign)
    breaks("cumsum")
    for _ in range(2):
        next_run()
        with protect():
            assert_like_cpu(cumsum, device)


def test_a_full_cache_drops_old_healthy_entries_first(tmp_path, monkeypatch):
    monkeypatch.setattr(line_file, "MAX_BYTES", 4000)
    kept = Findings(tmp_path)
    kept.add(Finding("aten::cumsum", "fault", "wrong"))
    for at in range(500):
        kept.add(Finding("aten::mm", f"class {at}", "healthy", f"shape {at}"))
        kept.add(Finding("aten::mm", "passing", "lifted" if at % 2 else "wrong"))
    later = Findings(tmp_path)
    assert list(later.faults) == ["fault"]
    assert later.settled("shape 499")
    assert not later.settled("shape 0")
    assert all(path.stat().st_size <= 4000 for path in tmp_path.glob("*.jsonl"))


def test_the_simulator_keeps_nothing_unasked_and_never_shares_a_folder(monkeypatch, tmp_path):
    from dispatchguard.policy.target import Target

    real = Target("mps", frozenset({"mps"}), "MPS", macos="15.0", chip="Apple M2")
    simulated = real._replace(dispatch_key="PrivateUse1")
    monkeypatch.delenv("DISPATCHGUARD_CACHE")
    assert findings.folder_for(simulated) is None
    monkeypatch.setenv("DISPATCHGUARD_CACHE", str(tmp_path))
    others = [simulated, real._replace(macos="26.0"), real._replace(chip="Apple M3"), real._replace(torch="2.14.0")]
    assert len(set(map(findings.folder_for, [real, *others]))) == 5


def test_a_finding_about_a_librarys_op_ends_with_its_version(protect, device, tmp_path, monkeypatch, next_run):
    import sys
    import types

    from dispatchguard.backend import BACKENDS

    (pack := tmp_path / "pure.toml").write_text('pure = ["versioned.twice"]')
    factor = [2]
    with torch.library._scoped_library("versioned", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        library.impl("twice", lambda x: x * factor[0], BACKENDS["mps"].dispatch_key)
        for version, factor[0], is_mended in (("1.0", 2, False), ("1.1", 7, True), ("1.2", 2, False)):
            next_run()
            monkeypatch.setitem(sys.modules, "versioned", types.SimpleNamespace(__version__=version))
            with protect(rules=[pack]) as guard:
                assert_like_cpu(lambda d: torch.ops.versioned.twice(sample(3, device=d)), device)
            assert bool(guard.report.events) is is_mended


ENDING = """
    import os, signal
    from dispatchguard.backend import BACKENDS
    from dispatchguard.verification import budget

    def topk(x, k, *rest):
        if {when}:
            {ending}
        return tuple(each.to("mps") for each in x.cpu().topk(k, *rest))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have switched it off
    budget.FIRST_SECONDS = {seconds}
    library = torch.library.Library("aten", "IMPL")
    library.impl("topk", topk, BACKENDS["mps"].dispatch_key)
    with dispatchguard.guard() as guard:
        lengths = [len(torch.arange(200.0).to("mps").topk(k).values) for k in {ks}]
    print(lengths, {{e.rule for e in guard.report.events}})
"""


def ending(ending="pass", when="True", ks=(2,), seconds=3):
    return run_on_device(ENDING.format(ending=ending, when=when, ks=ks, seconds=seconds))


@pytest.mark.parametrize(
    ("how", "later_runs"),
    [
        ("os.abort()", ["{'aborted'}", "{'aborted'}"]),
        ("signal.raise_signal(signal.SIGTRAP)", ["{'aborted'}", "{'aborted'}"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["{'aborted'}", "set()"]),
        ("signal.raise_signal(signal.SIGINT)", ["set()"]),
    ],
)
def test_an_abort_happens_once_and_a_kill_is_forgiven(how, later_runs):
    assert ending(how).returncode
    for at, rules in enumerate(later_runs):
        child = ending()
        assert child.stdout == f"[2] {rules}\n", child.stderr
        assert ("ended inside aten.topk, at <string>:" in child.stderr) is (at == 0 and rules != "set()")


def test_an_abort_after_healthy_calls_spares_larger_calls_too():
    runs = [ending("os.abort()", "k > 16", ks=(2, 20, 100)) for _ in range(2)]
    assert [run.stdout for run in runs] == ["", "[2, 20, 100] {'aborted'}\n"]


def test_after_an_abort_in_an_unchecked_call_every_shape_is_checked():
    runs = [ending("os.abort()", "k == 47", ks=(41, 43, 45, 47), seconds=0) for _ in range(3)]
    assert "checks every new shape" in runs[1].stderr
    assert [run.stdout for run in runs] == ["", "", "[41, 43, 45, 47] {'aborted'}\n"]


def test_a_process_that_is_still_running_is_no_finding(tmp_path):
    entered, enter = os.pipe()
    if (pid := os.fork()) == 0:
        with (kept := Findings(tmp_path)).recording(Finding("aten::cumsum", "0", "aborts")):
            os.write(enter, b".")
            signal.pause()
        del kept
    os.read(entered, 1)
    assert not Findings(tmp_path).faulty_ops
    os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)
    assert Findings(tmp_path).faulty_ops == {"aten::cumsum"}


def test_the_command_shows_saves_and_clears(protect, device, breaks, ledger, own_cache, tmp_path, capsys):
    from dispatchguard.cli import main

    breaks("cumsum", how="wrong if strided")
    with protect():
        sample(3, 4, device=device).cumsum(0), sample(3, 4, device=device).T.cumsum(0)
        torch.nn.functional.logsigmoid(sample(3, device=device).requires_grad_()).sum().backward()
    (own_cache / "mine-0123456789abcdef").mkdir()
    (own_cache / "mine-0123456789abcdef" / "mine.txt").write_text("mine")
    saved = tmp_path / "found.toml"
    assert main(["cache"]) == main(["cache", "--save", str(saved)]) == 0
    shown = capsys.readouterr().out
    assert "aten.cumsum | wrong | contiguous" in shown
    assert "aten.log_sigmoid_backward | 1     | it reads what the device saved" in shown
    (rule,) = tomllib.loads(saved.read_text())["rule"]
    assert (rule["ops"], rule["operand"]) == (["aten.cumsum"], {"contiguous": False})

    program = "\n".join(line[2:] for line in saved.read_text().partition("reproduce it:\n")[2].splitlines())
    with pytest.raises(AssertionError, match="not close"):
        exec(program, {})
    breaks("cumsum", how="")
    exec(program, {})
    assert main(["cache", "--clear"]) == 0
    assert [path.name for path in own_cache.iterdir()] == ["mine-0123456789abcdef"]
