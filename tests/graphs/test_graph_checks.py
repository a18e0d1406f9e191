"""A compiled graph is compared with its eager run. The backend here computes on the host, where no guard looks."""

import logging
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from graph_compiler import Generator, doubled
from support import run_on_device, sample

import dispatchguard
from dispatchguard.verification import budget

calls = []


@torch.library.custom_op("graph_checks::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.shape)
    return x.clone()


logged.register_fake(torch.empty_like)


@torch.library.custom_op("graph_checks::pick", mutates_args=())
def pick(x: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    calls.append(boxes.cpu())
    return x * 2


pick.register_fake(lambda x, boxes: torch.empty_like(x))


def faults(guard):
    return [(event.rule, event.action, event.count) for event in guard.report.events if "graph" in event.op]


def scores(x):
    return (x.sin() * 3).exp().sum(1)


def close(actual, expected, **tolerances):
    torch.testing.assert_close(actual.cpu(), expected, **tolerances)


def with_last_zeroed(result):
    result.view(-1)[-1] = 0


@pytest.mark.parametrize("damage", [doubled, with_last_zeroed, lambda result: result.fill_(torch.nan)])
def test_wrong_graph_runs_eagerly_with_one_warning(protect, device, caplog, damage):
    x, backend = sample(6, 5), Generator("sum", damage)
    compiled = backend(scores)
    assert not torch.allclose(compiled(x.to(device)).cpu(), scores(x))
    with protect(strict=True) as guard, caplog.at_level(logging.WARNING, "dispatchguard"):
        close(compiled(x.to(device)), scores(x))
        backend.runs = 0
        close(compiled(x.to(device)), scores(x))
    assert (faults(guard), backend.runs, caplog.text.count("runs eagerly")) == ([("verify", "eager", 2)], 0, 1)


def test_bfloat16(device):
    x = sample(6, 50, dtype=torch.bfloat16)
    with dispatchguard.guard():
        close(Generator("sum", doubled)(scores)(x.to(device)), scores(x))


def test_healthy_graph_is_checked_once(protect, device):
    x, backend = sample(6, 5, device=device), Generator()
    compiled = backend(scores)
    with protect() as guard:
        compiled(x)
        checks = guard.report.evidence.checks
        compiled(x), compiled(x)
        assert checks and guard.report.evidence.checks == checks
    assert (faults(guard), backend.runs) == ([], 3)


def test_wrong_backward_graph(protect, device):
    def gradient(function, x):
        return torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]

    compiled = Generator("cos", doubled)(scores)
    with protect() as guard:
        for _ in range(2):
            close(gradient(compiled, sample(6, 5, device=device)), gradient(scores, sample(6, 5)))
    assert [event.op.split()[0] for event in guard.report.events] == ["backward"]


@pytest.mark.parametrize("damage", [doubled, lambda result: result.zero_(), lambda result: None])
def test_small_write_is_right_and_made_once(protect, device, damage):
    def step(weight, gradient):
        weight[1:].sub_(gradient.sin() * 1e-3)

    weight, expected = sample(9, device=device), sample(9)
    compiled = Generator("sin", damage)(step)
    with protect():
        for _ in range(2):
            compiled(weight, sample(8, seed=1, device=device))
            step(expected, sample(8, seed=1))
            close(weight, expected)


def dropped(x):
    return F.dropout(x.sin(), 0.25).exp()


def test_streams_move_as_in_an_unchecked_run(device):
    def draws(**options):
        with dispatchguard.guard(**options) as guard:
            torch.manual_seed(0)
            x = torch.zeros(300, device=device, requires_grad=True)
            result = Generator()(lambda x: dropped(x + 1))(x)
            return result.cpu(), torch.rand(3), torch.rand(3, device=device).cpu(), len(faults(guard))

    torch.testing.assert_close(draws(), draws(verify=False))


def test_fault_behind_a_dropout(device):
    with dispatchguard.guard() as guard:
        x = sample(300, device=device).requires_grad_()
        result = Generator("mul", doubled)(lambda x: F.dropout(x.sin(), 0.25) * 3)(x)
        result.sum().backward()
    kept = result.cpu() != 0
    close(result, sample(300).sin() * kept * 4)
    close(x.grad, sample(300).cos() * kept * 4)
    assert faults(guard)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_first_runs_that_prove_nothing_clear_nothing(device, value):
    compiled = Generator("sum", doubled)(lambda x: (x * 3).sum(1))
    with dispatchguard.guard():
        for _ in range(5):
            compiled(torch.full((6, 5), value, device=device))
        close(compiled(sample(6, 5, device=device)), (sample(6, 5) * 3).sum(1))


@pytest.mark.parametrize(("rows", "has_time"), [(11, True), (40, False)])
def test_new_shape_of_a_dynamic_graph(device, monkeypatch, rows, has_time):
    monkeypatch.setattr(budget.Budget, "is_spent", lambda _: not has_time)
    compiled = Generator("sum", lambda result: len(result) == rows and doubled(result))(scores, dynamic=True)
    with dispatchguard.guard() as guard:
        for count in (9, 13, rows):
            assert not faults(guard)
            close(compiled(sample(count, 5, device=device)), scores(sample(count, 5)))


def refuse(*_):
    raise SyntaxError("program_source:7: no matching function")


@pytest.mark.parametrize("is_lazy", [False, True])
def test_shader_that_does_not_compile(protect, device, is_lazy):
    def step(x):
        return x.add_(1).sum()

    x = sample(4, device=device)
    compiled = (Generator("sum", refuse) if is_lazy else Generator(on_compile=refuse))(step)
    with pytest.raises(Exception, match="no matching function"):
        compiled(x.clone())
    with protect() as guard:
        close(compiled(x), step(sample(4)))
    close(x, sample(4) + 1)
    assert faults(guard) == [("verify", "eager", 1)] and "no matching function" in guard.report.events[0].reason


def test_mistake_of_the_program_is_raised_and_condemns_nothing(device):
    compiled = Generator()(lambda x: torch.cholesky_inverse(x))
    with dispatchguard.guard() as guard:
        with pytest.raises(RuntimeError, match="singular"):
            compiled(torch.zeros(3, 3, device=device))
        close(compiled(torch.eye(3, device=device)), torch.eye(3))
    assert not faults(guard)


def test_wrong_answer_that_does_not_repeat_is_mended_and_not_kept(device):
    backend = Generator("sum", lambda result: backend.runs == 1 and doubled(result))
    compiled = backend(scores)
    with dispatchguard.guard() as guard:
        for _ in range(3):
            close(compiled(sample(6, 5, device=device)), scores(sample(6, 5)))
    assert backend.runs == 4 and len(faults(guard)) <= 1


def test_infinite_operands_raise_no_alarm(device):
    x = sample(6, 5)
    x[2, 1] = torch.inf
    compiled = Generator("sum", lambda result: result.isinf().any() and result.fill_(torch.nan))(lambda x: x.sum(1))
    with dispatchguard.guard() as guard:
        assert compiled(x.to(device)).isnan().all()
    assert not faults(guard)


def test_rounding_that_flips_a_choice_raises_no_alarm(device):
    def route(x, table):
        return table[(x * 3).argmax(-1)]

    x = torch.tensor([[1.0, 1 + 2**-22], [5, 1], [1, 2]])
    compiled = Generator("mul", lambda result: result[:, 0].mul_(1 + 2**-21))(route)
    with dispatchguard.guard() as guard:
        assert not torch.equal(compiled(x.to(device), sample(2, 9, device=device)).cpu(), route(x, sample(2, 9)))
    assert not faults(guard)


def test_pure_library_op_keeps_the_floats_that_may_be_indices(device, tmp_path):
    calls.clear()
    (pack := tmp_path / "pure.toml").write_text('pure = "graph_checks.pick"')
    with dispatchguard.guard(rules=[pack]):
        Generator()(lambda x, boxes: pick(x + 1, boxes * 2) * 2)(*(torch.zeros(4).to(device) for _ in "xb"))
    assert len(calls) > 1 and not any(boxes.any() for boxes in calls)


def test_library_op_never_runs_twice(device):
    calls.clear()
    with dispatchguard.guard():
        Generator()(lambda x: logged(x + 1) * 2)(torch.zeros(4, device=device))
    assert len(calls) == 1


@pytest.mark.parametrize("options", [{"verify": False}, {"ignore": ["verify"]}])
def test_switched_off(device, own_cache, options):
    backend = Generator("sum", doubled)
    with dispatchguard.guard(**options):
        close(backend(scores)(sample(6, 5, device=device)), 2 * scores(sample(6, 5)))
    assert backend.runs == 1 and not any("::graph" in path.read_text() for path in own_cache.rglob("*.jsonl"))


def test_verify_all_runs_no_generated_code(device):
    backend = Generator("sum", doubled)
    with dispatchguard.guard(verify="all"):
        close(backend(scores)(sample(6, 5, device=device)), scores(sample(6, 5)))
    assert backend.runs == 0


def in_a_process(damage):
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    code = f"""
        import os
        from graph_compiler import Generator, doubled
        backend, x = Generator("sum", {damage}), torch.arange(1.0, 7).view(2, 3)
        with dispatchguard.guard() as guard:
            assert backend(lambda x: (x * 2).sum(1))(x.to("mps")).tolist() == [12, 30]
        print([event.rule for event in guard.report.events], guard.report.evidence.checks > 0, backend.runs > 0)
    """
    return run_on_device(code, PYTHONPATH=path).stdout.strip()


@pytest.mark.slow
def test_fault_is_remembered_then_lifted_and_a_healthy_graph_is_not_checked_again(own_cache):
    assert in_a_process("doubled") == "['verify'] True True"
    assert '"wrong"' in next(own_cache.rglob("faults.jsonl")).read_text()
    assert in_a_process("doubled") == "['verify'] True True"
    assert in_a_process("id") == "[] True True"
    assert in_a_process("id") == "[] False True"


@pytest.mark.slow
def test_abort_happens_once():
    assert in_a_process("lambda _: os.abort()") == ""
    assert in_a_process("lambda _: os.abort()") == "['aborted'] True False"
