"""Every figure is a ratio between contenders that take turns in one run, so that the machine's load falls on all."""

import fcntl
import logging
import os
import platform
import shutil
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import racing
import torch

from dispatchguard import simulator

_TURNS = os.open(os.environ["BENCHMARK_TURNS"], os.O_RDONLY) if "BENCHMARK_TURNS" in os.environ else None


def pytest_configure(config):
    os.environ["DISPATCHGUARD_CACHE"] = tempfile.mkdtemp(prefix="dispatchguard-")
    config.add_cleanup(partial(shutil.rmtree, os.environ["DISPATCHGUARD_CACHE"]))
    _take_turn(fcntl.LOCK_SH)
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

    def run(contenders, **options):
        pairs = {name: each if isinstance(each, tuple) else (nullcontext, each) for name, each in contenders.items()}
        context, function = list(pairs.values())[-1]
        with _turn():
            best = racing.race(pairs, **options)
            with context():
                benchmark.pedantic(racing.seconds, (function,), rounds=1)
        benchmark.extra_info["seconds"] = best
        return best

    return run


@contextmanager
def _turn():
    _take_turn(fcntl.LOCK_EX)
    try:
        yield
    finally:
        _take_turn(fcntl.LOCK_SH)


def _take_turn(kind):
    """Processes build and compile their models side by side. One is timed only while all the others wait."""
    if _TURNS is not None:
        fcntl.flock(_TURNS, kind)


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
    host += f", Python {platform.python_version()}"
    if torch.cuda.is_available():
        machine_info["dispatchguard"] = "CUDA", f"{torch.cuda.get_device_name()}; {host}"
    elif sys.platform == "darwin":
        machine_info["dispatchguard"] = "Metal", host
    elif "standin_mps" in sys.modules:
        machine_info["dispatchguard"] = "stand-in" + ", Python 3.11" * (sys.version_info < (3, 12)), host
    else:
        machine_info["dispatchguard"] = "simulator", host
