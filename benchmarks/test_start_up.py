"""What each way in costs before any work is done."""

import os
import subprocess
import sys

import pytest
import torch
from racing import EmptyMode, repeated

import dispatchguard
from dispatchguard import simulator

TIMED = "import time; began = time.perf_counter(); import torch; {}; print(time.perf_counter() - began)"
STARTS = {
    "`DISPATCHGUARD=1`": "pass",
    "the same, up to the first `mps` tensor": "torch.empty(1, device='mps')",
}


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables  # an installed package has its bytecode
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout


def test_entering_a_guard(race, figure, options):
    def enter(make):
        with make():
            pass

    works = {"empty": lambda: enter(EmptyMode), "guard": lambda: enter(lambda: dispatchguard.guard(**options))}
    times = race({name: repeated(work, 100) for name, work in works.items()})
    figure("start-up", "making, entering and leaving `guard()`", "ms", times["guard"] * 10)
    figure("start-up", "making, entering and leaving `guard()`", "time / peer", times["guard"] / times["empty"])


def added_to_import(benchmark, figure, name, peer, subject):
    """Each is code and its variables. They are timed from inside, which leaves out Python's own start and end."""
    runs = []

    def both():
        runs.append([float(python("-c", TIMED.format(code), **variables)) for code, variables in (peer, subject)])

    benchmark.pedantic(both, rounds=10)
    without, with_ours = map(min, zip(*runs, strict=True))
    figure("start-up", f"{name}, added", "ms", (with_ours - without) * 1e3)
    figure("start-up", f"{name}, added", "time / peer", with_ours / without - 1)


@pytest.mark.parametrize("name", STARTS)
def test_the_variable(benchmark, figure, device, name):
    if device != "mps" or simulator.is_installed():
        pytest.skip("needs an mps device from the start")
    added_to_import(benchmark, figure, name, (STARTS[name], {}), (STARTS[name], {"DISPATCHGUARD": "1"}))


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has the real device")
def test_installing_the_simulator(benchmark, figure):
    install, bare = "from dispatchguard import simulator; simulator.install()", {"STANDIN_MPS": ""}
    added_to_import(benchmark, figure, "`simulator.install()`", ("pass", bare), (install, bare))


@pytest.mark.parametrize("command", ["--help", "run", "rules", "explain", "doctor", "audit", "probe"])
def test_commands(race, figure, tmp_path, command):
    (tmp_path / "empty.py").touch()
    if command == "audit":
        torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "model.pt2")
    arguments = {
        "run": ["--simulate", tmp_path / "empty.py"],
        "explain": ["aten.mm"],
        "audit": [tmp_path / "model.pt2", "--target", "executorch-vulkan"],
        "probe": ["--simulate", "--ops", "neg", "--dtypes", "float32", "--output", tmp_path / "found.toml"],
    }.get(command, [])

    def run():
        (tmp_path / "found.toml").unlink(missing_ok=True)
        python("-m", "dispatchguard", command, *arguments)

    times = race({"torch": lambda: python("-c", "import torch"), "command": run}, rounds=1)
    figure("start-up", f"`dispatchguard {command}`", "ms", times["command"] * 1e3)
    figure("start-up", f"`dispatchguard {command}`", "time / peer", times["command"] / times["torch"])


def test_the_fixture(race, figure, tmp_path):
    body = "import pytest, torch\n@pytest.mark.parametrize('n', range(500))\ndef test(n, mps_device{}): pass"
    for name, fixture in (("test_plain.py", ""), ("test_guarded.py", ", dispatch_guard")):
        (tmp_path / name).write_text(body.format(fixture))
    runs = {
        name: lambda name=name: python("-m", "pytest", tmp_path / f"test_{name}.py") for name in ("plain", "guarded")
    }
    times = race(runs, rounds=2)
    figure("start-up", "500 empty tests with `dispatch_guard`", "ms", times["guarded"] * 1e3)
    figure("start-up", "500 empty tests with `dispatch_guard`", "time / peer", times["guarded"] / times["plain"])
