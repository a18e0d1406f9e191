"""Every figure is a ratio between contenders that take turns in one run, so that the machine's load falls on all."""

import logging
import os
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from dispatchguard import simulator


def pytest_configure(config):
    os.environ["DISPATCHGUARD_CACHE"] = tempfile.mkdtemp(prefix="dispatchguard-")
    config.add_cleanup(partial(shutil.rmtree, os.environ["DISPATCHGUARD_CACHE"]))
    logging.getLogger("dispatchguard").setLevel(logging.ERROR)


@pytest.fixture(scope="session")
def device():
    """A CUDA GPU if there is one, else `mps`: real, the stand-in or simulated."""
    if torch.cuda.is_available():
        return "cuda"
    simulator.install_if_needed()
    return "mps"


@pytest.fixture(scope="session")
def options(device):
    """A CUDA GPU is guarded and hooked as `mps` would be."""
    return {"device": device, "rules": ["mps"] if device == "cuda" else []}


@pytest.fixture
def race(benchmark):
    """`race(contenders)` returns each one's best time. A contender is a function, or a context and a function.

    The last one is the subject, which pytest-benchmark's own table shows.
    """

    def run(contenders, rounds=20, tries=1, warm_ups=1):
        pairs = {name: each if isinstance(each, tuple) else (nullcontext, each) for name, each in contenders.items()}
        best = dict.fromkeys(pairs, float("inf"))
        for _ in range(rounds):
            for name, (context, function) in pairs.items():
                with context():
                    for _ in range(warm_ups):  # entering the context gives trusted ops their hooks back
                        function()
                    best[name] = min(best[name], *(_seconds(function) for _ in range(tries)))
        context, function = list(pairs.values())[-1]
        with context():
            benchmark.pedantic(_seconds, (function,), rounds=3, warmup_rounds=1)
        benchmark.extra_info["seconds"] = best
        return best

    return run


def _seconds(function):
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


@pytest.fixture
def figure(benchmark):
    """Records a ratio for docs/performance.md."""

    def record(table, row, column, value):
        benchmark.extra_info.setdefault("figures", []).append([table, row, column, value])

    return record


def pytest_terminal_summary(terminalreporter, config):
    for result in config._benchmarksession.benchmarks:
        for table, row, column, value in result.extra_info.get("figures", ()):
            terminalreporter.line(f"{table}: {row}: {column}: {value:.3g}")


def pytest_benchmark_update_machine_info(config, machine_info):
    host = f"{machine_info['cpu']['brand_raw']}, {os.cpu_count()} cores, torch {torch.__version__}"
    if torch.cuda.is_available():
        machine_info["dispatchguard"] = "CUDA", f"{torch.cuda.get_device_name()}; {host}"
    elif sys.platform == "darwin":
        machine_info["dispatchguard"] = "Metal", host
    else:
        machine_info["dispatchguard"] = "stand-in" if "standin_mps" in sys.modules else "simulator", host
