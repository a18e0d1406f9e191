"""Makes a random op on the CPU follow the device's seed, and leave the CPU's own stream alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from dispatchguard._torch.operators import Operator
from dispatchguard.policy.ops.call import Call


def uses_randomness(call: Call) -> bool:
    if "nondeterministic_seeded" not in call.op.tags and "generator" not in call.op.arguments:
        return False
    switches = (call.get(name) for name in ("dropout_p", "dropout", "train", "training"))
    return all(switch is None or switch for switch in switches)


def draw_seed(call: Call, device: torch.device) -> int:
    """One number from the generator that the op would have used."""
    draw = torch.empty((), dtype=torch.int64, device=device).random_(generator=call.get("generator"))
    return int(draw.cpu())


@cache
def _form_with_generator(op: Operator) -> Operator | None:
    wanted = {*op.arguments, "generator"}
    same = (sibling for sibling in op.siblings() if op.inputs().items() <= sibling.inputs().items())
    return next((sibling for sibling in same if sibling.arguments.keys() == wanted), None)


def run_seeded(kernel: Callable[[Call], Any], seed: int, call: Call) -> Any:
    if (op := _form_with_generator(call.op)) is not None:
        return kernel(Call(op, call.args, call.kwargs).replace(generator=torch.Generator("cpu").manual_seed(seed)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kernel(call)
