"""Well-known models, pretrained or, for a machine with no network, built with seeded weights."""

import torch
import transformers
from support import sample


def _seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build().eval()


def distilgpt2(pretrained=True):
    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return _seeded(lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)))


def whisper_tiny(pretrained=True):
    if pretrained:
        return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    return _seeded(lambda: transformers.WhisperForConditionalGeneration(transformers.WhisperConfig()))


def resnet18():
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 1000}
    return _seeded(lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)))


def tokens(device, length=12):
    return torch.randint(5000, (1, length), generator=torch.Generator().manual_seed(0)).to(device)


def generate(model, device):
    prompt = tokens(device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)


def transcribe(model, device, features=None):
    features = sample(1, 80, 3000) if features is None else features
    return model.generate(features.to(device, model.dtype), max_new_tokens=24)


def training_step(model, **batch):
    """The loss before and after one step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        return torch.stack([loss.detach(), model(**batch).loss])


def language_step(model, device):
    return training_step(model, input_ids=tokens(device), labels=tokens(device))


def image_step(model, device):
    images = sample(4, 3, 64, 64, dtype=model.dtype, device=device)
    return training_step(model.train(), pixel_values=images, labels=torch.arange(4, device=device))
