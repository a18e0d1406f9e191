"""`mixed="move"` moves a CPU operand that is only read, and stops at any other."""

import pytest
import torch
from support import assert_like_cpu, sample
from torch.nn import functional as F

from dispatchguard import GuardError

FORGETFUL = {
    "second operand": lambda d: sample(3, device=d) * sample(3, seed=1),
    "first operand": lambda d: sample(3, seed=1) - sample(3, device=d),
    "strided": lambda d: sample(2, 3, device=d) @ sample(4, 3, seed=1).T,
    "in place": lambda d: sample(3, device=d).add_(sample(3, seed=1)),
    "list member": lambda d: torch.stack([sample(3, device=d), sample(3, seed=1)]),
    "indexed": lambda d: sample(4)[torch.tensor([3, 1], device=d)],
    "beside a device scalar": lambda d: sample(3) * sample(1, device=d)[0],
    "weight": lambda d: F.conv1d(sample(1, 1, 5, device=d), sample(1, 1, 2, seed=1)),
    "float64": lambda d: sample(3, device=d) + sample(3, dtype=torch.float64, seed=1),
    "missing kernel": lambda d: torch.heaviside(sample(3, device=d), sample(3, seed=1)),
}


@pytest.mark.parametrize("name", FORGETFUL)
def test_it_is_an_error_by_default_and_the_cpus_answer_on_request(protect, device, name):
    with protect(), pytest.raises(RuntimeError, match=r"device|should be the same"):
        FORGETFUL[name](device)
    with protect(mixed="move") as guard:
        for _ in range(2):
            assert_like_cpu(FORGETFUL[name], device)
    (event,) = (event for event in guard.report.events if event.action == "move")
    line = FORGETFUL[name].__code__.co_firstlineno
    assert (event.rule, event.location, event.count) == ("mixed-devices", f"test_mixed.py:{line}", 2)


def test_what_a_device_takes_from_the_cpu_stays_there(protect, device):
    x = sample(4, device=device)
    with protect(mixed="move") as guard:
        x[torch.tensor([1, 0])] * torch.tensor(2.0)
        sample(4).copy_(x)
        torch._foreach_add_([x, sample(4)], 1.0)
    assert "move" not in {event.action for event in guard.report.events}


def test_the_other_operands_gradient_is_the_cpus(protect, device):
    def compute(place):
        x = sample(3, device=place).requires_grad_()
        (x * sample(3, seed=1)).square().sum().backward()
        return x.grad

    with protect(mixed="move"):
        assert_like_cpu(compute, device)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda x, host: host.add_(x), "self is written"),
        (lambda x, host: torch.sin(x, out=host), "out is written"),
        (lambda x, host: x * host.requires_grad_(), "other needs a gradient"),
    ],
)
def test_an_operand_that_a_copy_cannot_stand_for_is_named_with_its_line(protect, device, call, why):
    host, line = sample(3), call.__code__.co_firstlineno
    with protect(mixed="move"), pytest.raises(GuardError, match=rf"at test_mixed.py:{line}\. Argument {why}"):
        call(sample(3, device=device), host)
    assert torch.equal(host, sample(3))


def test_running_statistics_count_as_written(protect, device):
    with protect(mixed="move"), pytest.raises(GuardError, match="running_mean is written"):
        torch.nn.BatchNorm1d(2, affine=False)(sample(4, 2, device=device))


def test_a_parameter_moves_where_no_gradient_is_taken(protect, device):
    layer = torch.nn.Linear(3, 2)
    with protect(mixed="move"), torch.no_grad():
        assert_like_cpu(lambda place: layer(sample(4, 3, device=place)), device)


def test_the_variable_asks_for_it_and_it_outlasts_many_calls(protect, device, monkeypatch):
    monkeypatch.setenv("DISPATCHGUARD_MIXED", "Move")
    x = sample(3, device=device)
    with protect() as guard:
        for _ in range(3000):
            x * x
        assert_like_cpu(FORGETFUL["second operand"], device)
    assert [(event.action, event.bytes_moved) for event in guard.report.events] == [("move", 12)]
