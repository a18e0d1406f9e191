"""`guard()`, `enable()` and `disable()`."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar, cast

import torch

from dispatchguard import backend, settings
from dispatchguard._torch.dispatch import never_compiled
from dispatchguard._util import fork_safe_lock
from dispatchguard.backend import BACKENDS
from dispatchguard.errors import GuardError
from dispatchguard.graphs.compile import integration
from dispatchguard.intercept import overrides, threads
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.hooks.table import all_tables, table_for
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.mode.blocks import Block
from dispatchguard.intercept.mode.decorators import decorated
from dispatchguard.intercept.mode.exits import WatchedExit, when_with_ends
from dispatchguard.intercept.op_cache import OpCaches
from dispatchguard.intercept.state import thread
from dispatchguard.policy.policy import Policy, policy_for
from dispatchguard.policy.target import Target, any_target, backend_named, local_target
from dispatchguard.remedies.substitution import uninterrupted
from dispatchguard.report import Report, at_exit
from dispatchguard.report.recorder import Recorder, log
from dispatchguard.settings import Source, Verify
from dispatchguard.verification.findings import Findings, findings_for, root_folder
from dispatchguard.verification.verifier import Verifier

F = TypeVar("F", bound=Callable[..., Any])


def _caches_and_verifier(policy: Policy, options: settings.Settings) -> tuple[OpCaches, Verifier | None]:
    if options.verify is False:
        return OpCaches(policy), None
    findings = findings_for(policy.target)
    if options.verify or findings.folder is None:
        return OpCaches(policy), Verifier(policy, findings, options.verify)
    return _shared(policy, findings, options.float64, options.mixed)


@functools.lru_cache(maxsize=32)
def _shared(policy: Policy, findings: Findings, float64: str, mixed: str) -> tuple[OpCaches, Verifier]:
    """Shares caches between guards with the same options, so that a `guard()` made for each request starts warm."""
    return OpCaches(policy), Verifier(policy, findings)


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("dispatchguard: %s", text)


class Guard:
    """A set of options, and the report of what was done under them.

    Get one from :func:`guard` or :func:`enable`. It is a context manager and a decorator, and can be entered any
    number of times, so that one report covers many calls.

    Attributes:
        report (Report): what the guard has done so far.

    Example::

        >>> guard = dispatchguard.guard()
        >>> for _ in range(2):
        ...     with guard:
        ...         sines = torch.ones(3, device="mps").double().sin()
        >>> [event.count for event in guard.report.events if event.op == "aten.sin.default"]
        [2]
    """

    def __init__(self, device: str | torch.device, options: settings.Settings) -> None:
        self.report = Report()
        self._device = device
        self._options = options
        self._recorder = Recorder(self.report, *at_exit.requested_reports())
        self._policy(any_target(backend_named(device))).check_allowed(options.allow)  # fails before any op runs
        if options.verify is not False and "DISPATCHGUARD_CACHE" in os.environ:
            root_folder()  # so does a mistake in DISPATCHGUARD_CACHE
        self._engine: Engine | None = None
        self._with_defaults: Guard | None = None

    def _policy(self, target: Target) -> Policy:
        return policy_for(target, self._options.rules, self._options.ignore)

    def engine(self) -> Engine | None:
        """For the package's own use: what handles this guard's calls, or None on a machine without the device."""
        if self._engine is None and (key := (target := local_target(backend_named(self._device))).dispatch_key):
            policy, options = self._policy(target), self._options
            if policy.caveat:
                _warn_once(policy.caveat)
            if process.make_engine is not Engine:
                options = options._replace(verify="all")
            caches, verifier = _caches_and_verifier(policy, options)
            if caches.has_seen_device:
                self._recorder.note_device_use()
            if verifier is not None:
                for report in self._recorder.reports:
                    report.add_checks(verifier.tally)
            overrides.install(key)
            self._engine = process.make_engine(caches, self._recorder, table_for(key).track, options, verifier)
        return self._engine

    @never_compiled
    def __enter__(self) -> Guard:
        if (engine := self.engine()) is None:
            return self
        block = Block(engine, sys._getframe(1), self, self._engine_for_other_code)
        try:
            block.safety_net = when_with_ends(self, partial(self._leave_unless_suspended, block))
            self.report.resume_clock()
            integration.acquire()
            block.holds_compiler = True
            threads.enter_guard(partial(engine.track, engine.policy, None))
            scope.open_block(block)
            return self
        except BaseException:  # such as Ctrl-C, after which `with` does not call `__exit__`
            uninterrupted(partial(self._leave, block))
            raise

    @WatchedExit
    @never_compiled
    def __exit__(self, *exception: object) -> None:
        if (engine := self._engine) is None:
            return
        block = None
        try:
            self._leave(block := scope.block_of(engine, sys._getframe(1)))
        except GuardError:
            raise
        except BaseException:
            uninterrupted(partial(self._leave, block or scope.block_of(engine, sys._getframe(1))))
            raise
        if block.thread != threading.get_ident() and exception[:1] != (GeneratorExit,):
            _warn_once(
                "a generator moved to another thread inside `with guard():`, which does not guard it there. "
                "Decorate it with `@guard()`, or use enable()."
            )

    def _leave_unless_suspended(self, block: Block) -> None:
        """The collector ends a generator's `with` statement before it closes the generator, which calls `__exit__`."""
        if not block.is_suspended():
            self._leave(block)

    def _leave(self, block: Block) -> None:
        """Undoes `__enter__`, however far that got. It is safe to call twice."""
        scope.close_block(block)
        if not thread.blocks:
            threads.leave_guard()
        if block.holds_compiler:
            block.holds_compiler = False
            integration.release()
        self.report.stop_clock()
        block.safety_net = None

    def _engine_for_other_code(self) -> Engine:
        """For what runs on the thread while this guard's coroutine or generator waits: the mode is still there."""
        backend = backend_named(self._device)
        if (outer := process.guard) is None or backend_named(outer._device) != backend:
            outer = self._with_defaults = self._with_defaults or Guard(self._device, settings.Settings())
        return cast(Engine, outer.engine())

    def __call__(self, function: F) -> F:
        return decorated(self, function)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as of a module that holds a guard, has the same options and a report of its own."""
        return Guard, (self._device, self._options)


def guard(
    device: str | torch.device = "mps",
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: Verify = None,
    allow: str | Iterable[str] | None = None,
    float64: str | None = None,
    mixed: str | None = None,
) -> Guard:
    """Guards a block or a function, on the calling thread.

    A call that the device cannot run, or gets wrong, is computed in another way on the device or else on the CPU. Its
    result is on the device either way. On a machine without the device, the guard checks its options and does nothing.

    An option that is ``None`` comes from the environment variable in brackets.

    Args:
        device: the device to guard. Default: ``"mps"``.
        rules: paths of rule files and names of shipped ones, tried before the device's own (``DISPATCHGUARD_RULES``).
        ignore: ids of rules to lift, as ``dispatchguard rules`` lists them (``DISPATCHGUARD_IGNORE``).
        strict: raise :class:`GuardError` where the CPU would compute (``DISPATCHGUARD=strict``).
        verify: by default, each new kind of call is compared with the CPU for gross errors. ``True`` looks for any
            difference beyond rounding, ``"all"`` does so for every call, and ``False`` compares nothing
            (``DISPATCHGUARD_VERIFY``).
        allow: ops and rule ids that may use the CPU under ``strict`` (``DISPATCHGUARD_ALLOW``).
        float64: ``"exact"``, the default, computes float64 on the CPU. ``"float32"`` makes such tensors in float32,
            and ``"error"`` refuses them (``DISPATCHGUARD_FLOAT64``).
        mixed: for a call with both CPU and device tensors. ``"error"``, the default, raises as torch does, and
            ``"move"`` copies to the device those that the call only reads (``DISPATCHGUARD_MIXED``).

    Returns:
        A :class:`Guard`, to use in a ``with`` statement or as a decorator.

    Raises:
        GuardError: if the device or an option is not understood.
        RuleError: if a rule file or a rule's id is wrong.

    Example::

        >>> with dispatchguard.guard():
        ...     torch.tensor([1.0, 2.0], dtype=torch.float64, device="mps").cumsum(0).tolist()
        [1.0, 3.0]
        >>> @dispatchguard.guard(float64="float32")
        ... def load():
        ...     return torch.ones(2, dtype=torch.float64).to("mps")
        >>> load().dtype
        torch.float32
    """
    return Guard(device, settings.resolve(rules, ignore, strict, verify, allow, float64, mixed))


class _Process:
    """The guard over the whole process."""

    def __init__(self) -> None:
        self.guard: Guard | None = None
        # `diagnose` puts its own here, so that it sees every call even in a program that makes guards itself.
        self.make_engine: Callable[..., Engine] = Engine
        self._is_active = False
        self._lock = fork_safe_lock()
        backend.on_change(lambda: self.set(self.guard))

    def set(self, new: Guard | None, device_is_unused: bool = False) -> None:
        """`device_is_unused`: leave the device alone until the program's first tensor is about to reach it."""
        with self._lock:
            uninterrupted(partial(self._switch_to, new, device_is_unused))

    def _switch_to(self, new: Guard | None, device_is_unused: bool) -> None:
        waits = new is not None and device_is_unused and torch.backends.mps.is_built()
        engine = new.engine() if new and not waits else None
        for table in all_tables():
            table.set_engine(engine if engine and engine.policy.target.dispatch_key == table.key else None)
        if waits:
            table_for(BACKENDS["mps"].dispatch_key).await_first_use(partial(self.set, new))
        if (is_active := waits or engine is not None) and not self._is_active:
            integration.acquire()
        was_active, self._is_active = self._is_active, is_active
        if was_active and not is_active:
            integration.release()
        if self.guard is not None and self.guard is not new:
            self.guard.report.stop_clock()
        self.guard = new


process = _Process()


def enable(
    device: str | torch.device = "mps",
    rules: Source | Iterable[Source] | None = None,
    ignore: str | Iterable[str] | None = None,
    strict: bool | None = None,
    verify: Verify = None,
    allow: str | Iterable[str] | None = None,
    float64: str | None = None,
    mixed: str | None = None,
) -> Guard:
    """Guards every thread of the process, until :func:`disable`.

    It takes the arguments of :func:`guard`, and raises the same errors. A second call replaces the first.

    Returns:
        The :class:`Guard` that is now in force.

    Example::

        >>> guard = dispatchguard.enable()
        >>> torch.ones(3, dtype=torch.float64, device="mps").sum().item()
        3.0
        >>> dispatchguard.disable()
        >>> {event.rule for event in guard.report.events}
        {'mps-float64'}
    """
    new = guard(device, rules, ignore, strict, verify, allow, float64, mixed)
    process.set(new)
    return new


def disable() -> None:
    """Ends the guard that :func:`enable` or ``DISPATCHGUARD=1`` began, if there is one.

    Tensors that need the guard, such as float64 ones, stay usable.

    Example::

        >>> guard = dispatchguard.enable()
        >>> x = torch.ones(2, dtype=torch.float64, device="mps")
        >>> dispatchguard.disable()
        >>> (x + x).tolist()
        [2.0, 2.0]
    """
    process.set(None)


def current() -> Guard | None:
    """Returns the guard that is in force, so that a program started with ``DISPATCHGUARD=1`` can read its report.

    Returns:
        This thread's innermost :func:`guard`, else the guard of the whole process, else ``None``.

    Example::

        >>> with dispatchguard.guard() as guard:
        ...     dispatchguard.current() is guard
        True
    """
    return scope.innermost_owner() or process.guard
