"""Ten architectures with seeded weights, at a published size or tiny, and a step of inference or training for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Architecture(NamedTuple):
    model: str  # the class in transformers
    data: str
    full: dict[str, Any]  # where it differs from the defaults of the model's config
    tiny: dict[str, Any]


_TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_TINY_WORDS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_STEADY = {"layerdrop": 0.0, "apply_spec_augment": False}  # or no two steps would run the same ops


def _whisper(width: int, layers: int, heads: int) -> dict[str, int]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}


ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", "text", {}, {"n_embd": 32, "n_layer": 1, "n_head": 2, **_TINY_WORDS}),
    "llama-1.1b": Architecture(
        "LlamaForCausalLM",
        "text",
        {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4},
        {**_TINY, **_TINY_WORDS, "num_key_value_heads": 1},
    ),
    "bert-base": Architecture("BertForMaskedLM", "text", {}, _TINY | _TINY_WORDS),
    "t5-base": Architecture(
        "T5ForConditionalGeneration",
        "text",
        {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0},
        {"d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0, **_TINY_WORDS},
    ),
    "whisper-small": Architecture(
        "WhisperForConditionalGeneration",
        "mel",
        _whisper(768, 12, 12),
        _whisper(16, 1, 2) | {"max_source_positions": 16},
    ),
    "wav2vec2-base": Architecture(
        "Wav2Vec2ForCTC", "audio", _STEADY, {**_TINY, **_STEADY, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}
    ),
    "vit-base": Architecture("ViTForImageClassification", "image", {}, _TINY | {"image_size": 32}),
    "resnet-50": Architecture(
        "ResNetForImageClassification", "image", {}, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    ),
    "convnext-tiny": Architecture(
        "ConvNextForImageClassification", "image", {}, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    ),
    "swin-tiny": Architecture(
        "SwinForImageClassification",
        "image",
        {},
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
}
# Each with its autocast dtype.
TASKS = {"infer": None, "infer-float16": torch.float16, "train": None, "train-bfloat16": torch.bfloat16}


def _batch(data: str, config: Any, tiny: bool) -> dict[str, torch.Tensor]:
    rows, length = (2, 8) if tiny else (4, 256)
    if data == "image":
        rows, side = (2, 32) if tiny else (32, 224)
        return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(config.num_labels, (rows,))}
    words = torch.randint(3, config.vocab_size, (rows, length))
    if data == "text":
        return {"input_ids": words, "attention_mask": torch.ones_like(words), "labels": words}
    if data == "mel":
        features = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "labels": words}
    return {"input_values": torch.randn(rows, 640 * length), "labels": words[:, : length // 4].clone()}


def stepper(name: str, task: str, device: str, tiny: bool) -> Callable[[], Callable[[], object]]:
    """Builds the model. What is returned starts a run, with a new optimizer, and gives that run's step."""
    import transformers

    transformers.logging.set_verbosity_error()
    architecture = ARCHITECTURES[name]
    model_class = getattr(transformers, architecture.model)
    config = model_class.config_class(**(architecture.tiny if tiny else architecture.full))
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(config).to(device).train(task.startswith("train"))
    batch = {key: value.to(device) for key, value in _batch(architecture.data, config, tiny).items()}
    autocast = torch.autocast(device, TASKS[task], enabled=TASKS[task] is not None)

    @torch.inference_mode()
    def infer() -> object:
        with autocast:
            if architecture.data == "text" and model.can_generate():
                count = 3 if tiny else 16
                prompt = {key: value for key, value in batch.items() if key != "labels"}
                return model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
            return model(**batch).logits

    def start() -> Callable[[], object]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

        def train() -> None:
            with autocast:
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return train if model.training else infer

    return start
