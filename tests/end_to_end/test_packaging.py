"""However it is installed, the variable, the plugin, the commands and the shipped rules work outside the checkout."""

import shutil
import site
import sys
from pathlib import Path

import pytest
from support import run

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def succeeds(*command, **options):
    child = run(*command, PYTHONPATH="", STANDIN_MPS="", **options)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


@pytest.fixture
def source(tmp_path):
    """A repository with what the working tree holds now."""
    folder = tmp_path / "source"
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        succeeds("git", *command, cwd=folder)
    return folder


def wheel_from_sdist(source):
    succeeds(sys.executable, "-m", "build", "--no-isolation", source)  # builds the sdist, then the wheel from it
    return list((source / "dist").glob("*.whl"))


@pytest.mark.parametrize(
    "requirement",
    [wheel_from_sdist, lambda source: [f"git+{source.as_uri()}"], lambda source: ["-e", source]],
    ids=["wheel", "git", "editable"],
)
def test_an_install(tmp_path, source, requirement):
    environment, elsewhere = tmp_path / "environment", tmp_path / "elsewhere"
    succeeds(sys.executable, "-m", "venv", "--without-pip", environment)
    # Borrows torch and the other dependencies, but not this interpreter's dispatchguard.
    (packages,) = environment.glob("lib/*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "dispatchguard" not in path.name:
            (packages / path.name).symlink_to(path)
    python = environment / "bin" / "python"
    succeeds(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", *requirement(source))

    elsewhere.mkdir()
    (elsewhere / "test_it.py").write_text(
        "import torch\ndef test(mps_device, dispatch_guard):\n    torch.ones(0, device=mps_device).sum()"
    )
    assert "1 of 1 guarded tests" in succeeds(python, "-m", "pytest", cwd=elsewhere)
    listing = succeeds(environment / "bin" / "dispatchguard", "rules", "--rules", "mps-no-bfloat16", cwd=elsewhere)
    assert "no-bfloat16-move" in listing
    code = (
        "import sys, torch; module = sys.modules['dispatchguard.guards']; print(module.process.guard, module.__file__)"
    )
    for autoload in (1, 0):
        shown = succeeds(python, "-c", code, cwd=elsewhere, DISPATCHGUARD=1, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
        assert "Guard" in shown
        assert str(tmp_path) in shown
