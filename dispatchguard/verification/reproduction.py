"""Writes a rule's example as a program that needs torch alone, to send upstream."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dispatchguard.policy.ops.shapes import span
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.schema import Example

_PROGRAM = """import torch
from math import inf, nan

def run(device):
    torch.manual_seed(0)

    def tensor(dtype, shape, strides, offset, count, device=device):
        values = torch.randn(count) if dtype.is_floating_point or dtype.is_complex else torch.randint(2, (count,))
        return values.to(dtype).to(device).as_strided(shape, strides, offset)

    return torch.ops.{op}({arguments})

torch.testing.assert_close(run({device!r}), run("cpu"), check_device=False, equal_nan=True)
"""


def _source(value: Any) -> str:
    if isinstance(value, Tensor):
        offset = int(value.storage_offset())
        layout = [*value.shape], [*value.stride()], offset, offset + span(value.shape, value.stride())
        return f"tensor({', '.join(map(repr, (value.dtype, *layout, *['cpu'] * value.is_cpu)))})"
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, torch.device):
        return "'cpu'" if value.type == "cpu" else "device"
    return repr(value)


def reproduction(example: Example, device: str) -> str:
    call = example_call(example)
    arguments = [*map(_source, call.args), *(f"{name}={_source(value)}" for name, value in call.kwargs.items())]
    return _PROGRAM.format(op=call.op.name, arguments=", ".join(arguments), device=device)
