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


def endless_decoding(device):
    """Each call goes on from the last, so every step has a length that no step has had."""
    with torch.device(device):
        model, token = LANGUAGE_MODELS["Llama"]().eval(), torch.arange(4)[None]
    cache = None

    @torch.no_grad()
    def decode():
        nonlocal token, cache
        for _ in range(8):
            out = model(token, past_key_values=cache, use_cache=True)
            token, cache = out.logits[:, -1:].argmax(-1), out.past_key_values

    decode.never_repeats = True
    return decode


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


def vit_training(device):
    """Its layer norms have an `eps` of 1e-12, which a rule meets before torch 2.14."""
    sizes = {key: _NARROW[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    config = transformers.ViTConfig(intermediate_size=64, image_size=8, patch_size=4, **sizes)
    model, images = transformers.ViTForImageClassification(config).to(device), torch.ones(2, 3, 8, 8, device=device)
    labels = torch.arange(2, device=device)
    return _training(model, lambda: model(images, labels=labels).loss)


def ppo(device):
    """A rollout that samples an action at each step, which two rules meet on torch 2.13, and then one update."""

    def network(outputs):
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        return torch.nn.Sequential(linear(4, 32), tanh(), linear(32, 32), tanh(), linear(32, outputs))

    actor, critic = both = torch.nn.ModuleList([network(2), network(1)]).to(device)
    states = torch.randn(16, 4, 4, device=device)

    @torch.no_grad()
    def act(state):
        choices = torch.distributions.Categorical(logits=actor(state))
        action = choices.sample()
        return action, choices.log_prob(action), critic(state)[:, 0]

    def loss():
        actions, earlier, values = map(torch.stack, zip(*map(act, states), strict=True))
        choices, advantages = torch.distributions.Categorical(logits=actor(states)), 1 - values
        ratios = (choices.log_prob(actions) - earlier).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages) + 0.01 * choices.entropy()
        return (critic(states) - 1).square().mean() - gain.mean()

    return _training(both, loss)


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
    "Llama decoding, bfloat16": decoding("Llama", dtype=torch.bfloat16),
    "Llama decoding, ever new lengths": endless_decoding,
    "GPT-2 decoding": decoding("GPT-2"),
    "OPT decoding": decoding("OPT"),
    "Qwen3 decoding, bfloat16": decoding("Qwen3", dtype=torch.bfloat16),
    "Llama training": language_training("Llama"),
    "GPT-2 training": language_training("GPT-2"),
    "ResNet training": image_training,
    "ViT training": vit_training,
    "PPO": ppo,
}
