"""A healthy program gives the same results under `diagnose`, and its memory does not grow."""

import gc
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diagnosing import diagnose as diagnose
from support import sample
from torch import nn
from torch.utils.checkpoint import checkpoint


def train(optimizer_class, steps=3):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(6, 2)
    model = nn.Sequential(*layers).to("mps")
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    for _ in range(steps):
        with torch.autocast("mps", torch.bfloat16):
            loss = checkpoint(model, torch.randn(3, 2, 8, device="mps"), use_reentrant=False).float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return list(model.state_dict().values())


def draws():
    torch.manual_seed(0)
    generator, x = torch.Generator("mps").manual_seed(1), torch.rand(300, device="mps")
    made = [x.multinomial(5), torch.randperm(9, device="mps"), x.bernoulli(), torch.empty_like(x).exponential_()]
    return [*made, F.rrelu(x - 0.5, training=True), x.normal_(generator=generator), torch.rand(2, device="mps")]


def writes():
    x, out = sample(6, 6, device="mps"), torch.empty(0, device="mps")
    x[1:3].t().mul_(2)
    x.diagonal().add_(x[0].clone())
    x[x > 1] = 0
    torch.mm(x, x, out=out)
    torch.add(out, out, out=out)
    values, indices = torch.sort(out, out=(torch.empty_like(x), torch.empty(0, dtype=torch.long, device="mps")))
    torch._foreach_add_([x[0], x[1]], [x[2], x[3]])
    return [x, out, values, indices, torch.tensor([x._version, out._version]), x[:0].sum(), x.double().cumsum(0)]


def second_derivative():
    x = sample(5, device="mps").requires_grad_()
    (slope,) = torch.autograd.grad(x.sin().pow(3).sum(), x, create_graph=True)
    return [*torch.autograd.grad(slope.sum(), x), torch.func.vmap(torch.func.grad(torch.sin))(x.detach())]


def in_threads():
    results = [None] * 3

    def work(at):
        with torch.inference_mode():
            results[at] = sum(sample(4, 4, device="mps", seed=at).softmax(0).mul_(step) for step in range(5))

    workers = [threading.Thread(target=work, args=(at,)) for at in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, workers))
    return results


PROGRAMS = {
    "sgd": partial(train, partial(torch.optim.SGD, momentum=0.9)),
    "foreach": partial(train, partial(torch.optim.AdamW, foreach=True)),
    "fused": partial(train, partial(torch.optim.AdamW, fused=True)),
    "draws": draws,
    "writes": writes,
    "second derivative": second_derivative,
    "threads": in_threads,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_results_are_those_of_an_unchecked_run(diagnose, hooks, name):
    actual = []
    answer = diagnose(lambda: actual.extend(each.cpu() for each in PROGRAMS[name]()))
    assert "Nothing was found." in answer and "the check failed" not in answer, answer
    with hooks(verify=False):
        torch.testing.assert_close(actual, [each.cpu() for each in PROGRAMS[name]()], rtol=0, atol=0)


def test_memory_does_not_grow_with_the_run(diagnose):
    counts = []

    def program():
        model = nn.Linear(4, 4).to("mps")
        for step in range(1, 61):
            scores = model(sample(4, 4, device="mps", seed=step)).masked_fill(torch.eye(4).bool().to("mps"), -torch.inf)
            torch.where(scores > 0, scores.detach().log(), scores.softmax(0)).sum().backward()
            if step in (10, 60):
                gc.collect()
                counts.append(len(gc.get_objects()))

    assert "Nothing was found." in diagnose(program)
    assert counts[1] - counts[0] < 50
