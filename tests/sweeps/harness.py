"""What the sweeps share. It imports no torch, so that a script which only starts workers starts at once."""

from __future__ import annotations

import gc
import logging
import os
import pickle
import pkgutil
import signal
import sys
import tomllib
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import dispatchguard
from dispatchguard.report.events import FAULTS_FOUND

TESTS = Path(__file__).resolve().parents[1]
INTERCEPTORS = ("mode", "hooks")  # guard() and enable()

# A threshold is a constant of these packages that is a large power of two. The sweeps' tensors pass a small value.
_THRESHOLD_HOMES = ("dispatchguard.remedies", "dispatchguard.verification")
_LEAST_THRESHOLD, _SMALL = 1 << 14, 32
_SMALL_BY_NAME = {"CHUNK_BYTES": 256, "TARGET_ELEMENTS": 16, "MAX_ELEMENTS": 256}
_NOT_THRESHOLDS = {"_MAX_BYTES", "MAX_BYTES", "_MAX_KEYS", "_MAX_PASSES", "MAX_OFFSET", "MAX_DRAWS"}
_NOT_THRESHOLDS.add("MAX_COPIED_ELEMENTS")  # the checks count on it being above any call that they try large values in


def listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def use_standin(required: bool = True) -> None:
    """Gives the stand-in to each process that this one starts from now on."""
    sys.path += [str(TESTS), str(TESTS / "standin")]  # a worker takes this path in place of its own
    from standin import standin_build

    if (reason := standin_build.obstacle()) is None:
        standin_build.library()  # now, or the workers' first step would look like a hang
        os.environ.update(standin_build.variables())
    elif required:
        raise SystemExit(reason)


def start_worker() -> None:
    import torch

    torch.set_num_threads(1)
    os.environ["DISPATCHGUARD_CACHE"] = "off"  # each new guard then has a memory of its own
    logging.getLogger("dispatchguard").setLevel(logging.ERROR)


def prepare_to_fork() -> None:
    """Imports once what each child would. No check may run here, and no backward pass: a child would inherit both."""
    start_worker()
    warnings.simplefilter("ignore")
    for name in "torch._dynamo", "torch._decomp", "torch.fx.experimental.symbolic_shapes":
        import_module(name)
    with guarded("hooks", verify=False):
        pass
    gc.freeze()  # or each child's collector would copy every page


class ChildError(Exception):
    """The child has raised, or has died."""


def in_child(function: Callable[..., Any], *args: Any, seconds: int = 120) -> Any:
    """What the function returns in a fork of this process."""
    source, sink = os.pipe()
    if not (child := os.fork()):
        signal.alarm(seconds)
        try:
            answer = function(*args)
        except BaseException:
            answer = ChildError(traceback.format_exc())
        with open(sink, "wb") as pipe:
            pickle.dump(answer, pipe)
        os._exit(0)
    os.close(sink)
    with open(source, "rb") as pipe:
        said = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise ChildError(f"the process ended with status {status}")
    if isinstance(answer := pickle.loads(said), ChildError):
        raise answer
    return answer


@cache
def shipped_pack() -> dict[str, Any]:
    return tomllib.loads((TESTS.parent / "rules" / "mps.toml").read_text(encoding="utf-8"))


def lifted_ids(device: str, interceptor: str) -> tuple[str, ...]:
    # In this setting the stand-in aborts even in kernels that Metal's return early from.
    if (device, interceptor, os.environ.get("STANDIN_MPS")) == ("mps", "hooks", "abort"):
        return tuple(trust["id"] for trust in shipped_pack()["trust"])
    return ()


def alarms_in(report: Any) -> list[str]:
    """Where a guard's own check has found the device wrong."""
    return [f"{event.op} ({event.action}): {event.reason}" for event in report.events if event.rule in FAULTS_FOUND]


def run_script(path: str, *arguments: object) -> str:
    """For a sweep's own test. A process has one fork server, which may have been started without the stand-in."""
    from standin.running import on_standin

    return on_standin(path, *arguments)


@contextmanager
def guarded(interceptor: str, device: str = "mps", **options: Any) -> Iterator[Any]:
    """A new guard. The interceptor "none" is the bare device."""
    if interceptor == "none":
        yield None
    elif interceptor == "mode":
        with dispatchguard.guard(device, **options) as guard:
            yield guard
    else:
        options["ignore"] = (*options.get("ignore", ()), *lifted_ids(device, interceptor))
        try:
            yield dispatchguard.enable(device, **options)
        finally:
            dispatchguard.disable()


@cache
def thresholds() -> list[tuple[Any, str]]:
    """Each size at which the guard changes its way, as a module and a name. Found anew, so that none is forgotten."""
    walks = (pkgutil.walk_packages(import_module(home).__path__, f"{home}.") for home in _THRESHOLD_HOMES)
    return [
        (module, name)
        for module in (import_module(found.name) for walk in walks for found in walk)
        for name, value in vars(module).items()
        if name.isupper() and type(value) is int and value >= _LEAST_THRESHOLD and value.bit_count() == 1
        if name not in _NOT_THRESHOLDS
    ]


@contextmanager
def small_thresholds(on: bool = True) -> Iterator[None]:
    with ExitStack() as patches:
        for module, name in thresholds() if on else ():
            patches.enter_context(mock.patch.object(module, name, _SMALL_BY_NAME.get(name, _SMALL)))
        yield
