"""`audit` and `rewrite` beside their peers, and compiled code beside the same code unguarded."""

from contextlib import nullcontext
from functools import partial

import pytest
import real_models
import torch
from graph_models import Logits, gpt2
from racing import NEWEST, enabled, guard_as_for, repeated
from support import sample

import dispatchguard

audit = partial(dispatchguard.audit, target="executorch-vulkan")


def exported_gpt2(layers, **sizes):
    return torch.export.export(gpt2(layers, **sizes), (real_models.tokens("cpu"),))


@pytest.mark.parametrize("name", ["distilgpt2", "ResNet-18"])
def test_audit_beside_lowering(race, figure, name):
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    if name == "ResNet-18":
        program = torch.export.export(Logits(real_models.resnet18()), (sample(1, 3, 224, 224),))
    else:
        program = exported_gpt2(6)
    config = exir.EdgeCompileConfig(_check_ir_validity=False)

    def partition():  # the least that tells what is delegated
        VulkanPartitioner().partition(exir.to_edge(program, compile_config=config).exported_program())

    times = race({"partition": partition, "audit": partial(audit, program)}, rounds=1)
    figure("audit", name, "speed-up", times["partition"] / times["audit"])


def test_audit_at_ten_times_the_size(race, figure):
    times = race({str(layers): partial(audit, exported_gpt2(layers, n_embd=48)) for layers in (12, 120)}, rounds=3)
    figure("export", "`audit` of GPT-2 with 120 layers, beside 12 layers", "time / peer", times["120"] / times["12"])


@pytest.mark.parametrize("layers", [1, 24])
def test_rewrite_beside_export(race, figure, layers):
    class Sampler(torch.nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens).bfloat16().argmax(-1)

    export = partial(torch.export.export, Sampler(gpt2(layers, n_embd=48)), (real_models.tokens("cpu"),))
    times = race(
        {"export": export, "rewrite": partial(dispatchguard.rewrite, export(), target="executorch-metal")}, rounds=2
    )
    row = f"`rewrite` of a {layers}-layer GPT-2 with a sampler, beside exporting it"
    figure("export", row, "time / peer", times["rewrite"] / times["export"])


# The batch, whether it trains, and torch.compile's mode. On one short prompt the GPU waits for Python.
COMPILED = {
    "inference, 16 x 512 tokens": ((16, 512), False, None),
    "training, 16 x 512 tokens": ((16, 512), True, None),
    "one prompt of 16 tokens": ((1, 16), False, None),
    "one prompt, CUDA graphs": ((1, 16), False, "reduce-overhead"),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("workload", COMPILED)
def test_compiled_model_beside_unguarded(race, figure, options, workload):
    shape, trains, mode = COMPILED[workload]
    torch.compiler.reset()
    model, tokens = gpt2(6).to("cuda", torch.bfloat16), torch.randint(5000, shape, device="cuda")
    compiled = torch.compile(lambda tokens: model(tokens).float().logsumexp(-1).mean(), mode=mode)

    @torch.set_grad_enabled(trains)
    def step():
        loss = compiled(tokens)
        if trains:
            model.zero_grad()
            loss.backward()

    block = guard_as_for(NEWEST, **options)
    contexts = {
        "unguarded": nullcontext,
        "guard(), 2.16": lambda: block,
        "enable(), 2.16": partial(enabled, guard_as_for(NEWEST, **options)),
    }
    if not trains and mode is None:  # other rules mean another compilation
        contexts["enable(), 2.13"] = partial(enabled, guard_as_for("2.13.0", **options))
    for context in contexts.values():  # compiles, before it is this process's turn
        with context():
            repeated(step, 3)()
    pairs = {way: (context, repeated(step, 10)) for way, context in contexts.items()}
    times = race(pairs, rounds=4, tries=3, warm_ups=2)
    for way in list(contexts)[1:]:
        figure("compiled", workload, way, times[way] / times["unguarded"])
