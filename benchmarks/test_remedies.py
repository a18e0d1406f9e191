"""A CPU fallback beside PyTorch's own fallback, and each on-device remedy beside a CPU fallback."""

import os
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from racing import enabled, repeated

import dispatchguard
from dispatchguard import simulator

SIZES = {"64 B": 64, "1 MB": 1 << 20, "16 MB": 16 << 20}
WITHOUT_KERNELS = {
    "_add_relu": lambda x, y: torch._add_relu(x, y),
    "heaviside": lambda x, y: torch.heaviside(x, y),
    "heaviside_": lambda x, y: x.heaviside_(y),
    "frexp": lambda x, y: torch.frexp(x),
    "channel_shuffle": lambda x, y: F.channel_shuffle(x.view(1, 4, 2, -1), 2),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("op", WITHOUT_KERNELS)
def test_fallback_beside_torchs(race, figure, device, op, size):
    if device != "mps" or simulator.is_installed() or os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK") != "1":
        pytest.skip("needs an mps device with PYTORCH_ENABLE_MPS_FALLBACK=1")

    def work(place):
        x, y = (torch.randn(SIZES[size] // 4).to(place) for _ in range(2))
        return repeated(lambda: WITHOUT_KERNELS[op](x, y), 100 if size == "64 B" else 2)

    block, process, on_device = dispatchguard.guard(), dispatchguard.guard(), work(device)
    contexts = {"fallback": nullcontext, "guard()": lambda: block, "enable()": partial(enabled, process)}
    contenders = {"plain CPU": work("cpu")} | {name: (context, on_device) for name, context in contexts.items()}
    times = race(contenders, rounds=3, tries=10)  # the heap takes several tries to settle
    if not block.report.events:
        pytest.skip("this torch has a kernel for the op")
    for name, column in ("guard()", "guard()"), ("enable()", "enable()"), ("fallback", "torch's fallback"):
        figure("fallback", f"{op}, {size}", column, times[name] / times["plain CPU"])


def _bfloat16(*shape, device):
    return torch.randn(shape, device="cpu").bfloat16().to(device)


def _gather(device):
    table, rows = _bfloat16(50257, 768, device=device), torch.arange(64, device=device)
    return lambda: F.embedding(rows, table)


def _argmax(device):
    return partial(torch.argmax, _bfloat16(64, 50257, device=device), -1)


def _product(device):
    return partial(torch.mm, _bfloat16(512, 768, device=device), _bfloat16(768, 3072, device=device))


def _strided_clamp(device):
    return partial(torch.Tensor.clamp_, torch.randn(4096, 1024, device=device).T, -1, 1)


def _batched_product(device):
    return partial(torch.bmm, torch.randn(2, 64, 40000, device=device), torch.randn(2, 40000, 64, device=device))


def _pad(device):
    return partial(F.pad, torch.randn(1, 16, 4, 256, 256, device=device), (0, 0, 0, 0, 1, 0))


ON_DEVICE = {
    "reinterpret: embedding, 50257 x 768": ("reinterpret", "embedding", _gather),
    "upcast: argmax, 64 x 50257": ("upcast", "argmax", _argmax),
    "upcast: mm, 512 x 768 x 3072": ("upcast", "mm", _product),
    "contiguous: clamp_, 4096 x 1024": ("contiguous", "clamp_", _strided_clamp),
    "chunk: bmm, inner size 40000": ("chunk", "bmm", _batched_product),
    "decompose: pad, 16 MB": ("decompose", "constant_pad_nd", _pad),
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_on_device_beside_a_fallback(race, figure, device, tmp_path, name):
    if device == "mps" and sys.platform != "darwin":
        pytest.skip("here the device is the CPU")
    action, op, build = ON_DEVICE[name]
    guards = {}
    for each in ("cpu", action):
        (pack := tmp_path / f"{each}.toml").write_text(f'[[rule]]\nid="x"\nops="{op}"\naction="{each}"\nreason="x"')
        guards[each] = dispatchguard.guard(device, rules=[pack], verify=False)
    work = build(device)
    times = race({each: (lambda guard=guard: guard, work) for each, guard in guards.items()}, rounds=5)
    assert {event.action for event in guards[action].report.events} == {action}
    figure("on-device", name, "speed-up", times["cpu"] / times[action])


@pytest.mark.parametrize("size", SIZES)
def test_float64_beside_the_cpu(race, figure, device, options, size):
    host = torch.randn(SIZES[size] // 8, dtype=torch.float64)
    with enabled(dispatchguard.guard(**options)):
        kept, count = host.to(device), 100 if size == "64 B" else 2
        times = race({"cpu": repeated(lambda: host * host, count), "kept": repeated(lambda: kept * kept, count)})
    figure("float64", f"mul, {size}", "time / plain CPU", times["kept"] / times["cpu"])


@pytest.mark.parametrize("size", ["64 B", "16 MB"])
def test_empty_op_beside_a_small_job(race, figure, device, options, size):
    weight, block = torch.ones(4, SIZES[size] // 16, device=device), dispatchguard.guard(**options)
    nothing, small = torch.ones(0, 4, device=device), torch.ones(4, 4, device=device)
    works = {"small": repeated(lambda: small @ small, 100), "empty": repeated(lambda: nothing @ weight, 100)}
    times = race({name: (lambda: block, work) for name, work in works.items()})
    figure("empty", f"mm with an operand of {size}", "time / a guarded 4 x 4 mm", times["empty"] / times["small"])
