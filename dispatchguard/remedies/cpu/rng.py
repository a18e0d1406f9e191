"""Makes a random op on the CPU follow the device's seed, and leave the CPU's own stream alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dispatchguard._torch.operators import Operator
from dispatchguard._torch.tensors import TWISTER_WORDS, set_twister_words
from dispatchguard.policy.ops.call import Call

# A number gives one of 2^32 streams, which soon repeat. A tensor is a generator's whole state.
Seed = int | Tensor


def uses_randomness(call: Call) -> bool:
    if "nondeterministic_seeded" not in call.op.tags and "generator" not in call.op.arguments:
        return False
    switches = (call.get(name) for name in ("dropout_p", "dropout", "train", "training"))
    return all(switch is None or switch for switch in switches)


def draw_seed(device: torch.device | str, generator: torch.Generator | None = None) -> Tensor:
    """Words of 24 bits, which any floating-point kernel draws exactly and float32 can carry."""
    return torch.empty(TWISTER_WORDS, dtype=torch.int32, device=device).random_(1 << 24, generator=generator).cpu()


def _seeded(generator: torch.Generator, seed: Seed) -> torch.Generator:
    generator.manual_seed(seed if isinstance(seed, int) else 0)
    if isinstance(seed, Tensor):
        words = seed.long()
        set_twister_words(generator, (words << 8 ^ words.roll(1)) & 0xFFFFFFFF)
    return generator


@contextmanager
def cpu_stream_from(seed: Seed) -> Iterator[None]:
    """For a kernel that takes no generator."""
    with torch.random.fork_rng(devices=[]):
        _seeded(torch.default_generator, seed)
        yield


@cache
def _form_with_generator(op: Operator) -> Operator | None:
    wanted = {*op.arguments, "generator"}
    same = (sibling for sibling in op.siblings() if op.inputs().items() <= sibling.inputs().items())
    return next((sibling for sibling in same if sibling.arguments.keys() == wanted), None)


def run_seeded(kernel: Callable[[Call], Any], seed: Seed, call: Call) -> Any:
    if (op := _form_with_generator(call.op)) is not None:
        return kernel(Call(op, call.args, call.kwargs).replace(generator=_seeded(torch.Generator("cpu"), seed)))
    with cpu_stream_from(seed):
        return kernel(call)
