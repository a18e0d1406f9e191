"""The simulator is permanent and needs the name `mps` to be free, so its cases run in child processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("simulator_cases")

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the real device")


def run_python(*arguments: str) -> None:
    # Without autoloading, no other device and no guard gets into the child.
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("PYTEST_ADDOPTS", None)
    child = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stdout + child.stderr


def test_cases():
    files = [str(path) for path in sorted(CASES.glob("cases_*.py"))]
    run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", f"--confcutdir={CASES}", *files)


def test_installing_late():
    run_python(str(CASES / "install_late.py"))
