"""What `dispatchguard diagnose` says: its progress, the first op that went wrong, and one verdict."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic

import torch
from rich.filesize import decimal

from dispatchguard._util import printable
from dispatchguard.diagnosis.causes import Kind
from dispatchguard.diagnosis.places import Place
from dispatchguard.diagnosis.shrinking import MAX_BYTES, Written
from dispatchguard.diagnosis.spread import Origin
from dispatchguard.diagnosis.watch import Fault, Watch
from dispatchguard.policy.ops.call import dtype_name
from dispatchguard.report.events import FAULTS_FOUND

_FIRST_PAUSE, _LONGEST_PAUSE = 3.0, 60.0  # seconds between two lines of progress
_MOST_REASONS, _MOST_OPS = 5, 6


def tell(text: str) -> None:
    """On the command's own stderr: the program may have pointed `sys.stderr` at a log, or at nothing."""
    with suppress(OSError, ValueError, AttributeError):  # the program may have closed or removed either stream
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        print("\n".join(map(printable, text.split("\n"))), file=sys.__stderr__ or sys.stderr, flush=True)


class Progress:
    """Prints a line of progress now and then. Whole lines leave the program's own progress bars readable."""

    def __init__(self) -> None:
        self._started, self._pause, self._has_told = monotonic(), _FIRST_PAUSE, False
        self._next = self._started + self._pause

    def __call__(self, watch: Watch) -> None:
        if (now := monotonic()) < self._next and (self._has_told or not watch.faults):
            return
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._next, self._has_told = now + self._pause, bool(watch.faults)
        found = next((f"{each.place.op} went wrong; Ctrl-C gives the answer now" for each in _findings(watch)), None)
        seconds = now - self._started
        tell(f"dispatchguard: {_compared(watch):,} calls compared in {seconds:.0f} s; {found or 'nothing so far'}")


def _compared(watch: Watch) -> int:
    return sum(tally.checks - tally.uncompared_calls for tally in watch.tallies)


def _findings(watch: Watch) -> list[Fault | Origin]:
    origins = [each for each in watch.spread.harmful if not each.is_skipped][:1]
    return sorted([*watch.faults.values(), *origins], key=lambda each: each.order)


def answer(watch: Watch) -> str:
    if not (findings := _findings(watch)):
        return "\n".join(["dispatchguard: Nothing was found.", *_mended(watch), *_coverage(watch), *_harmless(watch)])
    first, *later = findings
    headline, lines = _device_is_wrong(first) if isinstance(first, Fault) else _not_finite(first)
    lines = [f"dispatchguard: {headline}", "", *_place(first.place), "", *lines]
    for each in later:
        if isinstance(each, Fault):
            program = f" {_shown(each.program.program)} shows it." if each.program.program else ""
            lines.append(f"Later, the device was wrong in {_briefly(each.place)}. That was mended.{program}")
            lines += _operands(each.program)
        else:
            lines.append(f"Later, {each.made} began in {_briefly(each.place)}: {each.cause.kind.value}.")
    return "\n".join(line.replace("\n", "\\n") for line in lines)  # a name may hold a line break


def _place(place: Place) -> Iterator[str]:
    yield f"  op:      {place.call}"
    if place.node:
        yield f"  pass:    backward, in {place.node}; the module and the line are those of the forward pass"
    if place.module is not None:
        yield f"  module:  {f'{place.module} ({place.kind}) of ' if place.module else ''}{place.model}"
    yield f"  line:    {_line(place)}    {linecache.getline(*place.line).strip()[:120]}".rstrip()
    if place.library:
        yield f"  library: {place.library}"
    yield f"  call:    number {place.number} at this place"


def _line(place: Place) -> str:
    return f"{_shown(Path(place.line[0]))}:{place.line[1]}"


def _shown(path: Path) -> str:
    with suppress(OSError, ValueError):
        return str(path.relative_to(os.getcwd()))
    return str(path)


def _briefly(place: Place) -> str:
    module = "" if place.module is None else f", in {place.module or place.model}"
    return f"{place.op}{module}, {'in the backward pass of' if place.node else 'at'} {_line(place)}"


def _device_is_wrong(fault: Fault) -> tuple[str, list[str]]:
    if fault.is_stored():
        future = "It has been mended, and later runs with DISPATCHGUARD=1 will know."
    else:
        future = (
            "It has been mended in this run, but nothing is stored: it did not repeat, or the cache is off. "
            "DISPATCHGUARD=1 DISPATCHGUARD_VERIFY=all mends it wherever it shows."
        )
    if fault.may_be_a_race:
        future += " If another thread writes to these operands, it may be that and not the device."
    problem = f"{fault.problem[0].upper()}{fault.problem[1:]}."
    return "The device is wrong.", [problem, future, *_program(fault.program)]


def _program(written: Written) -> Iterator[str]:
    if written.program is None:
        yield f"No program was written for an upstream issue: {written.obstacle}."
        return
    yield f"For an upstream issue, this program needs torch alone: {_shown(written.program)}"
    if written.operands is None:
        yield f"It draws random operands, as yours exceed {MAX_BYTES >> 20} MiB, and so may not show the fault."
    yield from _operands(written)


def _operands(written: Written) -> Iterator[str]:
    if written.operands is not None:
        with suppress(OSError):
            size = decimal(written.operands.stat().st_size)
            yield f"{_shown(written.operands)} ({size}) holds values of your tensors: mind that before you share it."


def _not_finite(origin: Origin) -> tuple[str, list[str]]:
    (kind, dtype, enough), place, made = origin.cause, origin.place, origin.made
    narrow = dtype_name(dtype) if dtype else ""
    subject = "that line" if place.module is None else "that module"
    reached = f"It spread to {origin.reached}."
    if kind in (Kind.MEANT, Kind.GIVEN):
        source = "was written there by the program" if kind is Kind.MEANT else "was already in an operand"
        advice = (
            "Look at the data or the weights that it came from, and for memory of `torch.empty` that was never set."
        )
        return "It is the program's own arithmetic.", [f"The {made} {source}. {reached}", advice]
    lines = [f"This call made the first {made}. {reached}"]
    if origin.source is not None:
        lines.append(f"It was given {origin.source.made} by {_briefly(origin.source.place)}.")
    widen = f"Run {subject} in float32 or bfloat16."
    if place.module and kind is not Kind.UNDERFLOW:  # its large results go on into the modules after it
        widen = f"Run that module and those that take its result, or all of {place.model}, in float32 or bfloat16."
    if kind is Kind.ARITHMETIC:
        advice = "Keep its operands where it is defined: clamp them, add an epsilon, or leave no row wholly masked."
        return "It is the program's own arithmetic.", [*lines, "The CPU agrees in any dtype.", advice]
    if kind is Kind.UNDERFLOW:
        reason = "An epsilon that was to keep its operand from zero is itself zero in float16, on the CPU too."
        return "The dtype overflows.", [*lines, reason, f"{widen[:-1]}, or use an epsilon of 1e-4."]
    if kind is Kind.OVERFLOW:
        assert dtype is not None and enough is not None
        reason = f"The CPU gives the same in {narrow}, which ends at {torch.finfo(dtype).max:.5g}"
        if enough is torch.float64:
            widen = f"Keep the values smaller (in training, try a lower learning rate), or run {subject} in float64."
        elif place.node:
            widen = f"{widen[:-1]}, or scale the loss less."
        return "The dtype overflows.", [*lines, f"{reason}, and not in {dtype_name(enough)}.", widen]
    if dtype is torch.float16:
        reason = "The CPU does not confirm it, but the device's own sums inside this op can overflow float16."
        return "The dtype overflows.", [*lines, reason, widen]
    advice = f"The CPU does not give it, or has no such op. Run {subject} on the CPU to see whether it goes away."
    return f"The op that made the {made} was found, but not why.", [*lines, advice]


def _mended(watch: Watch) -> Iterator[str]:
    """A fault that a rule knows never shows, but may be the very one that the user is after."""
    events = {event.rule: event for report in watch.reports for event in reversed(report.events)}
    if events:
        yield "The guard stepped in, though. If the result is right now, these may be why: keep DISPATCHGUARD=1."
    for event in sorted(events.values(), key=lambda each: each.rule not in FAULTS_FOUND)[:_MOST_REASONS]:
        yield f"  {event.op}, at {event.location} [{event.rule}]. {event.reason}"
    if len(events) > _MOST_REASONS:
        yield f"  and {len(events) - _MOST_REASONS} more rules"


def _coverage(watch: Watch) -> Iterator[str]:
    if not watch.calls:
        yield "No op ran on the device in this process, so nothing was compared."
        return
    yield f"{_compared(watch):,} calls were compared with the CPU, and agreed. No NaN or infinity spread."
    by_reason: dict[str, set[str]] = {}
    for tally in watch.tallies:
        for op, reason in list(tally.uncompared.values()):
            by_reason.setdefault(reason, set()).add(op.replace("::", "."))
    for reason, ops in list(by_reason.items())[:_MOST_REASONS]:
        more = f" and {len(ops) - _MOST_OPS} more" * (len(ops) > _MOST_OPS)
        yield f"Not compared, as {reason}: {', '.join(sorted(ops)[:_MOST_OPS])}{more}."
    if watch.locator.has_met_compiler:
        yield "torch.compile was switched off for this run. If the result is right now, suspect the compiled code."
    yield "For errors that add up, and code that branches on the device, try dispatchguard.compare(model, args)."


def _harmless(watch: Watch) -> Iterator[str]:
    if steps := watch.spread.skipped_steps:
        yield f"GradScaler skipped {steps} step{'s' * (steps != 1)} whose gradients overflowed, as it is meant to."
    if (origin := watch.spread.first_harmless) is not None and not origin.is_skipped:
        yield f"NaN arose in {_briefly(origin.place)}, but reached no result and no parameter."
