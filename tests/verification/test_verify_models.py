"""`verify` raises no false alarm on real models. This is a hard test on a GPU, whose kernels are not the CPU's."""

from functools import partial

import pytest
import torch

from dispatchguard import simulator

pytest.importorskip("transformers")
import real_models

pytestmark = pytest.mark.slow

WORKLOADS = {
    "whisper-tiny": (partial(real_models.whisper_tiny, pretrained=False), real_models.transcribe),
    "distilgpt2": (partial(real_models.distilgpt2, pretrained=False), real_models.generate),
    "resnet18-step": (real_models.resnet18, real_models.image_step),
}
WITH_BACKWARD = {**WORKLOADS, "distilgpt2-step": (WORKLOADS["distilgpt2"][0], real_models.language_step)}


@pytest.fixture(scope="module")
def device():
    if torch.cuda.is_available():
        return "cuda"
    simulator.install_if_needed()
    return "mps"


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "autocast"])
@pytest.mark.parametrize("workload", WITH_BACKWARD)
def test_no_false_alarm(workload, precision, device, protect):
    build, use = WITH_BACKWARD[workload]
    model = build().to(device, torch.float32 if precision == "autocast" else getattr(torch, precision))
    with protect(device=device, verify=True) as guard, torch.autocast(device, enabled=precision == "autocast"):
        use(model, device)
    assert [(event.op, event.reason) for event in guard.report.events if event.rule == "verify"] == []
    ((_, evidence),) = guard.report.evidence
    assert len({seen.features.op for seen in evidence}) >= 10
