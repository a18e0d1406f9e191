"""Runs a shipped rule's example on the bare device, to see whether the fault is still there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch import Tensor

from dispatchguard._torch.operators import Argument
from dispatchguard.errors import RuleError
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import result_shape, shape_function, span
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.schema import Rule
from dispatchguard.probe.pool import Channel
from dispatchguard.probe.workers import wait_for_device
from dispatchguard.verification.cross_check import CrossCheck
from dispatchguard.verification.tolerances import is_inexact

REPRODUCES, GONE, TOO_LARGE, NO_ANSWER = "reproduces", "gone", "too large", "no answer"
ON_DEVICE = "on the device"
_MOST_ELEMENTS = 1 << 24


def _extent(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) + span(tensor.shape, tensor.stride())


def _filled(device: str, flavour: str, argument: Argument, model: Tensor) -> Tensor:
    """An example gives no values. Some faults need large integers or a NaN, and an index must be small."""
    count = _extent(model)
    if is_inexact(model.dtype):
        values = torch.randn(count, dtype=torch.complex64 if model.is_complex() else torch.float32)
        values[:: 2 if count > 2 else 1] *= torch.nan if flavour == "nan" and argument.position == 0 else 1
    else:
        values = torch.randint(1 << 40 if flavour == "large" and model.dtype != torch.bool else 2, (count,))
    whole = values.to(model.dtype).to("cpu" if model.is_cpu else device)
    return whole.as_strided(model.shape, model.stride(), model.storage_offset())


def _is_too_large(call: Call) -> bool:
    sizes = [max(_extent(tensor), tensor.numel()) for _, tensor in call.tensors]
    return max([*sizes, prod(result_shape(call, shape_function(call.op)) or ())]) > _MOST_ELEMENTS


@dataclass
class RuleTask:
    device: str
    rule: Rule

    def __call__(self, channel: Channel) -> None:
        channel.send(self._state(channel))

    def _state(self, channel: Channel) -> str:
        try:
            model = example_call(self.rule.example) if self.rule.example else None
        except RuleError:  # an op of a library that is not imported, or of another torch release
            model = None
        if model is None:
            return NO_ANSWER
        if _is_too_large(model):
            return TOO_LARGE
        if model.get("device") is not None and model["device"].type == "meta":
            model = model.replace(device=torch.device(self.device))
        torch.manual_seed(0)
        state = NO_ANSWER
        for flavour in ("small", "large", "nan"):
            channel.announce(None)
            try:
                call = model.map_tensors(partial(_filled, self.device, flavour))
                check = CrossCheck(call)
                check.whole  # noqa: B018 - raises what the CPU raises
            except Exception:
                continue
            channel.announce(ON_DEVICE)
            try:
                problem = check.run(Call.run).problem
            except Exception:
                return REPRODUCES
            finally:
                wait_for_device(self.device)
            if problem:
                return REPRODUCES
            state = GONE
        return state
