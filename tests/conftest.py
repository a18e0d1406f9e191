import os
import shutil
import uuid
from contextlib import contextmanager

import pytest
import torch
from hypothesis import settings

import dispatchguard
from dispatchguard import simulator
from dispatchguard.intercept import threads

os.environ["DISPATCHGUARD_CACHE"] = "off"  # never the user's, even outside a test
if not (torch.backends.mps.is_available() or torch.cuda.is_available()):  # the simulator would take CUDA's place
    os.environ["DISPATCHGUARD_SIMULATE"] = "worst-case"

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """The cache is on, as users have it, in a folder that no other test shares."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("DISPATCHGUARD_CACHE", str(folder))
    return folder


@pytest.fixture
def next_run():
    """After each call of it, a guard starts as it would in a new process, with the same cache folder."""
    from dispatchguard.verification import findings

    return findings._shared.cache_clear


@pytest.fixture
def forget(own_cache, next_run):
    """After each call of it, a guard starts as it would on a new machine."""
    return lambda: shutil.rmtree(own_cache, ignore_errors=True) or next_run()


@pytest.fixture(scope="session")
def device(mps_device):
    """The real `mps` device or the stand-in where there is one, else the simulator."""
    return mps_device.type


@pytest.fixture(scope="session")
def ledger(device):
    """`jobs`, `copied_bytes`, `allocated_bytes` and `break_op` of a device that can be watched."""
    return simulator if simulator.is_installed() else pytest.importorskip("standin_mps")


def _trust_ids():
    from dispatchguard.policy.rules.loading import load

    return [trust.id for trust in load("mps").pack.trust]


@contextmanager
def enabled(**options):
    # In this setting the stand-in aborts even in kernels that Metal's return early from.
    if os.environ.get("STANDIN_MPS") == "abort" and "device" not in options:
        options["ignore"] = [*options.get("ignore", ()), *_trust_ids()]
    try:
        yield dispatchguard.enable(**options)
    finally:
        dispatchguard.disable()


@pytest.fixture(params=["mode", "hooks"])
def protect(request, device):
    """`with protect(**options) as guard:` runs the test once under each interceptor."""
    return dispatchguard.guard if request.param == "mode" else enabled


@pytest.fixture
def hooks(device):
    return enabled


@pytest.fixture
def no_live_tensors(device):
    """Takes out the hooks for earlier tests' float64 tensors, which a cache or a traceback may still hold."""
    from dispatchguard.intercept.hooks.table import all_tables

    for table in all_tables():
        table.trackers = {}
    dispatchguard.disable()


@pytest.fixture
def rule_file(tmp_path):
    """Writes a one-rule pack from the rule's keys, given as TOML lines, and returns its path."""

    def write(*lines, id="test-rule"):
        path = tmp_path / f"{id}.toml"
        path.write_text("\n".join(["[[rule]]", f'id = "{id}"', 'reason = "Because."', *lines, ""]))
        return path

    return write


@pytest.fixture
def breaks(ledger):
    """Plants a fault for the length of the test."""
    broken = []

    def plant(op, dtype=torch.float32, how="wrong"):
        broken.append((op, dtype))
        ledger.break_op(op, dtype, how)

    yield plant
    for op, dtype in broken:
        ledger.break_op(op, dtype, "")


@pytest.fixture
def one_thread(monkeypatch):
    """pytest-xdist has a thread of its own, and an earlier test may have left one."""
    monkeypatch.setattr(threads, "has_others", lambda: False)


@pytest.fixture
def stand_in(ledger):
    if ledger is simulator:
        pytest.skip("needs the stand-in, which a C++ compiler builds: see tests/standin/README.md")
    return ledger
