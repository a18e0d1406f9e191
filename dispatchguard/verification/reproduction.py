"""Writes a rule's example, or a call that went wrong, as a program that needs torch alone, to send upstream."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.ops.shapes import span
from dispatchguard.policy.rules.examples import example_call
from dispatchguard.policy.rules.schema import Example
from dispatchguard.verification.private_copies import Window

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


_WITH_OPERANDS = """# {op} gives a wrong result on {device}. Seen with torch {torch},
# on {machine}.
import time
from math import inf, nan
from pathlib import Path

import torch
{imports}
saved = torch.load(Path(__file__).with_name("operands.pt"), weights_only=True)


def run(device):
    memory = [{memory}]
    result = torch.ops.{op}({arguments})
    results = result if isinstance(result, (tuple, list)) else [] if result is None else [result]
    results = [member for each in results for member in (each if isinstance(each, list) else [each])]
    return {compared}


expected = {expected}
deadline = time.monotonic() + 60
for _ in range({runs}):  # a fault can come by chance, or only after many calls
    actual = run({device!r})
    torch.testing.assert_close(actual, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True)
    if time.monotonic() > deadline:
        break
print("{device} agrees with the CPU")
"""


def _source(value: Any, tensor_source: Callable[[Tensor], str]) -> str:
    if isinstance(value, Tensor):
        return tensor_source(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(each, tensor_source) for each in value)}]"
    if isinstance(value, torch.device):
        return "'cpu'" if value.type == "cpu" else "device"
    if isinstance(value, complex):
        return f"complex({value.real!r}, {value.imag!r})"
    return "None" if isinstance(value, torch.Generator) else repr(value)


def _arguments(call: Call, tensor_source: Callable[[Tensor], str]) -> str:
    keywords = (f"{name}={_source(value, tensor_source)}" for name, value in call.kwargs.items())
    return ", ".join([*(_source(value, tensor_source) for value in call.args), *keywords])


def _random_tensor(tensor: Tensor) -> str:
    offset = int(tensor.storage_offset())
    layout = [*tensor.shape], [*tensor.stride()], offset, offset + span(tensor.shape, tensor.stride())
    return f"tensor({', '.join(map(repr, (tensor.dtype, *layout, *['cpu'] * tensor.is_cpu)))})"


def reproduction(example: Example, device: str) -> str:
    return on_random_values(example_call(example), device)


def on_random_values(call: Call, device: str) -> str:
    program = _PROGRAM.format(op=call.op.name, arguments=_arguments(call, _random_tensor), device=device)
    return program.replace("import torch\n", f"import torch\n{_imports(call, device)}", 1)


class Expectation(NamedTuple):
    """What a program compares, and how closely."""

    compared: str  # an expression of `results` and `memory`
    rtol: float
    atol: float
    is_saved: bool  # the CPU has no such op, so its answer is among the operands


def on_saved_values(call: Call, windows: list[Window], expectation: Expectation, device: str, runs: int) -> str:
    """The program reads `operands.pt` beside it, whose "memory" has the elements of each window."""
    places = {id(view): at for at, window in enumerate(windows) for _, view in window.views}

    def saved_tensor(tensor: Tensor) -> str:
        if id(tensor) not in places:
            return f"torch.empty({[*tensor.shape]}, dtype={tensor.dtype}, device={_where(tensor)})"
        layout = f"{[*tensor.shape]}, {[*tensor.stride()]}, {tensor.storage_offset()}"
        view = f"memory[{places[id(tensor)]}].as_strided({layout})" + ".conj()" * tensor.is_conj()
        return f"torch._neg_view({view})" if tensor.is_neg() else view

    def memory(at: int, elements: Tensor) -> str:
        values, offset = f'saved["memory"][{at}]', elements.storage_offset()
        padded = f"torch.cat([torch.zeros({offset}, dtype={elements.dtype}), {values}])" if offset else values
        return f"{padded}.to({_where(elements)}, copy=True)"

    return _WITH_OPERANDS.format(
        op=call.op.name,
        device=device,
        torch=torch.__version__,
        machine=platform.platform(),
        imports=_imports(call, device),
        memory=", ".join(memory(at, window.elements) for at, window in enumerate(windows)),
        arguments=_arguments(call, saved_tensor),
        expected='saved["expected"]  # as the CPU computes it, by other ops' if expectation.is_saved else 'run("cpu")',
        runs=runs,
        **expectation._asdict(),
    )


def _where(tensor: Tensor) -> str:
    return "'cpu'" if tensor.is_cpu else "device"


def _imports(call: Call, device: str) -> str:
    """The packages that give torch the device and the op."""
    backend = getattr(getattr(torch, device, None), "__name__", "torch").partition(".")[0]
    packages = {backend, call.op.namespace} & sys.modules.keys() - {"torch", "dispatchguard"}
    return "".join(f"import {name}\n" for name in sorted(packages))
