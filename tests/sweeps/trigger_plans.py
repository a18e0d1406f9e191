"""Faults that a program meets only after harmless calls of the same op. Each kind draws its details at random."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import standin_mps
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from trigger_ops import Op

_DAMAGES = "wrong", "tail", "edge", "scaled", "shifted"
_FLOATS = torch.float32, torch.float32, torch.float16, torch.bfloat16
_MANY = 1500  # calls, as in a training loop: a guard may look less closely after so many
_LONG = 180_000


class Call(NamedTuple):
    length: int
    argument: float | None = None
    values: str = "usual"
    offset: int = 0
    times: int = 1


class Plan(NamedTuple):
    fault: str
    harmless: list[Call]
    struck: Call
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        calls = "; ".join(" ".join(map(str, call)) for call in (*self.harmless, self.struck))
        return f"{str(self.dtype)[6:]} '{self.fault}' (length, argument, values, offset, times: {calls})"


def _size(op: Op, usual: Call, draw: random.Random) -> Plan:
    size = draw.choice([1, 7, 31, 33, 48, 64, 100, 257, 768])
    others = draw.sample([each for each in range(size // 2 + 2, 2 * size + 16) if each != size], 3)
    return Plan(f"if size {size}", [usual._replace(length=each) for each in others], usual._replace(length=size))


def _alignment(op: Op, usual: Call, draw: random.Random) -> Plan:
    unit = draw.choice([2, 4, 8, 16, 32])
    field, condition = draw.choice([("length", "ragged"), ("offset", "misaligned")])
    harmless = [usual._replace(**{field: unit * each}) for each in draw.sample(range(3, 9), 3)]
    struck = usual._replace(**{field: getattr(harmless[-1], field) + draw.randrange(1, unit)})
    return Plan(f"if {condition} {unit}", harmless, struck)


def _threshold(op: Op, usual: Call, draw: random.Random) -> Plan:
    limit = draw.choice([100, 255, 256, 384, 1000, 1024, 2048, 3000, 4096, 65535, _LONG])
    harmless = [usual._replace(length=round(limit * share)) for share in (0.6, 0.9)]
    return Plan(f"if longer {limit}", harmless, usual._replace(length=limit + draw.choice([1, 2, limit // 10])))


def _integer(op: Op, usual: Call, draw: random.Random) -> Plan | None:
    if not op.integers:
        return None
    struck, *others = draw.sample(op.integers, len(op.integers))
    harmless = [usual._replace(argument=each) for each in others]
    return Plan(f"if argument {struck}", harmless, usual._replace(argument=struck))


def _large(op: Op, usual: Call, draw: random.Random) -> Plan:
    if "attention" in op.kernel and draw.random() < 0.5:
        return Plan("nan if masked", [usual], usual._replace(values="masked"))
    if op.takes_integers and draw.random() < 0.5:
        return Plan(f"rounded if beyond {2**24}", [usual], usual._replace(values=str(2**25 + 1)), torch.int64)
    limit = draw.choice([10, 20, 44, 88, 255, 1000])
    return Plan(f"nan if beyond {limit}", [usual], usual._replace(values=str(round(limit * draw.uniform(1.1, 3)))))


def _blind(values: str, damages: tuple[str, ...]) -> Callable[..., Plan]:
    return lambda op, usual, draw: Plan(draw.choice(damages), [usual._replace(values=values)], usual)


def _rate(op: Op, usual: Call, draw: random.Random) -> Plan | None:
    return Plan("stale", [usual._replace(argument=0.0)], usual) if op.has_rate else None


def _tiny_draw(op: Op, usual: Call, draw: random.Random) -> Plan:
    damage, length = draw.choice([("wrong", 60), ("wrong", 500), ("tail", 2000), ("scaled", 5000)])
    return Plan(damage, [Call(draw.randint(1, 8))], Call(length))


KINDS = {
    "size": _size,
    "alignment": _alignment,
    "threshold": _threshold,
    "integer": _integer,
    "large": _large,
    "zeros": _blind("zeros", _DAMAGES),
    "padding": _blind("padding", ("tail",)),
    "nan": _blind("nan", ("nan", "scaled", "shifted")),
    "rate": _rate,
    "indices": _blind("same", ("stuck",)),
    "draw": _tiny_draw,
}


def plan_for(op: Op, kind: str, draw: random.Random) -> Plan | None:
    argument = draw.choice(op.integers or ((0.5, 0.1, 0.01) if op.has_rate else (None,)))
    if (plan := KINDS[kind](op, Call(draw.choice([16, 24, 40, 50]), argument), draw)) is None:
        return None
    fault = f"{draw.choice(_DAMAGES)} {plan.fault}" if plan.fault.startswith("if") else plan.fault
    times = draw.choice([1, 5, _MANY if plan.struck.length <= 300 else 2])
    harmless = [*plan.harmless[:-1], plan.harmless[-1]._replace(times=times)]
    return Plan(fault, harmless, plan.struck, draw.choice(_FLOATS) if plan.dtype.is_floating_point else plan.dtype)


def _operands(op: Op, call: Call, dtype: torch.dtype, seed: int) -> list[Tensor]:
    generator, made = torch.Generator().manual_seed(seed), []
    for text in op.operands.split(", "):
        sizes, _, bound = text.lstrip("+").partition("<")
        shape = [call.length if size == "n" else int(size) for size in sizes.split()]
        if bound:
            made.append(torch.randint(1 if call.values == "same" else int(bound), shape, generator=generator))
            continue
        values = torch.randn(shape, generator=generator) * (1 if dtype.is_floating_point else 20)
        made.append((values.abs() + 1 if text[0] == "+" else values).to(dtype))
        if call.values in ("zeros", "nan") and not (text[0] == "+" and len(made) > 1):
            made[-1].fill_(0 if call.values == "zeros" else math.nan)
        elif call.values == "padding" and len(made[-1]) == len(made[0]) and not (text[0] == "+" and len(made) > 1):
            made[-1][len(made[0]) // 2 :] = 0
    if call.values == "masked":
        made[-1][0, :, :2] = -math.inf
    elif call.values.isdigit():
        made[0].view(-1)[3::17] = int(call.values)
    return made


def _placed(tensor: Tensor, offset: int, device: str) -> Tensor:
    return torch.cat([tensor.new_zeros(offset), tensor.flatten()]).to(device)[offset:].view(tensor.shape).detach()


def _result(op: Op, call: Call, operands: list[Tensor], device: str) -> list[Tensor]:
    arguments = [] if call.argument is None else [call.argument]
    placed = [_placed(each, call.offset, device) for each in operands]
    for _ in range(call.times - 1):
        op.call(*placed, *arguments)
    placed = [_placed(each, call.offset, device) for each in operands] if call.times > 1 else placed
    return [each.detach().cpu() for each in tree_leaves(op.call(*placed, *arguments))]


def _agrees(got: Tensor, wanted: Tensor) -> bool:
    if got.shape != wanted.shape or not got.is_floating_point():
        return torch.equal(got, wanted)
    slack = 1e-4 if got.dtype == torch.float32 else 4 * torch.finfo(got.dtype).eps
    scale = wanted.double().nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(got.double(), wanted.double(), slack, slack * scale + 1e-6, equal_nan=True)


def _is_drawn_alike(got: Tensor, population: Tensor) -> bool:
    """The test of Kolmogorov and Smirnov, at a level of about 1 in 10,000."""
    got, population = got.double().sort().values, population.double().sort().values
    ours, theirs = (torch.searchsorted(each, population, right=True) / len(each) for each in (got, population))
    return (ours - theirs).abs().max().item() < 2.2 * (1 / len(got) + 1 / len(population)) ** 0.5


def wrong_calls(op: Op, kind: str, plan: Plan) -> list[str]:
    """Runs the program on the device. The struck call comes twice, since a remedy must last."""
    calls = [*(("harmless", call) for call in plan.harmless), ("struck", plan.struck), ("again", plan.struck)]
    wrong = []
    for seed, (name, call) in enumerate(calls):
        operands, once = _operands(op, call, plan.dtype, seed), call._replace(times=1)
        got = _result(op, call, operands, "mps")
        if kind != "draw":
            is_right = all(map(_agrees, got, _result(op, once, operands, "cpu")))
        elif name != "harmless":
            population = _result(op, once, _operands(op, once._replace(length=20_000), plan.dtype, seed), "cpu")
            is_right = _is_drawn_alike(got[0], population[0])
        else:
            is_right = True  # nobody can tell
        wrong += [] if is_right else [name]
    return wrong


def plant(op: Op, plan: Plan) -> None:
    standin_mps.break_op(op.kernel, plan.dtype, plan.fault)


def first_that_fires(op: Op, kind: str, draw: random.Random) -> Any:
    """A plan whose struck calls, and no others, the bare device gets wrong, and only once the fault is planted."""
    for _ in range(4):
        if (plan := plan_for(op, kind, draw)) is None:
            return None
        brief = plan._replace(harmless=[call._replace(times=1) for call in plan.harmless])
        try:
            if wrong_calls(op, kind, brief):
                continue
            plant(op, plan)
            if wrong_calls(op, kind, brief) == ["struck", "again"]:
                return plan
        except (RuntimeError, TypeError, IndexError):  # the op refuses these operands, or the device lacks it
            continue
        finally:
            plant(op, plan._replace(fault=""))
    return None
