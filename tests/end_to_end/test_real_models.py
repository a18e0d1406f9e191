"""Well-known models give the CPU's answers under the guard. With a CUDA GPU, they run there under the `mps` pack."""

import copy
import os

import pytest
import torch

import dispatchguard

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

import real_models  # noqa: E402

PRETRAINED = not os.environ.get("HF_HUB_OFFLINE")


def speech_features():
    """A rising tone, which makes the model say more than noise does."""
    seconds = torch.arange(48000) / 16000
    extract = transformers.WhisperFeatureExtractor()
    wave = (torch.sin(2 * torch.pi * 200 * seconds**2) * torch.sin(9 * seconds)).numpy()
    return extract(wave, sampling_rate=16000, return_tensors="pt").input_features


USES = {
    "whisper-tiny transcribes": (
        lambda: real_models.whisper_tiny(PRETRAINED),
        lambda model, device: real_models.transcribe(model, device, speech_features()),
    ),
    "distilgpt2 generates": (lambda: real_models.distilgpt2(PRETRAINED), real_models.generate),
    "distilgpt2 trains": (lambda: real_models.distilgpt2(PRETRAINED), real_models.language_step),
    "ResNet-18 trains": (real_models.resnet18, real_models.image_step),
}


@pytest.fixture(params=["mode", "hooks"])
def protected(request):
    """The device, and a context that guards it."""
    if torch.cuda.is_available():
        from conftest import enabled

        torch.backends.cudnn.allow_tf32 = False
        return "cuda", (dispatchguard.guard if request.param == "mode" else enabled)(device="cuda", rules=["mps"])
    protect = dispatchguard.guard if request.param == "mode" else request.getfixturevalue("hooks")
    return request.getfixturevalue("device"), protect()


@pytest.mark.parametrize("name", USES)
def test_gives_the_cpus_answer_with_no_fallback(protected, name):
    (build, use), (device, protection) = USES[name], protected
    model = build()
    expected = use(copy.deepcopy(model), "cpu")
    with protection as guard:
        actual = use(model.to(device), device)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-3, atol=1e-3)
    assert [event for event in guard.report.events if event.action == "cpu" or event.bytes_moved > 1000] == []
