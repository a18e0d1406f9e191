"""Decides which runs of a compiled graph are checked, and has the graph run eagerly if its code is faulty."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.fx import GraphModule

from dispatchguard._torch import fx
from dispatchguard._torch.dispatch import NoTorchFunction
from dispatchguard._util import first_line
from dispatchguard.errors import GuardError
from dispatchguard.graphs.compile.eager_graph import EagerGraph
from dispatchguard.graphs.compile.graph_case import GRAPH, Ending, GraphCase, call_of, is_the_codes_fault
from dispatchguard.intercept import threads
from dispatchguard.intercept.active import active_engine
from dispatchguard.intercept.engine import Engine
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.policy import ABORTED, MISMATCH
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.report.location import users_line
from dispatchguard.verification.case import PROVES_LITTLE
from dispatchguard.verification.cross_check import FAILED, Scrutiny
from dispatchguard.verification.examination import Examination
from dispatchguard.verification.findings import Finding
from dispatchguard.verification.keys import Keys
from dispatchguard.verification.verifier import Verifier

_WRONG = Entry(id=MISMATCH.id, reason="Its compiled code failed a check, so it runs eagerly:")
_ABORTS = Entry(id=ABORTED.id, reason="An earlier run ended inside its compiled code, so it runs eagerly:")
_ALL_RANDOM = "each of its results rests on a random draw"
_DOES_NOT_COMPILE = "it did not compile"
_DAY = 24 * 3600
_MAX_REMEMBERED = 4096
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class Pair:
    """What a forward graph and its backward graph share. Compiled code needs what compiled code has saved."""

    backend: str
    records_cuda_graphs: bool
    forward: CheckedGraph | None = None
    ran_eagerly: bool = False  # the forward graph, in its last run


class CheckedGraph:
    """One graph's compiled code, which is trusted at a shape once it has agreed there with the graph run eagerly.

    Generated kernels bypass the dispatcher, so no check of an op meets them.
    """

    def __init__(self, module: GraphModule, pair: Pair, is_backward: bool) -> None:
        self.graph, self._pair, self._is_backward = EagerGraph(module, pair.backend), pair, is_backward
        self._code: Callable[..., Any] | None = None
        self._fault: Finding | None = None  # why there is no code, or why it last did not run
        self._numbers, self._tensors = self.graph.size_inputs()
        written = [at for at, node in enumerate(self.graph.inputs) if node in self.graph.written]
        self._overwritten = {*written, *(fx.donated_inputs() if is_backward else ())}
        self._checker: object = None  # the one that the next two hold for
        self._settled: set[Hashable] = set()
        self._postponed: set[Hashable] = set()
        if not is_backward:
            pair.forward = self

    def compile(self, compiler: Callable[[], Any]) -> Callable[..., Any]:
        """Returns the compiler's function, or the eager graph where there is none to be had."""
        engine = active_engine()
        verifier = self._verifier(engine)
        if engine and verifier and (fault := self._stored_fault(engine, verifier)) and not fault.shows_on:
            self._fault = fault
            return fx.boxed(self.graph.run)
        try:
            self._code = code = compiler()
        except Exception as error:
            if not verifier or MISMATCH.id in engine.policy.ignore or fx.steers_dynamo(error):  # type: ignore[union-attr]
                raise
            # Only for a day, since a missing toolchain or a full disk looks the same.
            fault = replace(self._finding(), reason=_DOES_NOT_COMPILE, until=time.time() + _DAY)
            problem = f"{_DOES_NOT_COMPILE} ({type(error).__name__}: {first_line(error)})"
            self._condemn(verifier, fault, problem, is_lasting=is_the_codes_fault(error))
            return fx.boxed(self.graph.run)
        return code

    def _device(self, engine: Engine) -> torch.device | None:
        return next((each for each in self.graph.devices if each.type in engine.policy.target.device_types), None)

    def _verifier(self, engine: Engine | None) -> Verifier | None:
        return engine.checker if engine and isinstance(engine.checker, Verifier) and self._device(engine) else None

    def _stored_fault(self, engine: Engine, verifier: Verifier) -> Finding | None:
        fault = verifier.findings.faults.get(self.graph.key)
        return None if fault is None or _entry_for(fault).id in engine.policy.ignore else fault

    def _finding(self, shape: str = "") -> Finding:
        return Finding(GRAPH.qualified_name, self.graph.key, "wrong", shape, location="{}:{}".format(*users_line()[0]))

    def _sizes(self, inputs: list[Any]) -> Hashable:
        return *[inputs[at] for at in self._numbers], *[inputs[at].shape for at in self._tensors]

    def is_settled(self, engine: Engine | None, inputs: list[Any]) -> bool:
        """Whether the code may simply run. A warm call asks nothing else."""
        if self._fault is not None or (self._is_backward and self._pair.ran_eagerly):
            return False
        if not self._is_backward:
            self._pair.ran_eagerly = False
        if engine is None or engine.checker is None:
            return True
        if engine.checker is not self._checker:
            return False
        sizes = self._sizes(inputs) if self._numbers or self._tensors else ()
        return sizes in self._settled or (sizes in self._postponed and engine.checker.is_out_of_time())

    def run(self, engine: Engine | None, inputs: list[Any]) -> Any:
        """For a run that is not settled. It clears `inputs`."""
        verifier = self._verifier(engine)
        if engine is None or verifier is None:
            if engine is not None and self._fault is None:
                self._remember(engine.checker, self._sizes(inputs), is_settled=True)
            is_eager = self._code is None or (engine is None and self._fault) or self._follows_eager_run()
            return self._run_eagerly(inputs) if is_eager else self._run_code(inputs)
        fault = self._stored_fault(engine, verifier) if self._code else self._fault
        if fault and self._code and fault.shows_on and fault.key not in verifier.memory.problems:
            fault = self._retry(engine, verifier, fault, inputs)
        self._fault = fault
        if fault is not None:
            self._report(engine, fault, verifier.memory.problems.get(fault.key, ""))
            return self._run_eagerly(inputs)
        if self._follows_eager_run() or (engine.options.verify == "all" and self._can_run_eagerly()):
            return self._run_eagerly(inputs)
        return self._run_checked(engine, verifier, inputs)

    def _follows_eager_run(self) -> bool:
        return self._is_backward and self._pair.ran_eagerly

    def _can_run_eagerly(self) -> bool:
        return not self._is_backward or self._pair.ran_eagerly or not self.graph.repeats_draws

    def _run_code(self, inputs: list[Any]) -> Any:
        assert self._code is not None
        self._pair.ran_eagerly &= self._is_backward
        return self._code(inputs) if fx.is_boxed(self._code) else self._code(*inputs)

    def _run_eagerly(self, inputs: list[Any]) -> Any:
        if not self._can_run_eagerly():
            raise GuardError(
                "The compiled code of a backward graph is faulty, and only it can repeat the random numbers that its "
                f"forward graph drew. Run the step again: both graphs now run eagerly. [{MISMATCH.id}]"
            )
        self._pair.ran_eagerly |= not self._is_backward
        return self.graph.run(inputs)

    def _remember(self, checker: object, sizes: Hashable, is_settled: bool) -> None:
        if checker is not self._checker or len(self._settled) + len(self._postponed) > _MAX_REMEMBERED:
            self._checker, self._settled, self._postponed = checker, set(), set()
        (self._settled if is_settled else self._postponed).add(sizes)

    def _case(self, engine: Engine, verifier: Verifier, inputs: list[Any]) -> tuple[GraphCase, Call, Keys] | None:
        """None while the run is being traced or captured, when nothing can be read."""
        device = self._device(engine)
        assert device is not None
        is_capturing = getattr(verifier.memory.device, "is_current_stream_capturing", bool)()
        if is_capturing or any(isinstance(each, Tensor) and type(each) not in _PLAIN for each in inputs):
            return None
        keys = Keys(call := call_of(self.graph, device, inputs))

        def recording() -> Any:
            return verifier.findings.recording(replace(self._finding(), kind="aborts"))

        may_repeat = not self._pair.records_cuda_graphs
        case = GraphCase(self.graph, engine, device, inputs, self._run_code, self._overwritten, may_repeat, recording)
        return case, call, keys

    def _run_checked(self, engine: Engine, verifier: Verifier, inputs: list[Any]) -> Any:
        memory, tally, started, sizes = verifier.memory, verifier.tally, time.perf_counter(), self._sizes(inputs)
        if (made := self._case(engine, verifier, inputs)) is None:
            return self._run_code(inputs)
        case, call, keys = made
        is_extra = not verifier.is_thorough and memory.is_settled(keys.signature)
        if (is_seen := memory.is_settled(keys.shape)) or (is_extra and verifier.is_out_of_time()):
            self._remember(verifier, sizes, is_seen)
            del made, case, call, keys  # they hold inputs that the code frees as it goes
            return self._run_code(inputs)
        case.inputs = list(inputs)
        if (obstacle := self.graph.obstacle(engine.policy)) or MISMATCH.id in engine.policy.ignore:
            result = case.run_recorded(inputs)
            memory.conclude(keys, "unchecked", obstacle) if obstacle else memory.count_tries(keys.shape)
            return result
        inputs.clear()
        tally.checks += 1
        earlier = tally.seconds
        try:
            ending = case.run()
            if not ending.problem:
                memory.conclude(keys, *_conclusion(ending))
                verifier.findings.mark_survived(_of_whole_graph(keys, self.graph.key))
                return ending.result
            return self._suspect(verifier, case, call, keys, ending)
        finally:
            seconds = time.perf_counter() - started - case.users_seconds
            tally.seconds = earlier + seconds  # which includes the checks of its ops
            tally.budget.charge(seconds * is_extra)

    def _suspect(self, verifier: Verifier, case: GraphCase, call: Call, keys: Keys, ending: Ending) -> Any:
        memory, fault = verifier.memory, replace(self._finding(keys.shape), until=time.time() + 7 * _DAY)
        # Another thread may have changed an input between the two runs.
        is_excused = not ending.is_confirmed and case.may_repeat and threads.has_others()
        memory.strikes[fault.key] += not is_excused
        is_real = ending.is_confirmed or memory.strikes[fault.key] > 1
        with NoTorchFunction():
            is_real = is_real and Examination(call, Scrutiny(), Call.run, nullcontext, bool).is_device_sound()
        if is_real and (told := case.on_own_values()) and told.problem:
            fault = replace(fault, shows_on="own values", until=None)
        # If the eager graph raises too, the mistake is the program's.
        result = self._run_eagerly(case.inputs) if self._can_run_eagerly() else None
        if is_real or not self._can_run_eagerly():
            self._condemn(verifier, fault, ending.problem, is_lasting=is_real)
        else:
            memory.count_tries(keys.shape, count=is_excused)
        if not is_excused:
            self._report(case.engine, fault, ending.problem)
        return result if self._can_run_eagerly() else self._run_eagerly(case.inputs)

    def _condemn(self, verifier: Verifier, fault: Finding, problem: str, is_lasting: bool) -> None:
        self._fault = fault
        verifier.memory.problems[fault.key] = problem
        verifier.findings.add(fault, is_lasting)
        if self._is_backward and self.graph.repeats_draws and (forward := self._pair.forward):
            lasting = replace(fault, key=forward.graph.key, shows_on="", until=time.time() + 7 * _DAY)
            forward._condemn(verifier, lasting, "its backward graph is faulty", is_lasting)

    def _retry(self, engine: Engine, verifier: Verifier, fault: Finding, inputs: list[Any]) -> Finding | None:
        """Tries a fault of an earlier run on the guard's own values, once. None: it has gone, and is lifted."""
        made = self._case(engine, verifier, inputs)
        if made is None or made[2].shape != fault.shape or self._follows_eager_run():
            return fault
        verifier.memory.problems[fault.key] = ""
        verifier.tally.checks += 1
        for _ in range(2):
            if (told := made[0].on_own_values()) is None or told.problem or not told.is_conclusive:
                verifier.memory.problems[fault.key] = told.problem if told else ""
                return fault
        verifier.findings.add(Finding(fault.op, fault.key, "lifted"))
        return None

    def _report(self, engine: Engine, fault: Finding, problem: str) -> None:
        name = f"{'backward' if self._is_backward else 'compiled'} graph {self.graph.key[:6]}"
        detail = f"at {fault.location}" if fault.kind == "aborts" else problem or f"{fault.reason} in an earlier run"
        engine.recorder.record(name, _entry_for(fault), "eager", f"{detail.strip().rstrip('.')}.")


def _entry_for(fault: Finding) -> Entry:
    return _ABORTS if fault.kind == "aborts" else _WRONG


def _conclusion(ending: Ending) -> tuple[Any, str]:
    if (found := ending.found) is None:
        return "inconclusive", FAILED
    if not found.is_comparable:
        return "unchecked", _ALL_RANDOM
    return ("healthy", "") if found.is_conclusive else ("inconclusive", PROVES_LITTLE)


def _of_whole_graph(keys: Keys, key: str) -> Keys:
    whole = copy.copy(keys)
    whole.signature = key
    return whole
