"""The check of one run of a compiled graph, from its trials to the user's result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import NoTorchFunction, modes_lifted
from dispatchguard._torch.operators import operator_of
from dispatchguard._util import first_line
from dispatchguard.errors import GuardError
from dispatchguard.graphs.compile import own_inputs
from dispatchguard.graphs.compile.difference import Difference, difference
from dispatchguard.graphs.compile.eager_graph import EagerGraph
from dispatchguard.intercept.engine import Engine
from dispatchguard.intercept.mode import scope
from dispatchguard.intercept.state import thread
from dispatchguard.policy.ops.call import Call
from dispatchguard.remedies import raw_bytes
from dispatchguard.report.recorder import Recorder
from dispatchguard.verification.private_copies import copied

log = logging.getLogger("dispatchguard")

T = TypeVar("T")

# It is never run. As a call of it, a graph's run has shapes, a class and private copies, as any op's call has.
_library = torch.library.Library("dispatchguard", "FRAGMENT")
_library.define("graph(str key, Device device, Tensor[] tensors, int[] sizes) -> ()")
GRAPH = operator_of(torch.ops.dispatchguard.graph.default)


def call_of(graph: EagerGraph, device: torch.device, inputs: list[Any]) -> Call:
    tensors, sizes = ([each for each in inputs if isinstance(each, kind)] for kind in (Tensor, int))
    return Call(GRAPH, (graph.key, device, tensors, sizes), {})


class Ending(NamedTuple):
    """With a problem, there is no result: the inputs and the random streams are as they were before the run."""

    result: Any = None
    problem: str = ""
    is_confirmed: bool = False
    found: Difference | None = None  # None: the check failed


@lru_cache(maxsize=8)
def _unreported(engine: Engine) -> Engine:
    return Engine(engine.caches, Recorder(), engine.track, engine.options._replace(strict=False), engine.checker)


def is_the_codes_fault(error: Exception) -> bool:
    is_transient = isinstance(error, MemoryError | torch.AcceleratorError) or "out of memory" in str(error)
    return not is_transient and not isinstance(error, GuardError)


@dataclass
class GraphCase:
    """The user's own run is compared. Every other run is on copies of what it writes, and leaves the streams alone."""

    graph: EagerGraph
    engine: Engine
    device: torch.device
    inputs: list[Any]
    compiled: Callable[[list[Any]], Any]
    overwritten: Collection[int]  # positions: the inputs that the graph writes, and those that its code may reuse
    may_repeat: bool  # not a CUDA graph, whose next run overwrites the results of earlier ones
    recording: Callable[[], AbstractContextManager[Any]]  # if the process ends inside it, the next one knows
    users_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._module = torch.get_device_module(self.device.type)
        self._streams = self.graph.draws and (torch.get_rng_state(), self._module.get_rng_state(self.device))

    def _set_streams(self, states: Any) -> None:
        if states:
            torch.set_rng_state(states[0])
            self._module.set_rng_state(states[1], self.device)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Its ops are guarded and checked, but the report, `strict` and the user's modes know nothing of them."""
        with modes_lifted(), NoTorchFunction():
            scope.enter(engine := _unreported(self.engine))
            states = self._streams and (torch.get_rng_state(), self._module.get_rng_state(self.device))
            try:
                yield
            finally:
                self._set_streams(states)
                scope.leave(engine)

    def _attempt(self, work: Callable[[], T], is_own: bool = False) -> T | None:
        """A check that fails must not stop the user's run."""
        try:
            with self._aside():
                return thread.run_as_own(work, guarded=True, trial=True) if is_own else work()
        except torch.AcceleratorError:
            raise
        except Exception:
            log.debug("dispatchguard: the check of graph %s failed", self.graph.key, exc_info=True)
            return None

    def _copies(self, inputs: list[Any], positions: Collection[int]) -> list[Any]:
        wanted, call = {id(inputs[at]) for at in positions}, call_of(self.graph, self.device, inputs)
        made = iter(thread.run_as_own(partial(copied, call, lambda _, tensor: id(tensor) in wanted))[0]["tensors"])
        return [next(made) if isinstance(each, Tensor) else each for each in inputs]

    def run_recorded(self, inputs: list[Any]) -> Any:
        with self.recording():
            result = self.compiled(inputs)
            self._module.synchronize()
        return result

    def _trial(self, inputs: list[Any]) -> Difference | None:
        def run() -> Difference:
            after = self._copies(inputs, self.overwritten)
            return difference(self.graph, inputs, after, self.run_recorded(list(after)))

        return self._attempt(run)

    def _own_inputs(self, positions: list[int], is_signed: bool, keeps_telling_values: bool) -> list[Any]:
        inputs = self._copies(self.inputs, positions)
        for at in positions:
            own_inputs.fill(inputs[at], at, is_signed, keeps_telling_values)
        return inputs

    def on_own_values(self, weak: list[int] | None = None) -> Difference | None:
        """In the weak inputs, or in all. It has a problem only if that shows twice. None: they could not be tried."""
        found, positions = None, own_inputs.replaceable(self.graph) if weak is None else weak
        for is_signed in (True, False) if self.may_repeat else ():  # a root or a logarithm needs the second
            inputs = self._attempt(partial(self._own_inputs, positions, is_signed, weak is not None), is_own=True)
            if inputs is None or (found := self._trial(inputs)) is None:
                return None
            if found.problem:
                return found if (again := self._trial(inputs)) and again.problem else None
            if found.is_conclusive and found.is_all_finite:
                break
        return found

    def run(self) -> Ending:
        """Raises what the compiled code raises, unless it does so twice."""
        weak = self._attempt(lambda: [at for at, each in enumerate(self.inputs) if own_inputs.is_weak(each)], True)
        free = set(own_inputs.replaceable(self.graph)).intersection(weak or ())
        # These go first, so that the results of two runs are never held together.
        told = self.on_own_values(sorted(free)) if free else None
        if told and told.problem:
            return Ending(problem=told.problem, is_confirmed=True)
        before = self._attempt(partial(self._copies, self.inputs, self.overwritten))
        started = perf_counter()
        try:
            result = self.run_recorded(list(self.inputs))
        except Exception as error:
            if before is None or not is_the_codes_fault(error) or not self._raises_again(before, type(error)):
                raise
            self._undo(before)
            return Ending(problem=f"it raised {type(error).__name__}: {first_line(error)}", is_confirmed=True)
        self.users_seconds = perf_counter() - started
        if before is None or not (found := self._attempt(partial(difference, self.graph, before, self.inputs, result))):
            return Ending(result)
        if found.problem:
            del result
            again = self._trial(before) if self.may_repeat else None
            self._undo(before)
            return Ending(problem=found.problem, is_confirmed=bool(again and again.problem))
        if weak is None:
            return Ending(result)
        is_told = bool(told and told.is_conclusive)
        is_seen = (is_told or found.is_conclusive) and not self._is_blind({*weak} - free if is_told else {*weak})
        return Ending(result, found=found._replace(is_conclusive=is_seen))

    def _is_blind(self, weak: set[int]) -> bool:
        """Whether inputs that stayed weak leave too much unseen. A new model's biases, or labels, do not."""
        tensors = {at: each for at, each in enumerate(self.inputs) if isinstance(each, Tensor) and each.numel() > 1}
        floats = {at for at, each in tensors.items() if each.is_floating_point()}
        tokens = {at for at, each in tensors.items() if at not in floats and (each.dim() > 1 or not floats)}
        if any(kind and kind <= weak for kind in (floats, tokens)):
            return True
        return any(tensors[at].dim() > 1 for at in floats & weak)

    def _raises_again(self, before: list[Any], kind: type[Exception]) -> bool:
        def run() -> bool:
            inputs = self._copies(before, self.overwritten)
            try:
                self.run_recorded(inputs)
            except kind:
                return True
            return False

        return bool(self._attempt(run))

    def _undo(self, before: list[Any]) -> None:
        def restore() -> None:
            for at in self.overwritten:
                if isinstance(tensor := self.inputs[at], Tensor):
                    raw_bytes.copy_bits(raw_bytes.unexpanded(tensor), raw_bytes.unexpanded(before[at]))

        with self._aside():
            thread.run_as_own(restore)
        self._set_streams(self._streams)
