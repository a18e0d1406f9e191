"""The simulator is permanent and needs the name `mps` to be free, so its cases run in child processes."""

import sys
from pathlib import Path

import pytest
from support import run, run_python

from dispatchguard import GuardError
from dispatchguard.simulator import releases
from dispatchguard.simulator.mac import INSTALLED_TORCH, Mac, describe_mac

CASES = Path(__file__).with_name("simulator_cases")
CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the real device")


def python(*arguments, **options):
    """Runs Python with no device but what the options ask for, and returns its output."""
    child = run(sys.executable, *arguments, STANDIN_MPS="", PYTEST_ADDOPTS="", **options)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


@pytest.mark.parametrize(
    ("mac", "cases"), [("worst-case", "device mac_code sparse"), ("torch=2.13", "prediction mac_code sparse")]
)
def test_cases(mac, cases):
    files = [CASES / f"cases_{name}.py" for name in cases.split()]
    pytest_options = ["-q", "-p", "no:cacheprovider", f"--confcutdir={CASES}"]
    python("-m", "pytest", *pytest_options, *files, DISPATCHGUARD_SIMULATE=mac, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)


def test_installing_late():
    python(CASES / "install_late.py")


def test_another_release_with_torchs_fallback():
    python(CASES / "old_mac.py", DISPATCHGUARD_SIMULATE="torch=2.10, macOS=14.4", PYTORCH_ENABLE_MPS_FALLBACK="false")


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        (" Yes\r", {}, Mac()),
        ("Worst_Case", {}, Mac(worst_case=True, macos=(15, 0))),
        ("worst-case", {"worst_case": False}, Mac()),
        ("torch=2.12.1+cpu, MACOS = 26,chip=m3max", {}, Mac(torch=(2, 12), macos=(26, 0), chip="M3 Max")),
        ("torch=2.12,chip=M1", {"torch": "2.15.0.dev20260901"}, Mac(torch=(2, 15), chip="M1")),
    ],
)
def test_arguments_and_the_variable_describe_a_mac(monkeypatch, value, options, expected):
    monkeypatch.setenv("DISPATCHGUARD_SIMULATE", value)
    assert describe_mac(options) == expected
    monkeypatch.setenv("DISPATCHGUARD_SIMULATE", str(expected))  # as a child process gets it
    assert describe_mac({}) == expected


@pytest.mark.parametrize("value", ["strict", "torch=", "python=3.12", "chip=Intel"])
def test_a_bad_variable_is_refused(monkeypatch, value):
    monkeypatch.setenv("DISPATCHGUARD_SIMULATE", value)
    with pytest.raises(GuardError):
        describe_mac({})


def test_a_bad_variable_stops_the_program_with_one_message():
    child = run_python("import torch; print('ran')", DISPATCHGUARD_SIMULATE="wrost-case", STANDIN_MPS="")
    assert (child.returncode, child.stdout, child.stderr.count("\n")) == (1, "", 1)
    assert "DISPATCHGUARD_SIMULATE='wrost-case' is not understood" in child.stderr


def test_a_release_with_no_record_gets_the_nearest():
    newest = releases.recorded()[-1]
    with pytest.warns(UserWarning, match="no record of torch 2.99"):
        assert releases.nearest((2, 99)) == releases.load(newest)


def test_the_variable_serves_an_unedited_suite_under_xdist(tmp_path):
    (tmp_path / "test_it.py").write_text(
        """
import subprocess, sys, pytest, torch
AT_COLLECTION = torch.ones(2, device=torch.device("mps"))
def test_unguarded():
    assert AT_COLLECTION.sum().item() == 2
    with pytest.raises(TypeError, match="float64"):
        AT_COLLECTION.double()
def test_child():
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device='mps')"], check=True)
"""
    )
    assert "2 passed" in python("-m", "pytest", "-n", 1, cwd=tmp_path, DISPATCHGUARD_SIMULATE=1)


def test_the_variable_with_the_guard_and_torchs_own_start_up_hook_switched_off():
    code = f"""
import site; site.addsitedir({str(CHECKOUT)!r})
import torch; print(torch.ones(1, device="mps").item())
import os; os.environ["DISPATCHGUARD"] = "1"
import subprocess, sys
subprocess.run([sys.executable, "-c", "import torch; print(torch.ones(1, device='mps').double().item())"])
"""
    assert python("-c", code, DISPATCHGUARD_SIMULATE=1, TORCH_DEVICE_BACKEND_AUTOLOAD=0) == "1.0\n1.0\n"


@pytest.mark.slow
def test_it_predicts_upstreams_record():
    if INSTALLED_TORCH not in releases.recorded():
        pytest.skip("run tools/simulator_data.py for this torch release")
    assert "recall" in python(CHECKOUT / "tools" / "simulator_score.py")
