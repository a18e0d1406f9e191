"""What the guard adds to healthy code, as a share of what an empty dispatch mode adds."""

from contextlib import nullcontext
from functools import partial

import pytest
from racing import enabled
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS

import dispatchguard

TABLE = "overhead"
# The rules that hook ops which would otherwise be trusted.
ARITHMETIC_RULES = ["mps-cpu-scalar-offset", "mps-cpu-scalar-offset-compare", "mps-unsigned-arithmetic"]


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def shares(race, work, contexts):
    times = race(
        {name: (context, work) for name, context in {"plain": nullcontext, "empty": EmptyMode, **contexts}.items()}
    )
    plain, empty = times.pop("plain"), times.pop("empty")
    return {"empty mode / plain": empty / plain} | {name: (t - plain) / (empty - plain) for name, t in times.items()}


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_the_device(race, figure, device, options, name):
    block = dispatchguard.guard(**options)
    contexts = {
        "guard()": lambda: block,
        "enable(), arithmetic trusted": partial(enabled, dispatchguard.guard(**options, ignore=ARITHMETIC_RULES)),
        "enable()": partial(enabled, dispatchguard.guard(**options)),
    }
    for column, share in shares(race, WORKLOADS[name](device), contexts).items():
        figure(TABLE, name, column, share)


def test_on_the_cpu(race, figure, options):
    block = dispatchguard.guard(**options)
    contexts = {"guard()": lambda: block, "enable()": partial(enabled, dispatchguard.guard(**options))}
    for column, share in shares(race, WORKLOADS["Llama decoding"]("cpu"), contexts).items():
        figure(TABLE, "Llama decoding on the CPU", column, share)
