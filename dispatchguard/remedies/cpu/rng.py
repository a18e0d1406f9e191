"""Makes a random op on the CPU follow the device's seed, and leave the CPU's own stream alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from dispatchguard._torch import dispatch
from dispatchguard._torch.operators import Operator, operator_of
from dispatchguard._torch.tensors import TWISTER_WORDS, set_twister_words
from dispatchguard.policy.ops.call import Call, with_wrapped_numbers

# A number gives one of 2^32 streams, which soon repeat. A tensor is a generator's whole state.
Seed = int | Tensor
T = TypeVar("T")

_CPU = torch.device("cpu")


def uses_randomness(call: Call) -> bool:
    if "nondeterministic_seeded" not in call.op.tags and "generator" not in call.op.arguments:
        return False
    switches = (call.get(name) for name in ("dropout_p", "dropout", "train", "training"))
    return all(switch is None or switch for switch in switches)


def draw_seed(device: torch.device | str, generator: torch.Generator | None = None) -> Tensor:
    """Draws a seed on the device, in words of 24 bits, which any floating-point kernel draws exactly."""
    return torch.empty(TWISTER_WORDS, dtype=torch.int32, device=device).random_(1 << 24, generator=generator).cpu()


def _seeded(generator: torch.Generator, seed: Seed) -> torch.Generator:
    generator.manual_seed(seed if isinstance(seed, int) else 0)
    if isinstance(seed, Tensor):
        words = seed.long()
        set_twister_words(generator, (words << 8 ^ words.roll(1)) & 0xFFFFFFFF)
    return generator


@cache
def _form_with_generator(op: Operator) -> Operator | None:
    wanted = {*op.arguments, "generator"}
    same = (sibling for sibling in op.siblings() if op.inputs().items() <= sibling.inputs().items())
    return next((sibling for sibling in same if sibling.arguments.keys() == wanted), None)


class _OwnGenerator(dispatch.QuietMode):
    """Hands a generator to each random op on this thread, and opens those that take none.

    Seeding the default generator for a while would instead repeat or change what other threads draw meanwhile.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    @dispatch.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(op := operator_of(func), args, kwargs or {})
        is_on_cpu = all(tensor.is_cpu for _, tensor in call.tensors) and (call.device or _CPU) == _CPU
        with dispatch.keys_allowed(dispatch.key_set("Conjugate", "Negative")):
            if not is_on_cpu or not uses_randomness(call) or call.get("generator") is not None:
                return call.run()
            if (form := _form_with_generator(op)) is not None:
                return Call(form, args, call.kwargs).replace(generator=self._generator).run()
            if not call.is_strided or (kernel := op.kernel_for_cpu()) is None:
                return call.run()
            return dispatch.run_under(self, partial(kernel, *with_wrapped_numbers(op, args), **call.kwargs))


def drawing_from(seed: Seed, work: Callable[[], T]) -> T:
    """Runs work whose ops take no generator, with all its draws on the CPU from a stream of its own."""
    with dispatch.keys_allowed(dispatch.MODES):
        return dispatch.run_under(_OwnGenerator(_seeded(torch.Generator("cpu"), seed)), work)


def run_seeded(kernel: Callable[[Call], Any], seed: Seed, call: Call) -> Any:
    """Runs a call on the CPU with draws that depend on the seed alone."""
    if (op := _form_with_generator(call.op)) is not None:
        return kernel(Call(op, call.args, call.kwargs).replace(generator=_seeded(torch.Generator("cpu"), seed)))
    return drawing_from(seed, partial(kernel, call))
