"""The workers' part of test_planted_faults.py: finds samples that reach a kernel, and runs them with it broken."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import harness
import opinfo_outcomes as outcomes
import standin_mps
import torch

import dispatchguard
from dispatchguard.probe import samples

KINDS = ("wrong", "tail", "complain")
_LAYOUTS = ("strided", "transposed", "offset")
_MOST_SAMPLES = 8
_ENOUGH_ELEMENTS = 8


@cache
def _cases(entry: str, dtype: str) -> list[samples.Case]:
    cases = samples.cases_of(entry, getattr(torch, dtype), _LAYOUTS, _MOST_SAMPLES)
    return cases + [case._replace(variant="in-place") for case in cases if case.entry.inplace_variant is not None]


def leads(entry: str, dtype: str, note: Any) -> dict[tuple[str, str], list[tuple[Any, ...]]]:
    """For each kernel and condition, the samples that reach it. The plainest sort first."""
    found: dict[tuple[str, str], list[tuple[Any, ...]]] = {}
    for at, case in enumerate(_cases(entry, dtype)):
        sizes = [tensor.numel() for tensor in case.tensors]
        if case.is_sparse or 0 in sizes:
            continue
        note(at)
        learns = case.variant != "in-place" and any(tensor.requires_grad for tensor in case.tensors)
        for backward in {False, learns}:
            with suppress(Exception):  # such as a kernel that the device lacks
                with standin_mps.trace() as reached:
                    case.run("mps", backward)
                kernels = {kernel for kernel, _, _ in reached}
                for kernel, operand, condition in reached:
                    is_own_dtype = operand is getattr(torch, dtype)
                    rank = not is_own_dtype, len(kernels), max(sizes, default=0) < _ENOUGH_ELEMENTS, dtype != "float32"
                    lead = rank, entry, dtype, at, backward, str(operand).removeprefix("torch.")
                    found.setdefault((kernel, condition), []).append(lead)
    return {key: sorted(each)[:3] for key, each in found.items()}


@contextmanager
def _broken(kernel: str, dtype: str, how: str) -> Iterator[None]:
    standin_mps.break_op(kernel, getattr(torch, dtype), how)
    try:
        yield
    finally:
        standin_mps.break_op(kernel, getattr(torch, dtype), "")


def _problem(case: samples.Case, backward: bool, expected: samples.Outcome, fault: tuple[str, str, str]) -> str | None:
    torch.mps.manual_seed(0)
    try:
        with _broken(*fault):
            actual = case.run("mps", backward)
        actual = outcomes.fetched(actual, "mps")
    except Exception as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0][:160]}"
    return outcomes.compare(case, actual, expected)[0]


def _firing(kernel: str, condition: str, found: list[tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """For each kind of fault, a sample that the bare device gets right without it and wrong with it."""
    chosen: dict[str, tuple[Any, ...]] = {}
    for _, entry, dtype, at, backward, operand in found:
        case = _cases(entry, dtype)[at]
        if len(chosen) == len(KINDS) or (reference := samples.on_cpu(case, backward)) is None:
            continue
        if _problem(case, backward, reference[0], (kernel, operand, "")):
            continue
        for kind in KINDS:
            trial = case, backward, reference[0], (kernel, operand, kind + condition)
            if kind not in chosen and _problem(*trial):
                chosen[kind] = trial
    return chosen


def verdicts(kernel: str, leads_by_condition: dict[str, list[Any]], interceptors: tuple[str, ...], note: Any) -> Any:
    """For each fault that fires: how it was planted, the interceptor, and what was still wrong under a new guard."""
    trials = [
        trial for condition, found in leads_by_condition.items() for trial in _firing(kernel, condition, found).values()
    ]
    for interceptor in interceptors:
        for case, backward, expected, fault in trials:
            label = f"{case.entry.full_name} {case}"[:160]
            note((fault[2], interceptor, label))
            # One enable() replaces the last, which is quicker than taking the hooks out between them.
            with dispatchguard.guard() if interceptor == "mode" else nullcontext():
                if interceptor == "hooks":
                    dispatchguard.enable()
                problems = (_problem(case, backward, expected, fault) for _ in range(2))  # the remedy must last
                problem = next((f"call {at + 1}: {text}" for at, text in enumerate(problems) if text), None)
            yield fault[2], interceptor, problem and f"{label}: {problem}"
        dispatchguard.disable()


harness.start_worker()
