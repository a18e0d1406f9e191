"""Helpers that tests share."""

import os
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

WITH_DEVICE = "import torch, dispatchguard\nfrom dispatchguard import simulator\nsimulator.install_if_needed(True)\n"


def assert_like_cpu(compute, device, exact=False):
    """`compute(device)` returns tensors that are on the device and equal to those of `compute("cpu")`."""
    actual = compute(device)
    assert all(leaf.device.type == device for leaf in tree_leaves(actual) if isinstance(leaf, torch.Tensor))
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)
    torch.testing.assert_close(on_cpu, compute("cpu"), equal_nan=True, **tolerances)
    return actual


def sample(*shape, dtype=torch.float32, device="cpu", seed=0):
    """The same values on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def counts(guard, action=None):
    """How often the guard stepped in, by op without its overload."""
    totals = {}
    for event in guard.report.events:
        if action in (None, event.action):
            name = event.op.split(".")[1]
            totals[name] = totals.get(name, 0) + event.count
    return totals


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DISPATCHGUARD")}
    environment["DISPATCHGUARD_CACHE"] = os.environ.get("DISPATCHGUARD_CACHE", "off")
    if "STANDIN_MPS" not in variables:  # a test that names it chooses the child's device itself
        environment["DISPATCHGUARD_SIMULATE"] = os.environ.get("DISPATCHGUARD_SIMULATE", "")
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def run_python(code, **options):
    return run(sys.executable, "-c", textwrap.dedent(code), **options)


def run_on_device(code, **options):
    """Runs the code in a child process that has an `mps` device, with torch and dispatchguard imported."""
    return run_python(WITH_DEVICE + textwrap.dedent(code), **options)


def run_command(*arguments, **options):
    return run(sys.executable, "-m", "dispatchguard", *arguments, **options)
