"""Programs that the graph tests and benchmarks share."""

import torch


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, *inputs, dynamic=None):
    """`dynamic` has the dynamic dimensions of each input."""
    return torch.export.export(Function(function), inputs, dynamic_shapes=dynamic and (dynamic,))


class Logits(torch.nn.Module):
    """A Hugging Face model that takes one tensor and returns one."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, inputs):
        return self.model(inputs, **self.options).logits


def gpt2(layers, **sizes):
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, **sizes))
    return Logits(model.eval(), use_cache=False)
