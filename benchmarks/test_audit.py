"""An audit beside the same test suite on the simulator alone, start-up included."""

import os
import subprocess
import sys
from functools import partial

import pytest

from dispatchguard import simulator

SUITE = """
import pytest, torch
from torch import nn

LAYERS = {
    "convolution": lambda n: nn.Sequential(nn.Conv1d(4, n, 3), nn.BatchNorm1d(n), nn.ReLU()),
    "encoder": lambda n: nn.TransformerEncoderLayer(8, 2, n),
    "perceptron": lambda n: nn.Sequential(nn.Linear(8, n), nn.GELU(), nn.LayerNorm(n)),
}

@pytest.mark.parametrize("width", range(2, 102))
@pytest.mark.parametrize("name", LAYERS)
def test_a_step(name, width):
    model = LAYERS[name](width).to("mps")
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 4, 8, device="mps")).square().mean().backward()
    optimizer.step()
    assert all(each.isfinite().all() for each in model.parameters())
"""


def test_beside_the_simulator_alone(race, figure, device, tmp_path):
    if not simulator.is_installed():
        pytest.skip("this machine has a device of its own")
    (tmp_path / "test_layers.py").write_text(SUITE)
    run = partial(subprocess.run, cwd=tmp_path, env=os.environ | {"DISPATCHGUARD_SIMULATE": "1"}, check=True)
    levels = {level: [sys.executable, "-m", "pytest", "-q", f"--dispatchguard={level}"] for level in ("off", "audit")}
    times = race({level: partial(run, command) for level, command in levels.items()}, rounds=3, warm_ups=0)
    figure("simulator", "a suite of 300 small tests", "audit / simulator alone", times["audit"] / times["off"])
