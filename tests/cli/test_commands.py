"""`dispatchguard run`, `rules`, `explain` and `doctor`."""

import sys
from pathlib import Path

import pytest
import torch
from support import run_command, run_python

from dispatchguard.cli import main
from dispatchguard.settings import Settings

PROGRAM = """
import sys, torch
print(sys.argv[1:], __name__, torch.ones(0, device="mps").sum().item())
sys.exit(3)
"""


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_run_keeps_arguments_and_exit_code(tmp_path, how):
    (tmp_path / "program.py").write_text(PROGRAM)
    child = run_command("run", "--simulate", *how, "--strict", "-m", "a b", "--", "-h", cwd=tmp_path)
    assert (child.returncode, child.stdout) == (3, "['--strict', '-m', 'a b', '--', '-h'] __main__ 0.0\n"), child.stderr
    assert "program.py:3" in child.stderr


def test_run_shows_the_programs_own_error_and_the_report(tmp_path):
    (tmp_path / "program.py").write_text("import torch\ntorch.special.log_ndtr(torch.eye(2, device='mps'))")
    child = run_command("run", "--simulate", "--strict", tmp_path / "program.py")
    assert child.returncode == 1
    for part in ('program.py", line 2', "GuardError", "1 intervention"):
        assert part in child.stderr


def test_the_example_shows_all_three_guards():
    child = run_command("run", "--simulate", Path(__file__).parents[2] / "examples" / "three_guards.py")
    assert child.returncode == 0, child.stderr
    for rule in ("| empty", "mps-dimension-limit", "mps-float64"):
        assert rule in child.stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run"], "name a script"),
        (["run", "gone.py"], "there is no file gone.py"),
        (["run", "-m", "no_such_module"], "there is no module"),
        (["explain", "aten.summ"], "did you mean 'aten.sum'"),
        (["explain", "sum", "--dtype", "float17"], "did you mean"),
        (["explain", "sum", "--shape", "big"], "describes no tensor"),
        (["explain", "sum", "--arg=keepdin=true"], "did you mean 'keepdim'"),
        (["rules", "--torch", "latest"], "'latest' is no version of torch"),
        (["explain", "sum", "--macos", "sonoma"], "'sonoma' is no version of macos"),
        (["rules", "--chip", "i7"], "'i7' is no Apple chip"),
        (["rules", "--device", "cuda", "--chip", "M1"], "need the mps device"),
        (["run", "--torch", "2.12", "-m", "json"], "add --simulate"),
        (["run", "--float64", "half", "-m", "json"], "'half'"),
        (["rules", "--device", "tpu"], "cannot guard device 'tpu'"),
    ],
)
def test_a_mistake_gets_one_line(device, capsys, monkeypatch, arguments, expected):
    monkeypatch.syspath_prepend("")
    assert main(arguments) == 2
    assert expected in capsys.readouterr().err.splitlines()[-1]


def test_help_does_not_import_torch():
    code = (
        "import sys\nfrom dispatchguard.cli import main\ntry: main(['--help'])\nfinally: print('torch' in sys.modules)"
    )
    assert run_python(code, DISPATCHGUARD_SIMULATE="").stdout.endswith("False\n")


def test_rules_lists_what_is_active(device, capsys, rule_file):
    old = rule_file('ops = ["sin"]', 'action = "cpu"', 'torch = "<2"', id="[red]old")
    main(["rules", "--rules", str(old), "--ignore", "mps-rank-limit"])
    active = capsys.readouterr().out
    main(["rules", "--rules", str(old), "--ignore", "mps-rank-limit", "--all"])
    everything = capsys.readouterr().out
    assert "mps-dimension-limit" in active
    for text in ("[red]old (not here)", "mps-rank-limit (ignored)"):
        assert text in everything
        assert text.split()[0] not in active


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("aten.special_log_ndtr", "runs on the CPU [missing-kernel]"),
        ("mm --dtype torch.float64", "runs on the CPU [mps-float64]"),
        ("mm", "runs on the device"),
        ("bitwise_not --dtype int32 --shape 0", "without a device job [empty]"),
        ("ones --shape 2147483650", "raises OversizeError [mps-dimension-limit]"),
        ("matmul", "aten.mm"),
        ("neg", "is trusted"),
        ("argmax --dtype bfloat16 --rules mps-no-bfloat16 --arg keepdim=True", "stays on the device, by upcast"),
    ],
)
def test_explain(device, capsys, arguments, expected):
    assert main(["explain", *arguments.split()]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "option", "inside", "outside"),
    [
        ('torch = "<2.11"', "--torch", "v2.10.0", "2.11"),
        ('macos = "<15"', "--macos", " 14.4", "26"),
        ('chips = ["M1"]', "--chip", "apple m1 max", "M3"),
    ],
)
def test_commands_answer_for_another_machine(device, capsys, rule_file, tmp_path, line, option, inside, outside):
    class Sine(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    program = tmp_path / "sine.pt2"
    torch.export.save(torch.export.export(Sine(), (torch.ones(2),)), program)
    rules = ["--rules", str(rule_file('ops = ["sin"]', 'action = "cpu"', line))]
    for command in (["rules"], ["explain", "sin"], ["audit", str(program), "--target", "executorch-metal"]):
        for value in (inside, outside):
            assert main([*command, *rules, option, value]) in (0, 1)
            assert ("test-rule" in capsys.readouterr().out) == (value == inside), (command, value)


@pytest.mark.parametrize(
    ("op", "release", "expected"),
    [
        ("linalg_qr", "2.10", "[missing-kernel]"),
        ("linalg_qr", "2.13", "runs on the device"),
        ("_linalg_svd", "2.13", "[missing-kernel]"),
        ("_linalg_svd", "2.14.1", "runs on the device"),
        ("linalg_qr", "2.4", "Which kernels torch 2.4 lacks is not known"),
    ],
)
def test_explain_knows_the_missing_kernels_of_other_releases(device, capsys, op, release, expected):
    assert main(["explain", op, "--torch", release]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the real device")
def test_run_hands_the_simulator_and_the_guard_to_child_processes(tmp_path):
    (tmp_path / "parent.py").write_text("import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'])")
    (tmp_path / "child.py").write_text(
        "import torch\nprint(torch.backends.mps.get_name(), torch.ones(1, device='mps').double().item())"
    )
    options = ["--simulate", "--device", "mps:0", "--chip", "m1"]
    child = run_command("run", *options, "parent.py", cwd=tmp_path, STANDIN_MPS="")
    assert child.stdout == "Apple M1 (simulated) 1.0\n", child.stderr


def test_run_allows_what_it_is_told_to(tmp_path):
    (tmp_path / "program.py").write_text(
        "import torch\nx = torch.ones(1, device='mps')\ntorch.special.log_ndtr(x)\n"
        "print('allowed')\ntorch.special.ndtri(x)"
    )
    options = ["--simulate", "--strict", "--no-verify", "--allow", "special_log_ndtr"]
    child = run_command("run", *options, tmp_path / "program.py")
    assert (child.returncode, child.stdout, "GuardError" in child.stderr) == (1, "allowed\n", True), child.stderr


def test_run_hands_its_options_to_child_processes(tmp_path):
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'from dispatchguard import settings; print(settings.resolve())'])"
    )
    options = ["--simulate", "--strict", "--no-verify", "--allow", "take", "--float64", "Float32"]
    child = run_command("run", *options, tmp_path / "parent.py")
    assert child.stdout == f"{Settings(strict=True, verify=False, allow=('take',), float64='float32')}\n", child.stderr


def test_doctor():
    child = run_command("doctor", DISPATCHGUARD="yes", DISPATCHGUARD_SIMULATE="1")
    assert child.returncode == 0, child.stdout + child.stderr
    cells = dict(map(str.strip, line.split("|")) for line in child.stdout.splitlines() if "|" in line)
    assert (cells["DISPATCHGUARD"], cells["pytest plugin"], cells["enable(): float64"]) == ("on", "registered", "ok")
