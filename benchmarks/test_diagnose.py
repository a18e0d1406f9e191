"""`dispatchguard diagnose` on full-size models, beside the plain CPU. Each has a process of its own, for its memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SWEEP = Path(__file__).parents[1] / "tests" / "sweeps" / "diagnose_models.py"


@pytest.mark.parametrize(
    "work", ["bert-base:train", "resnet-50:train", "gpt2:infer", "vit-base:infer", "resnet-50:infer"]
)
def test_time_and_memory(benchmark, figure, device, tmp_path, work):
    pytest.importorskip("transformers")
    options = ["--parts", "cost", "--costs", work, "--device", device, "--workers", "2", "--seconds", "1800"]
    command = [sys.executable, SWEEP, *options, "--out", tmp_path]
    benchmark.pedantic(subprocess.run, (command,), {"check": True}, rounds=1)
    ((row, cells),) = json.loads((tmp_path / "diagnose.json").read_text()).items()
    for column, value in cells.items():
        figure("diagnose", row, column, value)
