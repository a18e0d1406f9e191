"""Trains three small models on `mps` for a few steps, so that the default checks meet the ops of real programs."""

import torch
from torch import nn


def models():
    """Each with the shape of its input."""
    image = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)]
    yield nn.Sequential(*image), (4, 3, 16, 16)
    yield nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True), (4, 10, 32)
    yield nn.LSTM(8, 16, batch_first=True), (4, 10, 8)


torch.manual_seed(0)
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    for model, shape in models():
        model.to("mps", dtype)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)  # the default underflows in float16
        for _ in range(3):
            output = model(torch.randn(shape).to("mps", dtype))
            output = (output[0] if isinstance(output, tuple) else output).flatten(1)
            loss = nn.functional.cross_entropy(output, torch.arange(len(output), device="mps"))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(type(model).__name__, dtype, loss.item())
        assert loss.isfinite()
