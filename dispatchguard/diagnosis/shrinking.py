"""Cuts a call that went wrong down to what still shows the fault, and writes it out as a program."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard.policy.ops.axes import axes_of, narrowed
from dispatchguard.policy.ops.call import Call, tensors_in
from dispatchguard.policy.ops.roles import is_overwritten
from dispatchguard.remedies import raw_bytes
from dispatchguard.remedies.cpu.fallback import transfer_for
from dispatchguard.remedies.cpu.rng import uses_randomness
from dispatchguard.verification import reproduction, sampling, tolerances
from dispatchguard.verification.comparison import cpu_outputs, host_tensor, outputs_of
from dispatchguard.verification.cross_check import CrossCheck, Scrutiny, Trial, own
from dispatchguard.verification.examination import Suspicion
from dispatchguard.verification.invariants import invariant_of
from dispatchguard.verification.private_copies import Window, copied
from dispatchguard.verification.reproduction import Expectation
from dispatchguard.verification.verifier import MAX_WHOLE_ELEMENTS

MAX_BYTES = 16 << 20  # of the operands' file
_SECONDS = 20.0
_RUNS = 2000
_MARGIN = 10  # a smaller call gets so many times the runs that the fault has needed


class Written(NamedTuple):
    program: Path | None = None
    operands: Path | None = None  # None: they were too large, and the program draws its own
    call: str = ""
    obstacle: str = ""


def write_program(suspicion: Suspicion, parent: Path, calls_so_far: int) -> Written:
    """In a new folder under `parent`. It runs as the guard's own work, so the device's kernel answers unmended."""
    call, trial = _Shrinker().smallest(suspicion.check.call)
    call, windows = copied(call, lambda *_: True)
    device = transfer_for(call).device.type
    saved: dict[str, Any] = {}
    if sum(window.elements.nbytes for window in windows) > MAX_BYTES:
        source = reproduction.on_random_values(call, device)
    else:
        expectation, expected = _expectation(call, windows, trial)
        saved = {"memory": [_on_host(window.elements).clone() for window in windows]}
        saved |= {"expected": expected.clone()} if expectation.is_saved else {}
        source = reproduction.on_saved_values(call, windows, expectation, device, _RUNS + 2 * calls_so_far)
        if sum(tensor.nbytes for tensor in tensors_in([*saved.values()])) > MAX_BYTES:
            source, saved = reproduction.on_random_values(call, device), {}
    try:
        folder = _new_folder(parent, f"dispatchguard-{call.op.packet.partition('.')[2].strip('_')}")
    except OSError as error:
        return Written(obstacle=f"no folder could be made in {parent}: {error.strerror}")
    try:
        if saved:
            torch.save(saved, folder / "operands.pt")
        (folder / "reproduce.py").write_text(source, encoding="utf-8")
    except (OSError, RuntimeError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Written(obstacle=f"{folder} could not be written: {error}")
    return Written(folder / "reproduce.py", folder / "operands.pt" if saved else None, str(call))


def _new_folder(parent: Path, name: str) -> Path:
    for number in itertools.count(1):
        try:
            (folder := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
            break
        except FileExistsError:
            continue
    return folder


class _Shrinker:
    """Keeps a smaller call only once it has seen the device get that one wrong."""

    def __init__(self) -> None:
        self._deadline = perf_counter() + _SECONDS
        self._runs = _RUNS

    def smallest(self, call: Call) -> tuple[Call, Trial | None]:
        """With a trial in which it went wrong, if there was one."""
        if (trial := self._wrong_trial(call)) is None:
            return call, None
        is_shrinking = not uses_randomness(call)  # fewer draws show less
        while is_shrinking:
            is_shrinking = False
            for smaller in _halves(call):
                if (found := self._wrong_trial(smaller)) is not None:
                    call, trial, is_shrinking = smaller, found, True
                    break
        # Slices still lie in the user's whole buffers, which only a fault of layout needs.
        if (packed := own(call, lambda: _packed(call))) and (found := self._wrong_trial(packed, True)) is not None:
            return packed, found
        return call, trial

    def _wrong_trial(self, call: Call, is_needed: bool = False) -> Trial | None:
        check, is_first = CrossCheck(call, Scrutiny(most_whole=MAX_WHOLE_ELEMENTS)), self._runs == _RUNS
        deadline = max(self._deadline, perf_counter() + _SECONDS / 4 * is_needed)
        for run in range(1, self._runs + 1):
            if perf_counter() > deadline or (trial := own(call, lambda: check.run(Call.run))) is None or trial.obstacle:
                break
            if trial.problem:
                needed = 1 if run == 1 else min(max(_MARGIN * run, 500), _RUNS - 1)
                self._runs = needed if is_first else max(self._runs, needed)
                return trial
        return None


def _halves(call: Call) -> Iterator[Call]:
    """The longest dimensions first. A list op is cut between its members."""
    lists = [name for name in call.op.arguments if isinstance(call[name], list | tuple) and call[name]]
    if call.op.packet.startswith(("aten._foreach_", "aten._fused_")) and lists:
        count = len(call[lists[0]])
        for part in (slice(count // 2), slice(count // 2, None)) if count > 1 else ():
            yield call.replace(**{name: call[name][part] for name in lists})
    for axis in sorted(axes_of(call), key=lambda axis: -axis.size):
        half = -(-axis.size // 2)
        # A fault in the last few elements may need the size to stay odd.
        for start, length in dict.fromkeys([(0, half), (axis.size - half, half), (axis.size - half - 1, half + 1)]):
            if length < axis.size:
                smaller = own(call, lambda: narrowed(call, axis, start, length))  # noqa: B023 - called at once
                if smaller is not None and sampling.elements(smaller, []) < sampling.elements(call, []):
                    yield smaller


def _on_host(tensor: Tensor) -> Tensor:
    return host_tensor(tensor)  # type: ignore[return-value]


def _packed(call: Call) -> Call:
    """Each tensor in memory of its own, with its dimensions in the same order."""
    transfer, copies = transfer_for(call), {}
    for argument, tensor in call.tensors:
        host = _on_host(raw_bytes.unexpanded(tensor))
        host = torch.zeros_like(host) if is_overwritten(call, argument) and id(tensor) not in copies else host.clone()
        if id(tensor) not in copies or not is_overwritten(call, argument):
            copies[id(tensor)] = (host if tensor.is_cpu else transfer.upload(host)).expand(tensor.shape)
    return call.map_tensors(lambda _, tensor: copies[id(tensor)])


def _expectation(call: Call, windows: list[Window], trial: Trial | None) -> tuple[Expectation, Tensor]:
    """The first output that was wrong, with a tolerance between rounding and the error that was seen."""
    expected = cpu_outputs(host := transfer_for(call).to_host(call))
    is_saved = own(call, lambda: [host.run()]) is None  # the op may be the device's own
    actual = list(map(host_tensor, outputs_of(trial.ran, trial.result))) if trial else expected
    pairs = [
        (at, got, wanted.to(got.dtype))
        for at, (got, wanted) in enumerate(zip(actual, expected, strict=False))
        if got is not None and wanted is not None and wanted.numel()
    ]
    at, got, wanted = next((pair for pair in pairs if _differ(call, *pair[1:])), pairs[0])
    compared = _output_source(call, windows, at, len(expected), "outside" in str(trial and trial.problem))
    if uses_randomness(call):
        draws = wanted.double()
        slack = 12 * float(draws.std().nan_to_num()) / draws.numel() ** 0.5
        return Expectation(f"torch.stack(torch.std_mean({compared}.double()))", 0, slack, False), wanted
    if invariant_of(call) and "linalg" in call.op.packet:  # the signs of a factor's columns are free
        compared, got, wanted = f"{compared}.abs()", got.abs(), wanted.abs()
    return Expectation(compared, *_tolerances(call, got, wanted), is_saved), wanted


def _differ(call: Call, got: Tensor, wanted: Tensor) -> bool:
    if tolerances.form_difference(got, wanted):
        return True
    return bool(tolerances.far_elements(got, wanted, tolerances.working_epsilon(call, wanted.dtype)).any())


def _output_source(call: Call, windows: list[Window], at: int, count: int, is_memory: bool) -> str:
    """Outputs are results, and after those the operands that were written."""
    written = [tensor for each, tensor in call.tensors if each.written or each.name.startswith("running_")]
    if not is_memory and (call.op.result_count > at or (call.op.result_count and not written)):
        return f"torch.as_tensor(results[{at}]).cpu()"
    tensor = written[0] if is_memory else written[at - count]
    place = next(at for at, window in enumerate(windows) if any(view is tensor for _, view in window.views))
    layout = f".as_strided({[*tensor.shape]}, {[*tensor.stride()]}, {tensor.storage_offset()})"
    return f"memory[{place}].cpu(){'' if is_memory else layout}"


def _tolerances(call: Call, got: Tensor, wanted: Tensor) -> tuple[float, float]:
    if not tolerances.is_inexact(wanted.dtype):
        return 0, 0
    rtol = tolerances.tolerance_at(tolerances.working_epsilon(call, wanted.dtype))
    wanted = tolerances.as_double(wanted).flatten()
    sizes = wanted.abs().nan_to_num(0, 0, 0)
    atol = rtol * float(sizes.max())
    if got.numel() != wanted.numel():
        return rtol, atol
    errors = (tolerances.as_double(got).flatten() - wanted).abs().nan_to_num(0, 0, 0)
    worst = float((errors / (atol + rtol * sizes)).nan_to_num(0).max())
    is_gross = not torch.equal(tolerances.as_double(got).flatten().isfinite(), wanted.isfinite())
    scale = 1.0 if is_gross or not worst else min(worst / 2, 1.0)
    return rtol * scale, atol * scale
