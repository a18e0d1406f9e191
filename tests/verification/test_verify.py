"""`verify=True`: wrong answers are caught and mended, right ones are left alone."""

import tomllib

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample

import dispatchguard
from dispatchguard import GuardError


def alarms(guard):
    return [event for event in guard.report.events if event.rule == "verify"]


def cumsum(device, dtype=torch.float32):
    return sample(4, 5, dtype=dtype, device=device).cumsum(1)


def test_wrong_answer_is_replaced_reported_and_routed(protect, device, breaks, ledger):
    breaks("cumsum")
    assert not cumsum(device).cpu().any()
    with protect(verify=True) as guard:
        assert_like_cpu(cumsum, device, exact=True)
        jobs = ledger.jobs("cumsum")
        for _ in range(2):
            assert_like_cpu(cumsum, device, exact=True)
        assert ledger.jobs("cumsum") == jobs
        assert_like_cpu(lambda device: cumsum(device, torch.float16), device)
    (event,) = guard.report.events
    assert (event.op, event.rule, event.action, event.count) == ("aten.cumsum.default", "verify", "cpu", 3)
    assert event.location == f"test_verify.py:{cumsum.__code__.co_firstlineno + 1}"
    assert "20 of 20 elements differ" in event.reason


def test_only_the_first_call_of_a_signature_is_checked(protect, device, caplog):
    x = sample(8, 8, device=device)
    half, large = x.half(), sample(64, 64, device=device)

    def is_checked(compute):
        caplog.clear()
        with caplog.at_level("DEBUG", "dispatchguard"):
            compute()
        return "checking" in caplog.text

    with protect(verify=True):
        for compute in (
            lambda: x.sum(0),
            lambda: half.sum(0),
            lambda: large.sum(0),
            lambda: x.T.sum(0),
            lambda: x.sum(0, keepdim=True),
        ):
            assert [is_checked(compute), is_checked(compute)] == [True, False]


def test_neither_a_cpu_call_nor_a_result_of_zeros_vouches_for_the_device(protect, device, breaks):
    breaks("cumsum")
    with protect(verify=True):
        cumsum("cpu")
        torch.zeros(4, 5, device=device).cumsum(1)
        assert_like_cpu(cumsum, device)


def test_an_op_inside_a_composite_stays_routed(protect, device, breaks):
    def look_up(device):
        return F.embedding(torch.tensor([2, 0]).to(device), sample(3, 4, device=device))

    breaks("index_select")
    assert not look_up(device).cpu().any()
    with protect(verify=True) as guard:
        for _ in range(5):
            assert_like_cpu(look_up, device)
    assert counts(guard) == {"index_select": 5}


def in_place_on_a_view(device):
    base = sample(4, 6, device=device)
    view = base[:, ::2]
    assert view.add_(sample(4, 3, seed=1, device=device)) is view
    return base


def into_an_operand(device):
    x = sample(6, device=device)
    return torch.add(x, x, out=x)


def into_a_resized_out(device):
    return torch.add(sample(6, device=device), 1, out=torch.empty(0, device=device))


def list_op(device):
    tensors = [sample(3, device=device), sample(5, device=device)]
    torch._foreach_add_(tensors, [tensor.clone() for tensor in tensors])
    return tensors


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("compute", [in_place_on_a_view, into_an_operand, into_a_resized_out, list_op])
def test_a_write_happens_once(protect, device, breaks, compute, is_broken):
    if is_broken:
        breaks("add")
        with pytest.raises(AssertionError, match="not equal"):
            assert_like_cpu(compute, device, exact=True)
    with protect(verify=True) as guard:
        assert_like_cpu(compute, device, exact=True)
    assert bool(alarms(guard)) == is_broken


@pytest.mark.parametrize("op", ["", "native_batch_norm", "sigmoid_backward"])
def test_training_step_with_running_statistics(protect, device, breaks, op):
    def step(device):
        norm, x = torch.nn.BatchNorm1d(3).to(device), sample(8, 3, device=device).requires_grad_()
        norm(x).sigmoid().square().sum().backward()
        return x.grad, norm.running_mean, norm.running_var

    if op:
        breaks(op)
        assert not step(device)[0].cpu().any()
    with protect(verify=True) as guard:
        assert_like_cpu(step, device)
    assert [event.op.split(".")[1] for event in alarms(guard)] == [op] * bool(op)


def test_random_ops_keep_their_streams(protect, device):
    def draw():
        torch.manual_seed(0)
        x = torch.empty(500, device=device)
        made = [x.uniform_().clone(), x.normal_(), F.dropout(x), torch.randperm(50, device=device), torch.rand(3)]
        return [tensor.cpu() for tensor in made]

    expected = draw()
    with protect(verify=True) as guard:
        torch.testing.assert_close(draw(), expected, rtol=0, atol=0)
    assert alarms(guard) == []


def test_random_op_that_draws_nothing_is_caught(protect, device, breaks):
    breaks("normal")
    assert not torch.empty(100, device=device).normal_().cpu().any()
    with protect(verify=True) as guard:
        assert torch.empty(100, device=device).normal_().cpu().std() > 0.5
    assert counts(guard) == {"normal_": 1}


def test_uninitialised_memory_is_no_fault(protect, device):
    with protect(verify=True) as guard:
        x = torch.empty(40, device=device)
        assert (torch.empty_like(x) + x.new_empty(40)).resize_(80).shape == (80,)
    assert alarms(guard) == []


def test_strict_raises_and_leaves_the_operand_alone(protect, device, breaks):
    breaks("add")
    x = sample(5, device=device)
    with protect(verify=True, strict=True):
        assert_like_cpu(cumsum, device)
        with pytest.raises(GuardError, match=r"(?s)aten\.add_.*strict.*differed from the CPU"):
            x.add_(1)
    assert torch.equal(x.cpu(), sample(5))


def test_a_block_inside_enable_counts_once_and_stays_right(device, breaks, hooks):
    breaks("cumsum")
    with hooks(verify=True) as outer, dispatchguard.guard(verify=True) as inner:
        for _ in range(3):
            assert_like_cpu(cumsum, device)
    assert (counts(outer), counts(inner)) == ({}, {"cumsum": 3})


def test_users_own_error_is_unchanged(protect, device):
    with protect(verify=True) as guard, pytest.raises(RuntimeError, match="cannot be multiplied"):
        sample(2, 3, device=device) @ sample(2, 3, device=device)
    assert guard.report.events == []


def test_saved_rules_mend_the_faults_without_verify(protect, device, breaks, tmp_path):
    def compute(device):
        return cumsum(device), cumsum(device, torch.float16), sample(3, device=device).tanh()

    breaks("cumsum")
    breaks("tanh", how="raise")
    with protect(verify=True) as guard:
        compute(device)
    path = tmp_path / "found.toml"
    path.write_text("mine")
    guard.report.save_rules(path)
    assert (tmp_path / "found.toml.bak").read_text() == "mine"
    rules = tomllib.loads(path.read_text())["rule"]
    assert [(rule["ops"], rule["dtypes"]) for rule in rules] == [
        ([f"aten.{op}"], ["float32"]) for op in ("cumsum", "tanh")
    ]
    with protect(rules=[path]) as guard:
        assert_like_cpu(compute, device)
    assert {event.rule for event in guard.report.events} == {"verify-cumsum-wrong", "verify-tanh-refuses"}


def test_saving_rules_needs_verify(device, tmp_path):
    with pytest.raises(GuardError, match="verify=False"):
        dispatchguard.guard(verify=False).report.save_rules(tmp_path / "found.toml")
    assert list(tmp_path.iterdir()) == []


def test_environment_verifies_and_saves_rules(ledger, tmp_path):
    code = f"""
        import importlib
        importlib.import_module("{ledger.__name__}").break_op("cumsum", torch.float32, "wrong")
        print(torch.ones(3, device="mps").cumsum(0).tolist())
    """
    done = run_on_device(code, DISPATCHGUARD="verify", DISPATCHGUARD_REPORT=tmp_path / "found.toml")
    assert done.stdout.strip() == "[1.0, 2.0, 3.0]", done.stderr
    assert tomllib.loads((tmp_path / "found.toml").read_text())["rule"][0]["ops"] == ["aten.cumsum"]


def test_report_without_verify_does_not_replace_a_rule_file(tmp_path):
    (path := tmp_path / "found.toml").write_text("mine")
    done = run_on_device(
        "torch.ones(1, device='mps')", DISPATCHGUARD="1", DISPATCHGUARD_VERIFY="0", DISPATCHGUARD_REPORT=path
    )
    assert "verify=False" in done.stderr
    assert "Traceback" not in done.stderr
    assert path.read_text() == "mine"
