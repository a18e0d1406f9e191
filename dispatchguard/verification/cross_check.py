"""One call on the device, checked against the same call on the CPU."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.intercept.checker import NOT_RUN, Kernel
from dispatchguard.intercept.state import raise_if_from_user, thread
from dispatchguard.policy.decide import is_plain_copy
from dispatchguard.policy.ops.axes import Operand, axes_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.roles import READS_DEVICE_LAYOUT, Role, is_overwritten, is_written
from dispatchguard.policy.policy import OpRules
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import cpu_kernel, transfer_for
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import proof, sampling, tolerances
from dispatchguard.verification.comparison import (
    Comparison,
    has_same_bytes,
    host_tensor,
    outputs_of,
)
from dispatchguard.verification.odd_values import has_non_finite_operand
from dispatchguard.verification.private_copies import Window, copied

log = logging.getLogger("dispatchguard")

T = TypeVar("T")

# What runs inside these exists for one device only, so the whole is all that the CPU can repeat.
_WHOLE_COMPOSITES = frozenset({"aten.convolution", "aten.convolution_backward"})
_UNINITIALISED = re.compile(r"empty|resize")
# Above this, a tensor that is only overwritten gets no private copy, and the memory around a view is not compared.
MAX_COPIED_ELEMENTS = 1 << 22
_MOST_REPEATS = 32  # of a small random draw

TOO_LARGE = "it is too large, and has no dimension to cut along"
FAILED = "the check failed"


class Scrutiny(NamedTuple):
    """How closely a check looks."""

    is_strict: bool = True  # for any difference beyond rounding, and not for gross ones only
    most_whole: int = sys.maxsize  # in elements; a larger call is compared by slices
    only_gross_numbers: bool = False  # for NaN, infinity and other integers only
    copies_operands: bool = False  # also those that the op only reads, which must come out as they went in


@dataclass
class Trial:
    """The outcome of one run on the device."""

    ran: Call  # on private copies of what the op writes, or the very call that was to be checked
    result: Any = NOT_RUN
    problem: str | None = None  # how the device is wrong
    obstacle: str | None = None  # why nothing was compared
    comparisons: list[Comparison] = field(default_factory=list)
    is_sliced: bool = False
    has_many_draws: bool = False

    @property
    def is_conclusive(self) -> bool:
        """Whether a kernel that is wrong throughout would have shown."""
        return self.has_many_draws or bool(own(self.ran, lambda: any(each.is_conclusive for each in self.comparisons)))

    @property
    def is_echo(self) -> bool:
        """Whether a kernel that returns its operand, or one value throughout, would have passed."""
        return bool(own(self.ran, lambda: any(each.is_echo() for each in self.comparisons)))

    def weak_operands(self) -> set[Operand]:
        return {operand for each in self.comparisons for operand in each.weak_operands()}

    def has_blind_spot(self) -> bool:
        return any(each.has_blind_spot() for each in self.comparisons)


def launches_kernel(rules: OpRules) -> bool:
    return rules.role in (Role.KERNEL, Role.TRANSFER) or rules.op.packet in _WHOLE_COMPOSITES


def is_dense_layout(call: Call) -> bool:
    return call.is_strided and not any(t.is_nested or t.is_quantized for _, t in call.tensors)


def is_mere_copy(rules: OpRules, call: Call) -> bool:
    """Whether the call computes nothing that could be compared. The checks themselves rest on plain copies."""
    if call.device is not None and call.device.type == "meta":
        return True
    if rules.role is Role.TRANSFER:
        return bool(call.get("non_blocking")) or is_plain_copy(call)
    return computes_nothing(rules.op)


def computes_nothing(op: Operator) -> bool:
    return bool(_UNINITIALISED.search(op.packet))


def obstacle_to(rules: OpRules, call: Call) -> str | None:
    """Why no call like this one can be compared with the CPU."""
    op = rules.op
    if not is_dense_layout(call):
        return "it has a sparse, nested or quantized operand"
    if not launches_kernel(rules) or is_mere_copy(rules, call):
        return "it computes nothing itself"
    # A library's kernel for all devices would only be compared with itself.
    if not (cpu_kernel(op) if op.namespace == "aten" else op.has_kernel("CPU")):
        return "the CPU has no kernel for it"
    if call.get("dropout_p") or (call.get("dropout") and call.get("train")):
        return "it mixes random draws into its sums"
    return "it reads what the device saved in a layout of its own" if READS_DEVICE_LAYOUT.search(op.packet) else None


class CrossCheck:
    """Runs a call on the device and compares it with the CPU, any number of times.

    An op that writes runs beside the call, on private copies, so a wrong write or an interrupt has nothing to undo.
    """

    def __init__(self, call: Call, scrutiny: Scrutiny = Scrutiny()) -> None:  # noqa: B008 - immutable
        self.call = call
        self.scrutiny = scrutiny
        written = [(argument, tensor) for argument, tensor in call.tensors if is_written(call, argument)]
        read = {t.untyped_storage() for argument, t in call.tensors if not is_overwritten(call, argument)}
        # Running such a call again mends it, so it is spared a copy.
        is_overwriting = all(is_overwritten(call, each) and t.untyped_storage() not in read for each, t in written)
        is_large = sum(tensor.numel() for _, tensor in written) > MAX_COPIED_ELEMENTS
        self.is_beside = scrutiny.copies_operands or (bool(written) and not (is_overwriting and is_large))

    @cached_property
    def whole(self) -> Comparison:
        return Comparison(self.call, self.scrutiny.is_strict, knows_earlier=self.is_beside)

    def run(self, kernel: Kernel, draws_for_user: bool = False) -> Trial:
        """Raises what the kernel raises. Unless it `draws_for_user`, it moves no random stream."""
        if self.is_beside and self._is_too_large():
            return Trial(self.call, obstacle=TOO_LARGE)
        if (prepared := own(self.call, partial(self._prepare, draws_for_user))) is None:
            return Trial(self.call, obstacle=FAILED)
        trial, surroundings = Trial(prepared[0]), prepared[1]
        trial.result = kernel(trial.ran)

        def compare() -> bool:
            try:
                return self._compare(trial, surroundings)
            except NotImplementedError:  # such as `histc` of integers; another try would end alike
                trial.obstacle = "the CPU has no kernel for it"
                raise

        if trial.result is not NotImplemented and not own(self.call, compare):
            trial.obstacle = trial.obstacle or FAILED
        return trial

    def _is_too_large(self) -> bool:
        most = max(self.scrutiny.most_whole, sampling.MAX_ELEMENTS)
        return sampling.elements(self.call, []) > most and not axes_of(self.call)

    def _prepare(self, draws_for_user: bool) -> tuple[Call, list[tuple[Window, Any]]]:
        call = self.call if draws_for_user else with_own_generator(self.call)
        if not self.is_beside:
            return call, []
        copies_all = self.scrutiny.copies_operands
        call, windows = copied(call, lambda argument, _: copies_all or is_written(self.call, argument))
        small = (each for each in windows if each.elements.numel() <= MAX_COPIED_ELEMENTS)
        with_room = [each for each in small if copies_all or each.elements.numel() > each.views[0][1].numel()]
        surroundings = [(window, window.elements.to("cpu", copy=True)) for window in with_room]
        return call, surroundings

    def difference(self, result: Any) -> str | None:
        """How this result of the call is wrong."""
        self._compare(trial := Trial(self.call, result), [])
        return trial.problem

    def _compare(self, trial: Trial, surroundings: list[tuple[Window, Any]]) -> bool:
        result, scrutiny = trial.result, self.scrutiny
        results = list(result) if isinstance(result, tuple) else [result] * bool(self.call.op.result_count)
        is_resized = _is_resized(self.call, trial.ran)
        outs = {each.name: trial.ran[each.name] for each in self.call.op.written if each.is_out and is_resized}
        whole = sampling.Slice(self.call.replace(**outs) if outs else self.call, trial.ran, results)
        try:
            is_small = sampling.elements(trial.ran, results) <= scrutiny.most_whole
            parts = [whole] if is_small else list(sampling.slices_of(whole))
        except sampling.WrongShape as error:
            trial.problem = str(error)
            return True
        if not parts:
            trial.obstacle = TOO_LARGE
        for part in parts:
            trial.is_sliced = part is not whole
            is_infinite = partial(has_non_finite_operand, self.call)
            trial.comparisons.append(
                Comparison(part.before, scrutiny.is_strict, part.whole, is_infinite, self.is_beside and not is_resized)
                if trial.is_sliced
                else self.whole
            )
            outputs = outputs_of(part.after, tuple(part.results))
            if problem := trial.comparisons[-1].difference(outputs, scrutiny.only_gross_numbers):
                trial.problem = f"in a slice, {problem}" if trial.is_sliced else problem
                return True
        if not is_resized and any(self._wrote_outside(trial.ran, *each) for each in surroundings):
            trial.problem = "it wrote to memory outside its results"
        return True

    def _wrote_outside(self, ran: Call, window: Window, before: Any) -> bool:
        after = window.elements.cpu()
        for _, view in window.views:
            if any(view is tensor and is_written(ran, argument) for argument, tensor in ran.tensors):
                core = raw_bytes.unexpanded(view)
                raw_bytes.copy_bits(window.over(before, core), window.over(after, core))
        return not has_same_bytes(before, after)

    def draw_more(self, kernel: Kernel, trial: Trial) -> None:
        """A small draw says little of a distribution, so it is repeated from a generator of the check's own."""
        if not uses_randomness(self.call) or "generator" not in self.call.op.arguments or not trial.comparisons:
            return
        if trial.problem or trial.is_sliced:
            return

        def draw() -> None:
            comparison, count = trial.comparisons[0], outputs_of(trial.ran, trial.result)[0].numel()
            if not 0 < count < tolerances.MAX_DRAWS // 2:
                return
            seeds = range(min(tolerances.MAX_DRAWS // count, _MOST_REPEATS))
            call = with_own_generator(copied(self.call, lambda argument, _: is_written(self.call, argument))[0])
            draws: Any = [host_tensor(outputs_of(call, kernel(call))[0].clone()) for _ in seeds]
            expected = torch.stack(list(map(comparison.draws, seeds)))
            trial.problem = tolerances.distribution_difference(torch.stack(draws), expected)
            trial.has_many_draws = proof.tells(expected)

        own(self.call, draw)


def _is_resized(call: Call, ran: Call) -> bool:
    pairs = zip(call.tensors, ran.tensors, strict=True)
    return any(given.shape != made.shape or given.stride() != made.stride() for (_, given), (_, made) in pairs)


def with_own_generator(call: Call) -> Call:
    if not uses_randomness(call) or "generator" not in call.op.arguments:
        return call
    return call.replace(generator=torch.Generator(transfer_for(call).device).manual_seed(0))


def own(call: Call, work: Callable[[], T]) -> T | None:
    """Does a check's own work, or returns None: a check that fails must not stop the user's call."""
    try:
        return thread.run_as_own(work, trial=True)
    except Exception as error:
        if call.op.namespace == "aten":  # a library's kernel is the user's code too
            raise_if_from_user(error)
        log.debug("dispatchguard: %s is not checked: %s", call, error, exc_info=True)
        return None
