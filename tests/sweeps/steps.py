"""A step of inference or training for any of the architectures."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from architectures import ARCHITECTURES, Built
from torch.utils._pytree import tree_map_only

# Each with its autocast dtype.
TASKS = {
    "train-scaler": torch.float16,
    "train": None,
    "train-bfloat16": torch.bfloat16,
    "infer-float16": torch.float16,
    "infer": None,
}


def build(name: str, device: str, size: str) -> Built:
    """The same weights and batch each time."""
    torch.manual_seed(0)
    with torch.device(device) if size == "full" else nullcontext():  # the CPU takes long to draw a billion weights
        built = ARCHITECTURES[name](size)
    return built._replace(
        model=built.model.to(device), batch=tree_map_only(torch.Tensor, lambda each: each.to(device), built.batch)
    )


class Step:
    """Builds the model. Each call is one step. `backend` is one of torch.compile's."""

    def __init__(self, name: str, task: str, device: str, size: str, backend: str | None = None) -> None:
        self._built = build(name, device, size)
        self._model = self._built.model.train(task.startswith("train"))
        self._autocast = torch.autocast(device, TASKS[task], enabled=TASKS[task] is not None)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5)
        # Its first steps overflow, and by the fourth it has backed off.
        self._scaler = torch.amp.GradScaler(device, 2.0**26, backoff_factor=2.0**-8, enabled=task == "train-scaler")
        self._decodes = not backend and "input_ids" in self._built.batch and self._model.can_generate()
        self._tokens = 3 if size == "tiny" else 16
        self.overflows = 0
        for part in self._built.compiled_parts if backend else ():
            self._model.get_submodule(part).compile(backend=backend)

    def __call__(self) -> None:
        self._train() if self._model.training else self._infer()

    def _train(self) -> None:
        with self._autocast:
            loss = self._built.run(self._model, self._built.batch)
        scale = self._scaler.get_scale()
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.overflows += self._scaler.get_scale() < scale

    @torch.no_grad()
    def _infer(self) -> None:
        with self._autocast:
            if self._decodes:
                prompt = {key: value for key, value in self._built.batch.items() if key != "labels"}
                self._model.generate(**prompt, min_new_tokens=self._tokens, max_new_tokens=self._tokens)
            else:
                self._built.run(self._model, self._built.batch)
