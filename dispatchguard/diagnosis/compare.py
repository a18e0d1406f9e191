"""`dispatchguard.compare`: a model on the CPU and on the device, submodule by submodule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dispatchguard.diagnosis.copies import copied_to
from dispatchguard.diagnosis.differences import Difference, Differences
from dispatchguard.diagnosis.module_runs import ModuleRun, Step, Values
from dispatchguard.errors import GuardError
from dispatchguard.intercept.active import active_engine
from dispatchguard.policy.target import backend_named, local_target
from dispatchguard.verification import tolerances

_CPU = torch.device("cpu")
_MARGIN = 4  # over the shift that one rounding step in each weight causes
# A ReLU whose input is within rounding of zero switches a few gradients on or off, on any device.
_STRAY_GRADIENTS = 0.01


def compare(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    gradients: bool = False,
    device: str | torch.device | None = None,
) -> Differences:
    """Runs a module on the CPU and on the device, and returns each submodule's difference.

    It finds what no single op shows: errors that add up, and Python that branches on the device. It runs copies, with
    dropout off, under whichever guard is active. The model, its arguments and the random streams stay as they were.

    Args:
        model: a module on either device.
        args: a tuple of its positional arguments, or the only one.
        kwargs: its keyword arguments.
        gradients: also compare those of parameters, and of each module's inputs.
        device: by default the model's if that is not the CPU, else that of the active guard, else ``"mps"``.

    Returns:
        The differences, which print as a table. Their ``first`` is the path of the innermost module where the two runs
        first part beyond rounding, or ``None``.

    Example::

        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> dispatchguard.compare(model, (torch.randn(2, 8),), gradients=True).first is None
        True
    """
    if not isinstance(model, nn.Module):
        raise GuardError(
            f"compare takes a torch.nn.Module, not {type(model).__name__}; of a pipeline, give it one part"
        )
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in itertools.chain(model.parameters(), model.buffers())):
        raise GuardError(
            "compare needs the model's weights, but some are lazy or on the meta device: load or run it first"
        )
    target = _device_for(model, device)
    given = tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})
    dtypes = [each.dtype for each in model.parameters()]
    # The caller's autocast is for one device, and the other run must match it.
    cast = next((torch.get_autocast_dtype(on) for on in (target.type, "cpu") if torch.is_autocast_enabled(on)), None)
    epsilon = max(tolerances.epsilon_of([*dtypes, *filter(None, [cast])]), _epsilon_of_convolutions(model, target))
    generator = torch.Generator("cpu").manual_seed(0)

    def nudged(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        step = max(epsilon, tolerances.epsilon_of([tensor.dtype]))
        wide = tolerances.widened(tensor)
        noise = torch.empty_like(wide).uniform_(-step, step, generator=generator)
        # Whole numbers may be masks, counts or positions, and the largest may be a mask's "minus infinity".
        return torch.where(wide == wide.round(), wide, wide + wide * noise).to(tensor.dtype)

    def run(on: torch.device, reference: ModuleRun | None = None, change: Any = lambda tensor: tensor) -> ModuleRun:
        streams = torch.random.fork_rng([target.index or 0], device_type=target.type)
        with torch.inference_mode(False), streams, torch.autocast(on.type, cast) if cast else nullcontext():
            copy, (own_args, own_kwargs) = copied_to(on, model, given, change)
            for copied, original in zip(copy.to(on).parameters(), model.parameters(), strict=True):
                copied.requires_grad_(original.requires_grad)
            return ModuleRun(copy, gradients, reference).run(own_args, own_kwargs)

    expected = run(_CPU)
    return _Judge(run(target, expected), expected, run(_CPU, expected, nudged), epsilon).differences(target.type)


def _device_for(model: nn.Module, device: str | torch.device | None) -> torch.device:
    if device is None:
        devices = (each.device for each in itertools.chain(model.parameters(), model.buffers()) if not each.is_cpu)
        device = next(devices, engine.policy.target.name if (engine := active_engine()) else "mps")
    target = local_target(backend_named(device))
    if target.dispatch_key is None:
        raise GuardError(f"there is no {target.name} device to compare with; DISPATCHGUARD_SIMULATE=1 simulates a Mac")
    return torch.empty(0, device=device.strip().lower() if isinstance(device, str) else device).device


def _epsilon_of_convolutions(model: nn.Module, device: torch.device) -> float:
    """cuDNN computes these in TF32 unasked."""
    kinds = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase
    uses_cudnn = device.type == "cuda" and any(isinstance(each, kinds) for each in model.modules())
    return tolerances.TF32 if uses_cudnn or torch.get_float32_matmul_precision() != "highest" else 0.0


class _Gap(NamedTuple):
    size: float
    is_beyond_rounding: bool


class _Judge:
    """A third run, on the CPU with each weight one rounding step off, shows how the model magnifies rounding."""

    def __init__(self, actual: ModuleRun, expected: ModuleRun, nudged: ModuleRun, epsilon: float) -> None:
        self._runs, self._epsilon = (actual, expected, nudged), epsilon

    def differences(self, device: str) -> Differences:
        actual, expected, _ = self._runs
        forward = self._gaps([run.values for run in self._runs], 0.0)
        backward = self._gaps([run.gradients for run in self._runs], _STRAY_GRADIENTS)
        # What differs on its way into a module was spoilt by the caller's own code.
        blamed = [self._blamed(step, "out") for step, gap in forward.items() if gap.is_beyond_rounding]
        later = [self._blamed(step, "in") for step, gap in reversed(backward.items()) if gap.is_beyond_rounding]
        outputs, gradients = _by_path(forward, "out"), _by_path(backward, "in")
        paths = [[step.path for step in run.values if step.side == "out"] for run in (actual, expected)]
        on_device, on_cpu = map(set, paths)
        random, rows = {step.path for step in expected.random}, []
        for path in dict.fromkeys([*filter(None, paths[0] + paths[1]), ""]):
            output, gradient = outputs.get(path, _Gap(math.nan, False)), gradients.get(path)
            side = "" if path in on_device & on_cpu else device if path in on_device else "the CPU"
            note = f"called on {side} only" if side else "it draws random numbers" * (path in random)
            is_beyond = output.is_beyond_rounding or bool(gradient and gradient.is_beyond_rounding)
            rows.append(Difference(path, actual.kinds[path], output.size, gradient and gradient.size, is_beyond, note))
        return Differences(rows, next(iter(blamed + later), None), bool(later) and not blamed, device)

    def _blamed(self, step: Step, own_side: str) -> str:
        caller = self._runs[0].callers[step]
        return step.path if step.side == own_side or caller is None else caller.path

    def _gaps(self, records: list[dict[Step, Values]], strays: float) -> dict[Step, _Gap]:
        """In the order of the device's forward pass."""
        actual, expected, nudged = records
        gaps, steps = {}, list(self._runs[0].values)
        if strays:  # what flows back through a random module depends on what it drew
            drawn = (at for at, step in enumerate(steps) if step._replace(side="in") in self._runs[1].random)
            steps = steps[max(drawn, default=-1) + 1 :]
        for step in steps:
            if step not in actual or step not in expected:
                continue
            # A module may be given a mask in another form, or none, on one device.
            is_alike = actual[step].keys() == expected[step].keys()
            found = [
                self._gap(strays, *each)
                for at in actual[step].keys() & expected[step].keys()
                for each in _dense(actual[step][at], expected[step][at], nudged.get(step, {}).get(at))
                if step.side == "out" or (is_alike and not tolerances.form_difference(*each[:2])) or strays
            ]
            gaps[step] = _worst(found if is_alike or step.side == "in" or strays else [_Gap(math.inf, True)])
        return gaps

    def _gap(self, strays: float, actual: Tensor, expected: Tensor, nudged: Tensor | None) -> _Gap:
        if actual.shape != expected.shape:
            return _Gap(math.inf, True)
        if not actual.numel():
            return _Gap(0.0, False)
        epsilon = max(self._epsilon, tolerances.epsilon_of([actual.dtype, expected.dtype]))
        common = torch.promote_types(actual.dtype, expected.dtype)  # autocast has other lists for each device
        actual, expected = actual.to(common), expected.to(common)
        shifts = _distances(nudged, expected) if nudged is not None and nudged.shape == expected.shape else None
        slack = 0.0 if shifts is None else _MARGIN * float(shifts.nan_to_num(0, 0).max())
        far = tolerances.far_elements(actual, expected, epsilon, slack, is_strict=not strays)
        if shifts is not None and not tolerances.is_inexact(common) and shifts.any():
            far = torch.zeros_like(far)  # such as the order of two scores that are equal within rounding
        distance = float(_distances(actual, expected).max())
        scale = float(_distances(expected, torch.zeros_like(expected)).nan_to_num(0, 0).max())
        is_beyond = int(far.sum()) > (0 if math.isinf(distance) else strays * far.numel())
        return _Gap(distance / (scale or 1.0), is_beyond)


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """Zero where both have the same infinity or NaN, and infinite where only one has."""
    first, second = (
        tolerances.widened(each) if tolerances.is_inexact(each.dtype) else each.double() for each in (first, second)
    )
    is_same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill_(is_same, 0)


def _dense(*tensors: Any) -> Iterator[Any]:
    """Where one is nested, its members beside the same corners of the padded ones."""
    tensors = tuple(each.to_dense() if each is not None and each.is_sparse else each for each in tensors)
    if (nested := next((each for each in tensors if each is not None and each.is_nested), None)) is None:
        yield tensors
        return
    for at, member in enumerate(nested.unbind()):
        corner = tuple(map(slice, member.shape))
        yield tuple(each if each is None else each.unbind()[at][corner] for each in tensors)


def _worst(gaps: list[_Gap]) -> _Gap:
    return _Gap(max((gap.size for gap in gaps), default=0.0), any(gap.is_beyond_rounding for gap in gaps))


def _by_path(gaps: dict[Step, _Gap], side: str) -> dict[str, _Gap]:
    worst: dict[str, _Gap] = {}
    for step, gap in gaps.items():
        if step.side == side:
            worst[step.path] = _worst([gap, worst.get(step.path, gap)])
    return worst
