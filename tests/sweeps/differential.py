"""Runs a random program on the CPU and under a guard, and shrinks it if the two can be told apart."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from harness import guarded, small_thresholds
from random_programs import make, namespace, program_for, tensors_of
from torch import Tensor

_ROUNDING = "rounding"
_ROUNDING_STEPS = 32
_MOST_ALIKE = 2  # shrinking takes far longer than finding

_shrunk: Counter[tuple[object, ...]] = Counter()


class Seen(NamedTuple):
    """All that a program can tell of its own run."""

    errors: dict[int, Exception]  # by line
    facts: dict[str, Any]
    values: dict[str, Tensor]


class Difference(NamedTuple):
    kind: str
    text: str


def observe(lines: list[str], device: str, before_line: Callable[[int], object] = int) -> Seen:
    names, versions, seen = namespace(device), {}, Seen({}, {}, {})
    for at, line in enumerate(lines):
        before_line(at)
        try:
            exec(line, names)
        except Exception as error:
            seen.errors[at] = error.with_traceback(None)
        for name, tensor in tensors_of(names).items():  # whether it rose: by how much differs among torch's devices
            if versions.get(name, tensor._version) != tensor._version:
                seen.facts[f"version of {name} rises in line {at + 1}"] = True
            versions[name] = tensor._version
    tensors = tensors_of(names)
    tensors |= {f"{name}.grad": t.grad for name, t in tensors.items() if t.is_leaf and t.grad is not None}
    first_with_storage, first_with_id = {}, {}
    for name, tensor in tensors.items():
        strides = [stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        facts = {
            "dtype": tensor.dtype,
            "shape": tuple(tensor.shape),
            "device": tensor.device.type == device,
            "strides": (strides, tensor.storage_offset()) if tensor.numel() else None,
            "identity": first_with_id.setdefault(id(tensor), name),
            "storage": first_with_storage.setdefault(tensor.untyped_storage()._cdata, name),
            "requires_grad": tensor.requires_grad,
            "lazy bits": (tensor.is_conj(), tensor.is_neg()),
        }
        seen.facts.update({f"{fact} of {name}": value for fact, value in facts.items()})
        try:
            seen.values[name] = tensor.detach().cpu().resolve_conj().resolve_neg()
        except Exception as error:
            seen.errors[len(lines)] = error.with_traceback(None)
    names.clear()
    return seen


def _said(error: Exception | None) -> str:
    return "no error" if error is None else f"{type(error).__name__}: {str(error).splitlines()[0][:160]}"


def difference(actual: Seen, expected: Seen) -> Difference | None:
    for at in sorted({*actual.errors, *expected.errors}):
        got, wanted = actual.errors.get(at), expected.errors.get(at)
        if wanted is None or not isinstance(got, type(wanted)):
            return Difference("error", f"line {at + 1} gives {_said(got)}; on the CPU, {_said(wanted)}")
    for fact in {**expected.facts, **actual.facts}:
        if (got := actual.facts.get(fact)) != (wanted := expected.facts.get(fact)):
            return Difference(fact.partition(" of ")[0], f"{fact}: {got}; on the CPU, {wanted}")
    rounded = None
    dtypes = [value.dtype for value in expected.values.values() if value.is_floating_point() or value.is_complex()]
    for name, wanted in expected.values.items():
        got = actual.values[name]
        if (is_same := (got == wanted) | (got.isnan() & wanted.isnan())).all():
            continue
        text = f"{name} holds {got[~is_same][:4].tolist()}; on the CPU, {wanted[~is_same][:4].tolist()}"
        if wanted.dtype not in dtypes or not _is_rounding(got[~is_same], wanted[~is_same], expected, dtypes):
            return Difference("values", text)
        rounded = Difference(_ROUNDING, text)
    return rounded


def _is_rounding(got: Tensor, wanted: Tensor, expected: Seen, dtypes: list[torch.dtype]) -> bool:
    def sizes(tensor: Tensor) -> Tensor:
        return tensor.to(torch.complex128).abs().flatten()

    # Terms may cancel, so rounding goes by the largest value about. Which sums overflow depends on their order.
    largest = torch.cat([torch.ones(1), *map(sizes, expected.values.values())]).nan_to_num(0, 0).max()
    bound = _ROUNDING_STEPS * max(torch.finfo(dtype).eps for dtype in dtypes) * largest
    gaps = sizes(got.to(torch.complex128) - wanted.to(torch.complex128))
    return bool(((gaps <= bound) | ~(got.isfinite() | wanted.isfinite())).all())


Test = Callable[[list[str]], Difference | None]


def differs(lines: list[str]) -> Difference | None:
    return difference(observe(lines, "mps"), observe(lines, "cpu"))


def _first_fault(lines: list[str], found: Difference, test: Test) -> tuple[list[str], Difference]:
    """The program up to a line that brings a difference. That may be rounding, which later lines can magnify."""
    same, differing = 0, len(lines)
    while differing - same > 1:
        if earlier := test(lines[: (middle := (same + differing) // 2)]):
            differing, found = middle, earlier
        else:
            same = middle
    return lines[:differing], found


def _shortest(lines: list[str], found: Difference, test: Test) -> tuple[list[str], Difference]:
    for at in reversed(range(len(lines) - 1)):
        made = re.findall(r"t\d+", lines[at].partition(" = ")[0]) if " = " in lines[at] else []
        if any(re.search(rf"\b{name}\b", line) for name in made for line in lines[at + 1 :]):
            continue
        if (still := test(shorter := lines[:at] + lines[at + 1 :])) and still.kind == found.kind:
            lines, found = shorter, still
    return lines, found


class Trial(NamedTuple):
    interceptor: str
    rules: tuple[str, ...]
    checks: bool  # the first-call checks could mend a faulty remedy, and so hide it
    small: bool

    @contextmanager
    def guard(self) -> Iterator[None]:
        options = {} if self.checks else {"verify": False}
        with small_thresholds(self.small), guarded(self.interceptor, rules=self.rules, **options):
            yield

    def differs_alone(self, lines: list[str]) -> Difference | None:
        with self.guard():
            actual = observe(lines, "mps")
        return difference(actual, observe(lines, "cpu"))


def _reduced(lines: list[str], found: Difference, test: Test) -> tuple[list[str], Difference, tuple[object, ...]]:
    lines, found = _first_fault(lines, found, test)
    likeness = found.kind, *re.findall(r"(\w+)\(", lines[-1])[:1], "out=" in lines[-1]
    _shrunk[likeness] += 1
    if found.kind != _ROUNDING and _shrunk[likeness] <= _MOST_ALIKE:
        lines, found = _shortest(lines, found, test)
    return lines, found, likeness


def findings(trial: Trial, seeds: range, note: Callable[[Any], object]) -> Iterator[tuple[Any, ...]]:
    """Each is a seed, lines, what differs, and what makes findings alike.

    One guard serves all the programs, so that what it keeps from one call meets the next.
    """
    programs = {seed: program_for(seed) for seed in seeds}
    expected = {seed: observe(lines, "cpu") for seed, lines in programs.items()}
    reduced, fleeting = {}, {}
    with trial.guard():
        for seed, lines in programs.items():
            actual = observe(lines, "mps", lambda at, seed=seed, lines=lines: note((seed, lines[: at + 1])))
            if (found := difference(actual, expected[seed])) is None or found.kind == _ROUNDING:
                continue
            if differs(lines):
                reduced[seed] = _reduced(lines, found, differs)
            else:
                fleeting[seed] = found
    for seed, found in fleeting.items():  # a first call may differ from later ones, so each try needs a new guard
        note((seed, lines := programs[seed]))
        if trial.differs_alone(lines):
            reduced[seed] = _reduced(lines, found, trial.differs_alone)
        else:
            reduced[seed] = lines, found._replace(text=f"after the batch's earlier programs, {found.text}"), ("later",)
    for seed, (lines, found, likeness) in reduced.items():
        if found.kind != _ROUNDING:
            yield seed, lines, found.text, likeness


def bare_difference(lines: list[str]) -> str | None:
    """What the stand-in itself does differently, as where torch's own code asks `is_mps`. A refusal is no excuse."""
    bare = observe(lines, "mps")
    refuses = any("MPS" in str(error) for error in bare.errors.values())
    return None if refuses or (found := difference(bare, observe(lines, "cpu"))) is None else found.text


def preamble() -> str:
    return f'import torch\nimport torch.nn.functional as F\n\ndevice = "mps"\n\n{inspect.getsource(make)}'
