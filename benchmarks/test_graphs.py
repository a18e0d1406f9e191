"""`audit` beside lowering, and compiled code beside the same code unguarded: `pytest benchmarks/test_graphs.py -s`."""

import statistics
import time
from contextlib import contextmanager, nullcontext

import pytest
import torch

import dispatchguard

pytest.importorskip("transformers")
import real_models
from graph_models import Logits, gpt2
from support import sample

VULKAN = "executorch-vulkan"


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@pytest.mark.parametrize("name", ["distilgpt2", "resnet18"])
def test_audit_beside_lowering(benchmark, name):
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    if name == "resnet18":
        program = torch.export.export(Logits(real_models.resnet18()), (sample(1, 3, 224, 224),))
    else:
        program = torch.export.export(gpt2(6), (real_models.tokens("cpu"),))
    first = seconds_of(lambda: dispatchguard.audit(program, target=VULKAN))
    benchmark.pedantic(dispatchguard.audit, (program,), {"target": VULKAN}, rounds=5)
    # The least that tells what is delegated, and then what a user runs.
    config = exir.EdgeCompileConfig(_check_ir_validity=False)

    def partition():
        VulkanPartitioner().partition(exir.to_edge(program, compile_config=config).exported_program())

    def lower():
        exir.to_edge_transform_and_lower(program, partitioner=[VulkanPartitioner()], compile_config=config)

    ways = (partition, lower) if name == "resnet18" else (partition,)  # ExecuTorch cannot serialise attention's -inf
    peers = {peer.__name__: min(seconds_of(peer) for _ in range(2)) for peer in ways}
    benchmark.extra_info.update(peers, first=first)
    best = benchmark.stats["min"]
    ratios = ", ".join(f"{peer} {seconds:.1f} s = {seconds / best:.0f}x" for peer, seconds in peers.items())
    print(f"\n{name}: audit {best:.3f} s ({first:.3f} s the first time); {ratios}")


def test_audit_at_ten_times_the_size(benchmark):
    usual, large = (torch.export.export(gpt2(n, n_embd=48), (real_models.tokens("cpu"),)) for n in (12, 120))
    nodes = [dispatchguard.audit(program, target=VULKAN).nodes for program in (usual, large)]
    peer = min(seconds_of(lambda: dispatchguard.audit(usual, target=VULKAN)) for _ in range(5))
    benchmark.pedantic(dispatchguard.audit, (large,), {"target": VULKAN}, rounds=5)
    ratio = benchmark.extra_info["large / usual"] = benchmark.stats["min"] / peer
    print(f"\n{nodes[1]} nodes take {ratio:.1f} times as long as {nodes[0]} nodes, which take {peer:.3f} s")


@contextmanager
def enabled(**options):
    try:
        yield dispatchguard.enable(**options)
    finally:
        dispatchguard.disable()


# The batch, whether it trains, and torch.compile's mode. On one short prompt the GPU waits for Python.
WORKLOADS = {
    "inference": ((16, 512), False, None),
    "training": ((16, 512), True, None),
    "one-prompt": ((1, 16), False, None),
    "one-prompt-cuda-graphs": ((1, 16), False, "reduce-overhead"),
}
STEPS, ROUNDS = 10, 11


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_compiled_model_beside_unguarded(benchmark, workload):
    shape, trains, mode = WORKLOADS[workload]
    torch.compiler.reset()
    model = gpt2(6).to("cuda", torch.bfloat16)
    compiled = torch.compile(lambda tokens: model(tokens).float().logsumexp(-1).mean(), mode=mode)
    tokens = torch.randint(5000, shape, device="cuda")
    ways = {"unguarded": lambda **_: nullcontext(), "guard()": dispatchguard.guard, "enable()": enabled}
    seconds, events = {way: [] for way in ways}, set()

    def steps(count):
        for _ in range(count):
            loss = compiled(tokens)
            if trains:
                model.zero_grad()
                loss.backward()
        torch.cuda.synchronize()

    def one_round():  # the ways take turns, so that a change in the machine's state falls on all
        for way, protect in ways.items():
            with protect(device="cuda", rules=["mps"]) as guard, torch.set_grad_enabled(trains):
                steps(3)
                seconds[way].append(seconds_of(lambda: steps(STEPS)) / STEPS)
            events.update((event.op, event.rule) for event in (guard.report.events if guard else ()))

    benchmark.pedantic(one_round, rounds=ROUNDS, warmup_rounds=1)
    peer = statistics.median(seconds.pop("unguarded"))
    ratios = {way: round(statistics.median(times) / peer, 3) for way, times in seconds.items()}
    benchmark.extra_info.update(ratios)
    print(f"\n{workload}: {ratios} of {peer * 1e3:.2f} ms; interventions: {sorted(events)}")


def test_mode_around_a_small_compiled_model(benchmark, mps_device):
    """Inductor on the CPU, where `guard()` sees the same matrix products and the arithmetic is next to nothing."""
    model, tokens = gpt2(6, n_embd=24, vocab_size=5000), real_models.tokens("cpu", 4)
    compiled = torch.compile(model)
    seconds = {nullcontext: [], dispatchguard.guard: []}

    def one_round():
        for protect, times in seconds.items():
            with protect(), torch.no_grad():
                compiled(tokens)
                times.append(seconds_of(lambda: [compiled(tokens) for _ in range(STEPS)]) / STEPS)

    benchmark.pedantic(one_round, rounds=200, warmup_rounds=1)
    peer, guarded = map(min, seconds.values())
    benchmark.extra_info["guard()"] = guarded / peer
    print(f"\nguard(): {guarded / peer:.3f} of {peer * 1e3:.2f} ms")
