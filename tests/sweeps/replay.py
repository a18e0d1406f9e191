"""Runs one process of a history on the stand-in, and raises AssertionError where a promise is broken."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import harness
import standin_mps
import torch
import torch.nn.functional as F
from histories import Step, checks
from torch import Tensor

import dispatchguard

Options = dict[str, Any] | None  # None: no guard
_PACKAGE = os.path.dirname(dispatchguard.__file__)


def _convolution_gradient(x: Tensor, y: Tensor) -> Tensor:
    weight, bias = y[:, None, :3].detach().requires_grad_(), y[:, 0].detach().requires_grad_()
    return torch.autograd.grad(F.conv1d(x[:, None], weight, bias).square().sum(), (weight, bias))[0]


_WORKS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cumsum": lambda x, y: x.cumsum(1),
    "product": lambda x, y: x @ y.T,
    "power": lambda x, y: 2.0**x,
    "add_": Tensor.add_,
    "lerp_": lambda x, y: x.lerp_(y, 0.25),
    "softmax": lambda x, y: x.softmax(1),
    "convolution": _convolution_gradient,
    "linear": F.linear,
    "float64": lambda x, y: x.double() + 2**-40,
    "empty": lambda x, y: x[:0].sum(0),
}


def _agree(got: Tensor, wanted: Tensor) -> bool:
    slack = 1e-4 if wanted.dtype == torch.float32 else 0
    return got.dtype == wanted.dtype and got.shape == wanted.shape and torch.allclose(got, wanted, slack, slack)


def _interrupted(work: Callable[[], Tensor], nth: int) -> Tensor | None:
    """Ctrl-C as a function of the package begins, which is one of the places where Python delivers signals."""
    calls = iter(range(nth, 0, -1))

    def trace(frame: Any, *_: object) -> None:
        code = frame.f_code  # a generator is also entered to be closed, and Python drops what is raised then
        if code.co_filename.startswith(_PACKAGE) and not code.co_flags & inspect.CO_GENERATOR and next(calls, 0) == 1:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        return work()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)


def _in_plain_threads(jobs: list[Callable[[], None]]) -> None:
    failures: list[Any] = []
    threading.excepthook = failures.append
    threads = [threading.Thread(target=job) for job in jobs]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    if failures:
        raise failures[0].exc_value


class _Process:
    def __init__(self, is_healthy: bool) -> None:
        self._is_healthy, self._enabled = is_healthy, None
        self.guards: list[dispatchguard.Guard] = []

    def run(self, steps: list[Step], block: Options = None) -> None:
        """`block` has the options of this thread's innermost `guard()`."""
        for kind, *details in steps:
            getattr(self, f"_{kind}")(block, *details)

    def _guard(self, block: Options, options: Any, steps: list[Step]) -> None:
        outer = dispatchguard.current()
        with dispatchguard.guard(**options) as guard:
            self.guards.append(guard)
            self.run(steps, options)
            assert dispatchguard.current() is guard, "the block has lost its guard"
        assert block is None or dispatchguard.current() is outer, "the outer block has lost its guard"

    def _enable(self, block: Options, options: Any) -> None:
        self.guards.append(dispatchguard.enable(**options))
        self._enabled = options

    def _disable(self, block: Options) -> None:
        dispatchguard.disable()
        self._enabled = None

    def _exit(self, block: Options) -> None:
        atexit._run_exitfuncs()

    def _threads(self, block: Options, kind: str, lists: list[list[Step]]) -> None:
        # Unguarded threads may abort the device.
        lists = [[("guard", {}, steps)] for steps in lists] if self._enabled is None else lists
        standin_mps.abort_on_overlap()
        if kind == "Thread":
            _in_plain_threads([partial(self.run, steps) for steps in lists])
        else:
            with {"ThreadPool": ThreadPool, "ThreadPoolExecutor": ThreadPoolExecutor}[kind](3) as pool:
                list(pool.map(self.run, lists))
        standin_mps.abort_on_overlap(False)

    def _interrupt(self, block: Options, work: Step, nth: int) -> None:
        self._work(block, *work[1:], nth)

    def _is_clear_stop(self, error: Exception, name: str, options: dict[str, Any]) -> bool:
        if name == "float64" and options.get("float64") == "error":
            return isinstance(error, TypeError)
        needs_cpu = name == "float64" or not self._is_healthy
        is_half_written = not self._is_healthy and "may have written part of it" in str(error)
        return isinstance(error, dispatchguard.GuardError) and ((needs_cpu and "strict" in options) or is_half_written)

    def _work(self, block: Options, name: str, length: int, values: str, times: int, nth: int = 0) -> None:
        if (options := self._enabled if block is None else block) is None:
            return
        is_promised = self._is_healthy or checks(options)
        host = torch.randn(2, 8, length, generator=torch.Generator().manual_seed(length)) * (values == "usual")
        wanted = _WORKS[name](*host.clone())
        x, y = (each.to("mps") for each in host)
        try:
            for _ in range(times - 1):
                _WORKS[name](x.clone(), y)
            work = partial(_WORKS[name], x, y)
            got = _interrupted(work, nth) if nth else work()
        except Exception as error:
            if is_promised and not self._is_clear_stop(error, name, options):
                raise
            return
        if got is None:
            is_whole = _agree(x.cpu(), host[0]) or (name.endswith("_") and _agree(x.cpu(), wanted))
            assert is_whole or not is_promised, f"{name} is neither done nor undone, under {options}"
        else:
            assert _agree(got.cpu(), wanted) or not is_promised, f"{name} of {length} is wrong, under {options}"


def run_process(faults: list[tuple[str, str]], steps: list[Step], folder: str) -> None:
    os.environ["DISPATCHGUARD_CACHE"] = folder
    sys.setswitchinterval(1e-4)
    for kernel, how in faults:
        standin_mps.break_op(kernel, torch.float32, how)
    (process := _Process(not faults)).run(steps)
    alarms = [alarm for guard in process.guards for alarm in harness.alarms_in(guard.report)]
    assert faults or not alarms, f"a finding on a healthy device: {alarms[0]}"
