"""Compares what a whole OpInfo sample gave on the device and on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.dispatch import QuietMode
from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.probe.samples import Case, Outcome
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import tolerances
from dispatchguard.verification.invariants import invariant_of


def fetched(outcome: Outcome, device: str) -> Outcome:
    def fetch(value: Any) -> Any:
        if isinstance(value, Tensor) and value.device.type != device:
            raise AssertionError(f"a result is on {value.device}")
        return value.detach().cpu() if isinstance(value, Tensor) else value

    return Outcome(*([fetch(value) for value in values] for values in outcome))


def _dense(values: list[Any]) -> list[Any]:
    values = [torch.tensor(value) if isinstance(value, float | complex) else value for value in values]
    return [value.detach().cpu().to_dense() if isinstance(value, Tensor) else value for value in values]


class _Calls(QuietMode):
    """Lists the ATen calls behind a sample."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Call, list[Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(operator_of(func), args, kwargs or {})
        result = call.run()
        self.made.append((call, list(tensors_in(result))))
        return result


def compare(case: Case, actual: Outcome, expected: Outcome) -> tuple[str | None, str]:
    """The first difference, and what could be compared: values, invariants, distribution or form."""
    got, wanted = (_dense([*outcome.outputs, *outcome.gradients]) for outcome in (actual, expected))
    if len(got) != len(wanted):
        return f"{len(got)} results where the CPU has {len(wanted)}", "form"
    count = len(expected.outputs)
    pairs = {}
    for at, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        label = f"output {at}" if at < count else f"gradient {at - count}"
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            pairs[label] = ours, theirs
            if problem := tolerances.form_difference(ours, theirs):
                return f"{label}: {problem}", "form"
        elif isinstance(ours, Tensor) or isinstance(theirs, Tensor) or ours != theirs:
            return f"{label} is {ours!r} where the CPU's is {theirs!r}", "values"
    if "empty" in case.entry.name:  # uninitialised
        return None, "form"
    epsilon = tolerances.epsilon_of(tensor.dtype for tensor in case.tensors)
    if (problem := _first_difference(pairs, epsilon)) is None:
        return None, "values"
    return _second_opinion(case, got[:count], wanted[:count], epsilon) or (problem, "values")


def _first_difference(pairs: dict[str, tuple[Tensor, Tensor]], epsilon: float) -> str | None:
    for label, pair in pairs.items():
        if problem := tolerances.describe(tolerances.far_elements(*pair, epsilon), *pair):
            return f"{label}: {problem}"
    return None


def _second_opinion(case: Case, got: list[Any], wanted: list[Any], epsilon: float) -> tuple[str | None, str] | None:
    """Values may rightly differ where the sample draws random numbers, or is one op with several right answers."""
    with _Calls() as calls:
        outputs = case.run("cpu", backward=False).outputs
    if drawing := [results for call, results in calls.made if uses_randomness(call)]:
        if len(drawing) > 1 or drawing[0][0].shape != wanted[0].shape:
            return None, "form"  # what is computed from draws need not be independent draws itself
        return tolerances.distribution_difference(got[0], wanted[0]), "distribution"
    pairs = {f"output {at}": pair for at, pair in enumerate(zip(got, wanted, strict=True))}
    if not all(isinstance(value, Tensor) for value in wanted) or _first_difference(pairs, epsilon) is None:
        return None  # only a gradient differs
    for call, results in calls.made:
        if (invariant := invariant_of(call)) and list(map(id, results)) == list(map(id, outputs)):
            try:
                common = zip(invariant(call, got), invariant(call, wanted), strict=True)
            except (RuntimeError, IndexError):  # such as an index out of range
                return None
            return _first_difference({f"invariant {at}": pair for at, pair in enumerate(common)}, epsilon), "invariants"
    return None
