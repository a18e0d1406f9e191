"""Twenty architectures with seeded weights, each with a batch. Batches are padded wherever the model takes a mask.

A size is "full" (as published), "shallow" (as wide, with few layers, so that it compiles quickly) or "tiny".
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Any]


class Built(NamedTuple):
    model: nn.Module
    batch: Batch
    run: Callable[[nn.Module, Batch], Any]  # gives the loss in training
    compiled_parts: tuple[str, ...] = ("",)


def _images(size: str, rows: int = 32) -> Tensor:
    return torch.randn(2, 3, 32, 32) if size == "tiny" else torch.randn(rows, 3, 224, 224)


def _mask(rows: int, length: int) -> Tensor:
    """The first row is whole, and each of the others is shorter."""
    return (torch.arange(length) < torch.linspace(length, length / 2, rows)[:, None]).long()


def _transformers_batch(data: str, config: Any, size: str) -> Batch:
    rows, length = (2, 8) if size == "tiny" else (4, 256)
    if data == "image":
        images = _images(size)
        return {"pixel_values": images, "labels": torch.randint(config.num_labels, images.shape[:1])}
    if data == "boxes":
        images = _images(size, rows)
        mask = _mask(rows, images.size(3))[:, None].repeat(1, images.size(2), 1)
        boxes = [torch.rand(count, 4) / 4 + 0.25 for count in range(1, rows + 1)]
        labels = [{"boxes": each, "class_labels": torch.randint(2, each.shape[:1])} for each in boxes]
        return {"pixel_values": images * mask[:, None], "pixel_mask": mask, "labels": labels}
    words, mask = torch.randint(3, config.vocab_size, (rows, length)), _mask(rows, length)
    mask = mask.flip(1) if data == "prompt" else mask  # padded on the left, so the first rows attend to nothing
    labels = words.masked_fill(mask == 0, -100)
    if data in ("text", "prompt"):
        return {"input_ids": words * mask, "attention_mask": mask, "labels": labels}
    if data == "mel":
        features = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "labels": labels}
    mask = _mask(rows, 640 * length)
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask, "labels": labels[:, ::4].clone()}


def _own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def _transformers(name: str, data: str, full: Batch, shallow: Batch, tiny: Batch, size: str) -> Built:
    import transformers

    transformers.logging.set_verbosity_error()
    model_class = getattr(transformers, name)
    options = {"full": full, "shallow": full | shallow, "tiny": full | shallow | tiny}[size]
    if data == "boxes":
        backbone = transformers.ResNetConfig(**options["backbone_config"], out_features=["stage4"])
        options = options | {"backbone_config": backbone}
    config = model_class.config_class(**options)
    parts = ("model",) if data == "boxes" else ("",)  # matching boxes runs in SciPy
    return Built(model_class(config), _transformers_batch(data, config, size), _own_loss, parts)


def _detector(name: str, size: str) -> Built:
    from torchvision.models import detection, resnet

    block, depths = (resnet.Bottleneck, [3, 4, 6, 3]) if size == "full" else (resnet.BasicBlock, [1] * 4)
    stages, side = ([2, 3, 4] if name == "RetinaNet" else [1, 2, 3, 4]), 64 if size == "tiny" else 512
    backbone = detection.backbone_utils.BackboneWithFPN(
        resnet.ResNet(block, depths),
        {f"layer{stage}": str(at) for at, stage in enumerate(stages)},
        [2 ** (stage + 5) * block.expansion for stage in stages],
        8 if size == "tiny" else 256,
        detection.retinanet.LastLevelP6P7(*[8 if size == "tiny" else 256] * 2) if name == "RetinaNet" else None,
    )
    options = {"score_thresh": 0.0} if name == "RetinaNet" else {"box_score_thresh": 0.0}  # untrained scores are low
    if size == "tiny" and name != "RetinaNet":
        options |= {"rpn_post_nms_top_n_test": 8, "box_batch_size_per_image": 4, "box_detections_per_img": 2}
    model = getattr(detection, name)(backbone, num_classes=5, min_size=side, max_size=2 * side, **options)
    images, targets = [torch.rand(3, side, side * 3 // 2), torch.rand(3, side, side)], []
    for image, count in zip(images, (3, 0), strict=True):
        corners = torch.rand(count, 2) * side / 2
        boxes, masks = torch.cat([corners, corners + side / 3], 1), torch.rand(count, *image.shape[1:]) < 0.5
        targets.append({"boxes": boxes, "labels": torch.randint(1, 5, (count,)), "masks": masks.byte()})

    def run(model: nn.Module, batch: Batch) -> Any:
        return sum(model(**batch).values()) if model.training else model(batch["images"])

    # The rest has shapes that depend on the data, and would break into hundreds of graphs.
    return Built(model, {"images": images, "targets": targets}, run, ("backbone",))


def _classify(model: nn.Module, batch: Batch) -> Tensor:
    scores = model(*batch["inputs"])
    return F.cross_entropy(scores["out"] if isinstance(scores, dict) else scores, batch["labels"], label_smoothing=0.1)


def _deeplab(size: str) -> Built:
    from torchvision.models import resnet, segmentation

    depths, images = [3, 4, 6, 3] if size == "full" else [1] * 4, _images(size, 8)
    trunk = resnet.ResNet(resnet.Bottleneck, depths, replace_stride_with_dilation=[False, True, True])
    layers = list(trunk.children())[: 5 if size == "tiny" else 8]
    backbone = segmentation.deeplabv3.IntermediateLayerGetter(nn.Sequential(*layers), {str(len(layers) - 1): "out"})
    model = segmentation.DeepLabV3(backbone, segmentation.deeplabv3.DeepLabHead(256 if size == "tiny" else 2048, 21))
    labels = torch.randint(21, images[:, 0].shape)
    labels[:, :8] = -100
    return Built(model, {"inputs": [images], "labels": labels}, _classify)


def _timm(full: str, shallow: str, size: str) -> Built:
    import timm

    model, images = timm.create_model(full if size == "full" else shallow, num_classes=10), _images(size)
    images = images.contiguous(memory_format=torch.channels_last)
    return Built(model, {"inputs": [images], "labels": torch.randint(10, images.shape[:1])}, _classify)


class _Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(100, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, 10))

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        packed = nn.utils.rnn.pack_padded_sequence(self.words(words), lengths.cpu(), batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]).mT


def _lstm(size: str) -> Built:
    mask, width = (_mask(2, 4), 8) if size == "tiny" else (_mask(32, 64), 512)
    inputs = [torch.randint(1, 100, mask.shape) * mask, mask.sum(1)]
    labels = torch.randint(10, mask.shape).masked_fill(mask == 0, -100)
    return Built(_Tagger(width), {"inputs": inputs, "labels": labels}, _classify, ("head",))  # Dynamo skips RNNs


class _UNet(nn.Module):
    def __init__(self, outer: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(outer, width, 3, 2, 1), nn.GroupNorm(4, width), nn.SiLU())
        self.inner = _UNet(width, 2 * width, depth - 1) if depth else nn.InstanceNorm3d(width)
        self.up = nn.ConvTranspose3d(2 * width, outer, 2, 2)

    def forward(self, volume: Tensor) -> Tensor:
        return self.up(torch.cat([skipped := self.down(volume), self.inner(skipped)], 1))


def _unet(size: str) -> Built:
    side, width, depth = {"full": (64, 32, 3), "shallow": (64, 32, 1), "tiny": (8, 4, 1)}[size]
    batch = {"inputs": [torch.randn(2, 4, side, side, side)], "labels": torch.randint(4, (2, side, side, side))}
    return Built(_UNet(4, width, depth), batch, _classify)


def _sides(width: int, layers: int, heads: int) -> Batch:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    return {"d_model": width} | {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}


_ONE = {"num_hidden_layers": 1}
_NARROW = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
_WORDS = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
_MIXTRAL = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16}
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
_STAGES = {"depths": [1, 1, 1, 1]}
_TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], **_STAGES}
# The class, its data, and how each size's config differs from the one before.
_IN_TRANSFORMERS = {
    "gpt2": ("GPT2LMHeadModel", "prompt", {}, {"n_layer": 1}, {"n_embd": 32, "n_head": 2, **_WORDS}),
    "llama-1.1b": ("LlamaForCausalLM", "prompt", _LLAMA, _ONE, _NARROW | _WORDS | {"num_key_value_heads": 1}),
    "mixtral-small": ("MixtralForCausalLM", "prompt", _MIXTRAL, _ONE, _NARROW | _WORDS | {"num_key_value_heads": 1}),
    "bert-base": ("BertForMaskedLM", "text", {}, _ONE, _NARROW | _WORDS),
    "t5-base": ("T5ForConditionalGeneration", "text", _T5, {"num_layers": 1}, {"d_model": 32, "d_ff": 32, **_WORDS}),
    "whisper-small": (
        "WhisperForConditionalGeneration",
        "mel",
        _sides(768, 12, 12),
        _sides(768, 1, 12),
        _sides(16, 1, 2) | _WORDS | {"max_source_positions": 16, "decoder_start_token_id": 1},
    ),
    "wav2vec2-base": (
        "Wav2Vec2ForCTC",
        "audio",
        {"layerdrop": 0.0, "apply_spec_augment": False},  # or no two steps would run the same ops
        _ONE,
        _NARROW | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4},
    ),
    "vit-base": ("ViTForImageClassification", "image", {}, _ONE, _NARROW | {"image_size": 32}),
    "resnet-50": ("ResNetForImageClassification", "image", {}, _STAGES, _TINY_RESNET),
    "convnext-tiny": ("ConvNextForImageClassification", "image", {}, _STAGES, {"hidden_sizes": [8, 8, 16, 16]}),
    "swin-tiny": (
        "SwinForImageClassification",
        "image",
        {},
        {"depths": [2, 1], "num_heads": [3, 6]},
        {"image_size": 32, "embed_dim": 12, "window_size": 4},
    ),
    "detr": (
        "DetrForObjectDetection",
        "boxes",
        {"backbone_config": {}},
        {"backbone_config": _STAGES, **_sides(256, 1, 8)},
        {"backbone_config": _TINY_RESNET, **_sides(16, 1, 2), "num_queries": 4},
    ),
}
ARCHITECTURES: dict[str, Callable[[str], Built]] = {
    **{name: partial(_transformers, *row) for name, row in _IN_TRANSFORMERS.items()},
    "faster-rcnn": partial(_detector, "FasterRCNN"),
    "mask-rcnn": partial(_detector, "MaskRCNN"),
    "retinanet": partial(_detector, "RetinaNet"),
    "deeplabv3": _deeplab,
    "efficientnet-b0": partial(_timm, "efficientnet_b0", "test_efficientnet"),
    "nfnet-l0": partial(_timm, "nfnet_l0", "test_nfnet"),
    "lstm": _lstm,
    "unet-3d": _unet,
}
