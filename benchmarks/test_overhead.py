"""What the guard adds to healthy code, warm and with default options."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from racing import beside_a_thread, enabled, guard_as_for
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import FULL_SIZE, WORKLOADS

import dispatchguard

TABLE = "overhead"
NEWEST = "2.16.0"
WARM = {"rounds": 5, "tries": 6, "warm_ups": 12}


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def shares(race, work, contexts):
    contexts = {"plain": nullcontext, "empty": EmptyMode, **contexts}
    times = race({name: (context, work) for name, context in contexts.items()}, **WARM)
    plain, empty = times.pop("plain"), times.pop("empty")
    return {"empty mode / plain": empty / plain} | {name: (t - plain) / (empty - plain) for name, t in times.items()}


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_the_device(race, figure, device, options, name):
    block, newest = dispatchguard.guard(**options), partial(enabled, guard_as_for(NEWEST, **options))
    contexts = {
        "guard()": lambda: block,
        "enable(), 2.13": partial(enabled, guard_as_for("2.13.0", **options)),
        "enable(), 2.16": newest,
        "2.16, with threads": partial(beside_a_thread, newest),
    }
    for column, share in shares(race, WORKLOADS[name](device), contexts).items():
        figure(TABLE, name, column, share)


def test_on_the_cpu(race, figure, options):
    block = dispatchguard.guard(**options)
    contexts = {"guard()": lambda: block, "enable(), 2.16": partial(enabled, guard_as_for(NEWEST, **options))}
    for column, share in shares(race, WORKLOADS["Llama decoding"]("cpu"), contexts).items():
        figure(TABLE, "Llama decoding on the CPU", column, share)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size(race, figure, device, options, name):
    newest = partial(enabled, guard_as_for(NEWEST, **options))

    @contextmanager
    def with_a_table():
        with newest():
            table = torch.ones(4, dtype=torch.float64, device=device)
            yield
            del table

    contexts = {
        "plain": nullcontext,
        "enable(), 2.13": partial(enabled, guard_as_for("2.13.0", **options)),
        "enable(), 2.16": newest,
        "2.16, one float64 tensor alive": with_a_table,
    }
    work = FULL_SIZE[name](device)
    times = race({way: (context, work) for way, context in contexts.items()}, rounds=4, tries=4, warm_ups=8)
    for way in list(contexts)[1:]:
        figure("full-size", name, way, times[way] / times["plain"])
