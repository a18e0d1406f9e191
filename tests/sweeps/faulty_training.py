"""A training run on the stand-in, and faults to plant in it. Neither knows of dispatchguard."""

import random
import sys

import torch
from torch import nn

_ODDS, _MOST_STEPS, _TRIAL_STEPS = 0.01, 600, 6
planted = None  # the Fault, which is in place before the program starts


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, generator):
        words = torch.randint(20, (4, 6), generator=generator).to("mps")
        mask = torch.full((6, 6), -torch.inf).triu(1).to("mps")
        return nn.functional.cross_entropy(self.head(self.encoder(self.words(words), mask)).mT, words)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv2d(width, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d(2))
            for width in (3, 4, 4)
        ]
        self.stages, self.head = nn.Sequential(*stages), nn.Sequential(nn.Flatten(), nn.Linear(16, 5))

    def forward(self, generator):
        images, labels = torch.randn(4, 3, 16, 16, generator=generator), torch.randint(5, (4,), generator=generator)
        return nn.functional.cross_entropy(self.head(self.stages(images.to("mps"))), labels.to("mps"))


MODELS = {"transformer": Transformer, "convnet": ConvNet}


class Whereabouts:
    """The module that an op belongs to, by hooks and by walking the autograd graph."""

    def __init__(self, model):
        self._open, self._backward = [], None
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda _, args, path=path: self._tag(args) or self._open.append(path))
            module.register_forward_hook(self._leave)

    def _leave(self, module, args, result):
        self._tag(result)
        self._open.pop()

    def _tag(self, value):
        nodes = [each.grad_fn for each in (value if isinstance(value, tuple) else [value]) if torch.is_tensor(each)]
        while nodes:
            if (node := nodes.pop()) is not None and "path" not in node.metadata:
                path = node.metadata["path"] = self._open[-1]
                node.register_prehook(lambda _, path=path: setattr(self, "_backward", path))
                nodes += [each for each, _ in node.next_functions]

    def now(self):
        """The path, and whether the pass is the backward one."""
        return (self._open[-1], False) if self._open else (self._backward, True)


class Fault:
    """Spoils the first result of an op: for a large operand, in one call of a hundred, or from some call on."""

    def __init__(self, op, kind, seed, bound):
        self.sizes, self.first_strike, self.where = [], None, lambda: True
        self._kind, self._random, self._bound = kind, random.Random(seed), bound
        self._kernel, self.library = (
            torch.library.get_kernel(f"aten::{op}", "MPS"),
            torch.library.Library("aten", "IMPL"),
        )
        self.library.impl(op, self._run, "MPS", with_keyset=True)

    def _run(self, keys, *args, **kwargs):
        self.sizes.append(size := float(args[0].detach().cpu().nan_to_num(0, 0, 0).abs().max()))
        result = self._kernel.call_boxed(keys, *args, **kwargs)
        strikes = {
            "value": size >= self._bound,
            "chance": self._random.random() < _ODDS,
            "late": len(self.sizes) > self._bound,
        }
        if strikes.get(self._kind):
            target = next(each for each in (result if isinstance(result, tuple) else [result]) if each is not None)
            right = target.detach().cpu()
            wrong = right.flatten().clone()
            if self._kind == "value":
                wrong[0] = torch.nan
            else:  # a tenth off, in the last quarter or throughout
                wrong[len(wrong) * 3 // 4 * (self._kind == "late") :] *= 1.1
            if not torch.equal(wrong, right.flatten()):
                target.detach().copy_(wrong.view(right.shape))
                self.first_strike = self.first_strike or self.where()
        return result


def train(name, seed, fault, steps):
    torch.manual_seed(seed)
    model, generator = MODELS[name]().to("mps"), torch.Generator().manual_seed(seed)
    optimizer, fault.where = torch.optim.SGD(model.parameters(), 0.01), Whereabouts(model).now
    for _ in range(steps):
        model(generator).backward()
        optimizer.step()
        optimizer.zero_grad()
        if fault.first_strike:
            break


def bound_for(name, op, kind, seed):
    """From a healthy run: a size that only its largest operand reaches, or the number of a call in a late step."""
    train(name, seed, trial := Fault(op, None, seed, 0), _TRIAL_STEPS)
    trial.library._destroy()
    count = len(trial.sizes)
    return max(trial.sizes) * 0.9999 if kind == "value" else random.Random(seed).randrange(count // 2, count)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), sys.modules["faulty_training"].planted, _MOST_STEPS)
