"""Sampling stays on the device, follows its seed, and avoids the faults of Metal's random kernels."""

import pytest
import torch
from support import counts
from torch.utils._python_dispatch import TorchDispatchMode

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.call import Call
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device.actions import ON_DEVICE

aten = torch.ops.aten
WEIGHTS = torch.tensor([0.0, 1, 2, 0, 5])
DRAWS = {
    "exponential_": lambda d, **given: torch.empty(64, device=d).exponential_(2, **given),
    "uniform_": lambda d, **given: torch.rand(64, dtype=torch.float16, device=d, **given),
    "multinomial": lambda d, **given: WEIGHTS.to(d).expand(64, 5).multinomial(2, **given),
}


@pytest.fixture
def sampling(protect, rule_file):
    if torch.__version__ < "2.13":
        pytest.skip("the recipe for multinomial needs a device kernel for _assert_async")
    return lambda: protect(rules=[rule_file(f"ops = {list(DRAWS)}", 'action = "decompose"')], strict=True)


@pytest.mark.parametrize("op", DRAWS)
def test_draws_follow_the_seed_and_stay_on_the_device(sampling, device, op):
    def twice(**given):
        return torch.stack([DRAWS[op](device, **given) for _ in range(2)]).cpu()

    with sampling() as guard:
        for start in (lambda: torch.manual_seed(3) and None), lambda: torch.Generator(device).manual_seed(3):
            first, again = twice(generator=start()), twice(generator=start())
            assert torch.equal(first, again)
            assert not torch.equal(*first)
    assert op in counts(guard, "decompose")


@pytest.mark.parametrize("op", DRAWS)
def test_the_shipped_rules_allow_sampling_under_strict(protect, device, op):
    with protect(strict=True):
        assert DRAWS[op](device).device.type == device


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_distributions(sampling, device, dtype):
    torch.manual_seed(0)
    with sampling():
        classes = WEIGHTS.to(device, dtype).expand(20000, 5).multinomial(1).cpu()
        waits = torch.empty(20000, dtype=dtype, device=device).exponential_(4).cpu().float()
        spread = torch.empty(20000, dtype=dtype, device=device).uniform_(0, 4).cpu().float()
    torch.testing.assert_close(classes.flatten().bincount() / 20000, WEIGHTS / 8, atol=0.015, rtol=0)
    moments = torch.stack([waits.mean(), waits.std(), spread.mean(), spread.var()])
    torch.testing.assert_close(moments, torch.tensor([1 / 4, 1 / 4, 2, 16 / 12]), atol=0, rtol=0.04)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda d: (-WEIGHTS).to(d).multinomial(1),
        lambda d: (WEIGHTS / WEIGHTS).to(d).multinomial(1),
        lambda d: torch.stack([WEIGHTS, WEIGHTS * 0]).to(d).multinomial(1),
        lambda d: WEIGHTS.to(d).multinomial(6),
        lambda d: WEIGHTS.long().to(d).multinomial(1),
        lambda d: WEIGHTS.to(d, copy=True).exponential_(0),
        lambda d: WEIGHTS.half().to(d).uniform_(0, -1),
    ],
)
def test_mistakes_raise_the_cpus_error(sampling, device, mistake):
    with pytest.raises(RuntimeError) as expected:
        mistake("cpu")
    with sampling(), pytest.raises(RuntimeError) as raised:
        mistake(device)
    assert str(raised.value).splitlines()[0] == str(expected.value).splitlines()[0]


class Faults(TorchDispatchMode):
    """Each first draw is the one that Metal's kernel makes now and then."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.multinomial.default:
            with self:
                return (args[0] / torch.empty_like(args[0]).exponential_()).argmax(-1, keepdim=True)
        result = op(*args, **kwargs or {})
        if op in (aten.exponential_.default, aten.uniform_.default):
            result[0] = -0.0 if op is aten.exponential_.default else 1
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "args", "is_possible"),
    [
        (aten.exponential_.default, (), lambda drawn: drawn > 0),
        (aten.exponential_.default, (50.0,), lambda drawn: drawn > 0),
        (aten.uniform_.default, (), lambda drawn: drawn < 1),
        (aten.multinomial.default, (1,), lambda drawn: WEIGHTS[drawn] > 0),
    ],
)
def test_an_impossible_draw_is_avoided(op, args, is_possible, dtype):
    call = Call(operator_of(op), (WEIGHTS.to(dtype, copy=True), *args), {})
    with Faults():
        assert not is_possible(call.run()).all()
        assert is_possible(ON_DEVICE["decompose"](call, Entry(id="test", reason="A test."))).all()
