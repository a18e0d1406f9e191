"""Which NaN or infinity `diagnose` names, where, and with which verdict."""

import copy
import gc
import io
import threading
import weakref
from functools import partial

import pytest
import torch
from diagnosing import diagnose as diagnose
from support import sample
from torch import nn
from torch.utils.checkpoint import checkpoint

import dispatchguard

OVERFLOWS, ARITHMETIC, NOTHING = "The dtype overflows.", "It is the program's own arithmetic.", "Nothing was found."


def verdict(answer):
    return answer.splitlines()[0].removeprefix("dispatchguard: ")


def field(answer, name):
    return next(line.partition(":")[2].strip() for line in answer.splitlines() if line.startswith(f"  {name}:"))


def full(value, dtype=torch.float32):
    return torch.full((4, 4), value, dtype=dtype).to("mps")


def half(value):
    return full(value, torch.float16)


def in_a_thread():
    (worker := threading.Thread(target=lambda: full(-1).log().cpu())).start()
    worker.join()


def in_a_guard_of_its_own():
    with dispatchguard.guard(verify=False):
        full(-1).log().cpu()


def after_a_mask_and_a_harmless_nan():
    scores = torch.where(full(1) > 0, full(1), full(-1).log()).masked_fill(full(1).tril() == 0, -torch.inf)
    (scores.softmax(-1) - 2).sqrt().cpu()


def through_a_buffer():
    buffer = full(0)
    buffer[1] = full(-1).log()[0]
    buffer[2] = 1
    buffer.clone().t().sum().item()


def adam_in_float16():
    weight = nn.Parameter(half(1))
    weight.grad = half(1e-4)
    torch.optim.Adam([weight]).step()


def into_nothing_but_indices():
    full(-1).log().argmax().item()


def beside_a_mask_in_one_buffer(index):
    buffer = full(0)
    buffer[index(2)] = full(-1).log()[0]
    buffer[index(0)] = -torch.inf
    buffer[index(2)].sum().item()


def after_another_in_the_same_buffer():
    buffer = full(-1)
    buffer[:, 0].sqrt_()
    buffer[:, 1].log_()
    buffer[:, 0] = 0
    buffer.sum().item()


def refused(program, error):
    with pytest.raises(error):
        program(full(-1).log())


def into_running_statistics(x):
    norm = nn.BatchNorm1d(4).to("mps", x.dtype)
    norm(x)
    norm.eval()(torch.ones_like(x)).cpu()


CASES = {
    "tested": (lambda: bool(full(-1).log().isnan().any()), ARITHMETIC, "log"),
    "tested for infinity": (lambda: bool(half(300).square().isfinite().all()), OVERFLOWS, "pow"),
    "counted": (lambda: (full(-1).log() > 0).sum().item(), ARITHMETIC, "log"),
    "validated": (partial(refused, lambda x: torch.distributions.Normal(x, 1), ValueError), ARITHMETIC, "log"),
    "refused": (partial(refused, lambda x: nn.BCELoss()(x, full(1)), RuntimeError), ARITHMETIC, "log"),
    "saved": (lambda: torch.save(full(-1).log(), io.BytesIO()), ARITHMETIC, "log"),
    "deep copy": (lambda: (copy.deepcopy(full(-1).log()) + 1).cpu(), ARITHMETIC, "log"),
    "beside a masked row": (partial(beside_a_mask_in_one_buffer, lambda at: at), ARITHMETIC, "log"),
    "beside a masked column": (partial(beside_a_mask_in_one_buffer, lambda at: (..., at)), ARITHMETIC, "log"),
    "overwritten": (after_another_in_the_same_buffer, ARITHMETIC, "log_"),
    "running statistics": (lambda: into_running_statistics(full(-1).log()), ARITHMETIC, "log"),
    "running variance": (lambda: into_running_statistics(half(4000).tril()), OVERFLOWS, "batch_norm"),
    "log": (lambda: full(-1).log().cpu(), ARITHMETIC, "log"),
    "in place": (lambda: full(-1).sqrt_().sum().item(), ARITHMETIC, "sqrt_"),
    "out": (lambda: torch.log(full(-1), out=full(torch.nan)).cpu(), ARITHMETIC, "log"),
    "foreach": (lambda: torch._foreach_sqrt([full(1), full(-1)])[1].cpu(), ARITHMETIC, "sqrt"),
    "float64": (lambda: full(-1).double().log().cpu(), ARITHMETIC, "log"),
    "cpu fallback": (lambda: torch.special.ndtri(full(2)).cpu(), ARITHMETIC, "special_ndtri"),
    "a row wholly masked": (lambda: full(1).fill_(-torch.inf).softmax(0).cpu(), ARITHMETIC, "_softmax"),
    "data": (lambda: (full(torch.nan) * 2).cpu(), ARITHMETIC, "copy"),
    "a number": (lambda: (full(1) * torch.nan).cpu(), ARITHMETIC, "mul"),
    "thread": (in_a_thread, ARITHMETIC, "log"),
    "own guard": (in_a_guard_of_its_own, ARITHMETIC, "log"),
    "the one that spread": (after_a_mask_and_a_harmless_nan, ARITHMETIC, "sqrt"),
    "buffer": (through_a_buffer, ARITHMETIC, "log"),
    "argmax": (into_nothing_but_indices, ARITHMETIC, "log"),
    "product": (lambda: (half(200) @ half(200)).softmax(0).cpu(), OVERFLOWS, "mm"),
    "in-place product": (lambda: half(300).mul_(300).cpu(), OVERFLOWS, "mul_"),
    "cast": (lambda: full(1e6).half().cpu(), OVERFLOWS, "copy"),
    "float32": (lambda: full(100).exp().cpu(), OVERFLOWS, "exp"),
    "pixels": (lambda: (half(300).square() * 0).byte().cpu(), OVERFLOWS, "pow"),
    "norm of zeros": (lambda: (half(300) * half(300).pow(2).mean().rsqrt()).cpu(), OVERFLOWS, "pow"),
    "lost epsilon": (lambda: (half(0) / (half(0) + 1e-12).sqrt()).cpu(), OVERFLOWS, "div"),
    "adam": (adam_in_float16, OVERFLOWS, "addcdiv"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_op_and_the_verdict(diagnose, name):
    program, expected, op = CASES[name]
    answer = diagnose(program)
    assert verdict(answer) == expected, answer
    assert op in field(answer, "op").partition("(")[0], answer


HEALTHY = {
    "dropped by a test": lambda: (x := full(-1).tril().sqrt())[~x.isnan()].sum().item(),
    "nanmean": lambda: full(-1).tril().sqrt().nanmean().item(),
    "missing data, counted": lambda: full(torch.nan).isnan().sum().item(),
    "masked logits, validated": lambda: torch.distributions.Categorical(logits=full(1).tril().log()).sample().cpu(),
    "a saved mask": lambda: torch.save(full(-torch.inf), io.BytesIO()),
    "a saved mask by log": lambda: torch.save(full(1).tril().log(), io.BytesIO()),
    "mask": lambda: full(1).masked_fill(full(1).tril() == 0, -torch.inf).softmax(-1).cpu(),
    "mask from the cpu": lambda: (full(1) + torch.full((4, 4), -torch.inf).triu(1).to("mps")).log_softmax(-1).cpu(),
    "mask by log": lambda: (full(1) + full(1).tril().log()).softmax(-1).cpu(),
    "two masks that overflow": lambda: (half(-65504).triu(1) + half(-65504).triu(1)).softmax(-1).cpu(),
    "where": lambda: torch.where(full(-1) > 0, full(-1).log(), 0).cpu(),
    "sigmoid": lambda: (1 / (1 + half(20).exp())).cpu(),
    "a marker": lambda: full(1).masked_fill(full(1).tril() == 0, torch.nan).cpu(),
    "missing data": lambda: full(torch.nan).nan_to_num().cpu(),
    "norm": lambda: torch.linalg.vector_norm(full(1), torch.inf).item(),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_meant_is_not_the_answer(diagnose, name):
    assert verdict(answer := diagnose(HEALTHY[name])) == NOTHING, answer


class Root(nn.Module):
    def forward(self, x, scale):
        return (x.square() * scale).sqrt()


class Model(nn.Module):
    def __init__(self, call=lambda module, *args: module(*args)):
        super().__init__()
        self.linear, self.blocks, self.call = nn.Linear(4, 4), nn.ModuleList([Root(), Root()]), call

    def forward(self, x, scale=1.0):
        return self.call(self.blocks[1], self.blocks[0](self.linear(x), 1.0), scale)

    def decode(self, x):
        return self.blocks[1](x, 1.0)


CALLS = {
    "plain": lambda module, *args: module(*args),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "compiled": lambda module, *args: torch.compile(module, backend="aot_eager")(*args),
}


@pytest.mark.parametrize("how", CALLS)
def test_a_backward_op_gets_the_forward_line(diagnose, how):
    def train():
        model = Model(CALLS[how]).to("mps")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.autograd.set_detect_anomaly(False)  # as Lightning does
        for step in range(1, 5):
            model(sample(2, 4, device="mps"), float(step != 3)).sum().backward()
            optimizer.step()

    answer = diagnose(train)
    assert verdict(answer) == ARITHMETIC
    assert field(answer, "module") == "blocks.1 (Root) of Model"
    assert field(answer, "line").endswith("return (x.square() * scale).sqrt()")
    assert "SqrtBackward" in field(answer, "pass") and field(answer, "call").startswith("number 3 ")


def test_a_name_stays_on_its_line(diagnose):
    model = nn.Sequential()
    model.add_module("a\nb", nn.Softmax(0))
    assert field(diagnose(lambda: model(full(-torch.inf)).cpu()), "module") == r"a\nb (Softmax) of Sequential"


def test_a_path_begins_at_the_model_whose_method_ran(diagnose):
    answer = diagnose(lambda: (Model().decode(half(300)) * 0).isnan().any().item())
    assert (verdict(answer), field(answer, "module")) == (OVERFLOWS, "blocks.1 (Root) of Model")


@pytest.mark.parametrize(("scale", "expected"), [(1.0, NOTHING), (0.0, ARITHMETIC)])
def test_a_step_that_grad_scaler_skips(diagnose, scale, expected):
    scales = []

    def train():
        model = Model().to("mps")
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("mps", 2.0**17)
        for _ in range(3):
            with torch.autocast("mps", torch.float16):
                loss = model(sample(2, 4, device="mps"), scale).float().sum()
            scaler.scale(loss * bool(scale) + loss / 2**10).backward()
            model.linear.weight.grad.norm().item()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scales.append(scaler.get_scale())

    assert verdict(answer := diagnose(train)) == expected, answer
    assert scales[0] < 2.0**17


def test_it_keeps_no_tensor_and_no_module_alive(diagnose):
    alive = []

    def program():
        model, x = Model().to("mps"), full(1)
        y = model(x, -1.0)
        y.sum().backward()
        y.cpu()
        references = [weakref.ref(each) for each in (model, model.blocks[1], x, y, y.untyped_storage())]
        gc.disable()
        del model, x, y
        alive.extend(each() is not None for each in references)
        gc.enable()

    assert verdict(diagnose(program)) == ARITHMETIC
    assert alive == [False] * 5
