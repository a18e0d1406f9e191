"""Launch-bound work: models so narrow that dispatch, not arithmetic, takes the time."""

import real_models
import torch
import torch.nn.functional as F
import transformers
from racing import repeated

_NARROW = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 128}
LANGUAGE_MODELS = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=64, **_NARROW)),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **_NARROW)),
    "Qwen3": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(intermediate_size=64, head_dim=8, num_key_value_heads=2, **_NARROW)
    ),
    "full GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "full Llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4)
    ),
    "OPT": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(ffn_dim=64, **_NARROW)),
}


def single_op(compute):
    def build(device):
        matrix = torch.ones(4, 4, device=device)
        return repeated(lambda: compute(matrix), 200)

    return build


def decoding(name, mode=torch.no_grad, dtype=torch.float32):
    def build(device):
        with torch.device(device):
            model, prompt = LANGUAGE_MODELS[name]().eval().to(dtype), torch.arange(4)[None]

        @mode()
        def decode():
            token, cache = prompt, None
            for _ in range(8):
                out = model(token, past_key_values=cache, use_cache=True)
                token, cache = out.logits[:, -1:].argmax(-1), out.past_key_values

        return decode

    return build


def _training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def language_training(name):
    def build(device):
        model, batch = LANGUAGE_MODELS[name]().to(device), torch.arange(8, device=device)[None]
        return _training(model, lambda: model(batch, labels=batch).loss)

    return build


def image_training(device):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4] * 4, depths=[2] * 4, layer_type="basic")
    model, images = transformers.ResNetForImageClassification(config).to(device), torch.ones(2, 3, 8, 8, device=device)
    labels = torch.arange(2, device=device)
    return _training(model, lambda: model(images, labels=labels).loss)


def resnet18_training(device):
    model, images = real_models.resnet18().train().to(device), torch.randn(32, 3, 224, 224, device=device)
    labels = torch.arange(32, device=device)
    return _training(model, lambda: model(images, labels=labels).loss)


FULL_SIZE = {
    "GPT-2 decoding": decoding("full GPT-2"),
    "Llama 1.1B decoding, bfloat16": decoding("full Llama", dtype=torch.bfloat16),
    "ResNet-18 training, batch 32": resnet18_training,
}
WORKLOADS = {
    "op: add": single_op(lambda x: x + x),
    "op: linear": single_op(lambda x: F.linear(x, x)),
    "op: to half": single_op(lambda x: x.half()),
    "op: zeros": single_op(lambda x: torch.zeros(4, device=x.device)),
    "Llama decoding": decoding("Llama"),
    "Llama decoding, inference mode": decoding("Llama", torch.inference_mode),
    "GPT-2 decoding": decoding("GPT-2"),
    "OPT decoding": decoding("OPT"),
    "Qwen3 decoding, bfloat16": decoding("Qwen3", dtype=torch.bfloat16),
    "Llama training": language_training("Llama"),
    "GPT-2 training": language_training("GPT-2"),
    "ResNet training": image_training,
}
