"""Under a rule, a program still sees the CPU's values, strides, versions and errors."""

import pytest
import torch
import torch.nn.functional as F
from support import counts, sample

from dispatchguard._torch.operators import find_operator
from dispatchguard.intercept.hooks import wrapped_numbers
from dispatchguard.policy.ops.call import Call
from dispatchguard.verification.comparison import Comparison


def turned(device, dtype=torch.float32):
    return (sample(3, 4) * 3).to(dtype).to(device).T


def no_rows(device):
    return torch.empty(0, dtype=torch.int64, device=device), torch.empty(0, 3, device=device)


def permuted(device, dtype):
    return torch.zeros(2, 3, 4, 2, 3, dtype=dtype, device=device).movedim(-1, 0)


def fails_midway(device):
    members = [turned(device, torch.float16), turned(device, torch.bool)]
    with pytest.raises(RuntimeError, match="can't be cast"):
        torch._foreach_add_(members, 2)
    return [*members, torch.tensor([member._version > 0 for member in members])]


def extremes(device):
    sides = torch.tensor([3e30, -4e30, 3e-30, 0, 4, torch.inf, torch.nan]).to(device)
    return sides[:, None], sides


def adam_step(device, found_inf):
    weight = sample(4, device=device).requires_grad_()
    weight.grad = sample(4, seed=1, device=device)
    optimizer = torch.optim.Adam([weight], lr=0.5, eps=1, fused=True)
    optimizer.grad_scale, optimizer.found_inf = (torch.tensor(each, device=device) for each in (8.0, found_inf))
    optimizer.step()
    return [weight.detach(), weight.grad]


# By name: the forced action and its op, if any, and the program.
CASES = {
    "power of a number": ("", lambda d: 2.0 ** turned(d)),
    "power into an empty out": ("", lambda d: torch.pow(2.0, turned(d), out=torch.empty(0, device=d))),
    "index_add of no rows": ("", lambda d: turned(d).index_add(0, *no_rows(d))),
    "index_put of no rows": ("", lambda d: turned(d).index_put(no_rows(d)[:1], no_rows(d)[1])),
    "masked_scatter of none": ("", lambda d: turned(d).masked_scatter(turned(d) > 99, no_rows(d)[1])),
    "misaligned empty view": ("", lambda d: torch.zeros(2, 0, dtype=torch.uint8).to(d)[1].view(torch.float16)),
    "complex into bool": ("", lambda d: turned(d, torch.bool).index_fill_(0, torch.tensor([0], device=d), 1j)),
    "conjugate in place": ("", lambda d: (turned("cpu") * 1j).to(d).conj_physical_()),
    "wide conjugate in place": ("", lambda d: (turned("cpu").double() * 1j).to(d).conj_physical_()),
    "list of two dtypes": (
        "upcast _foreach_mul",
        lambda d: torch._foreach_mul([turned(d, torch.int64), turned(d, torch.bfloat16)], 1.5),
    ),
    "list of two layouts": ("contiguous _foreach_mul", lambda d: torch._foreach_mul([turned(d), turned(d).T], [2, 3])),
    "list fails on the cpu": ("cpu _foreach_add_", fails_midway),
    "list fails when upcast": ("upcast _foreach_add_", fails_midway),
    "bound wraps": ("upcast clamp", lambda d: turned(d).abs().to(torch.uint8).clamp(-1, 2)),
    "bound overflows": ("upcast clamp", lambda d: turned(d, torch.float16).clamp(max=1e6)),
    "all of bytes": ("upcast all", lambda d: turned(d).abs().to(torch.uint8).all(0)),
    "half times complex": ("upcast mul", lambda d: torch.view_as_real(turned(d, torch.float16) * 1j)),
    "clamp of bool": ("decompose clamp", lambda d: torch.clamp(*[turned(d, torch.bool)] * 3)),
    "clamp of complex": ("decompose clamp", lambda d: torch.clamp(*[turned(d, torch.complex64)] * 3)),
    "strided bias of another dtype": (
        "contiguous linear",
        lambda d: F.linear(sample(3, device=d), turned(d), sample(4, 2, dtype=torch.float64, device=d)[:, 0]),
    ),
    "bias of another dtype": (
        "decompose linear",
        lambda d: F.linear(sample(2, 4, 3, device=d), turned(d), sample(4, 4, dtype=torch.float64, device=d)),
    ),
}
ON_DEVICE = {
    "hypot": lambda d: [torch.hypot(*extremes(d)), turned(d, torch.float16).hypot_(torch.tensor(2.0))],
    "tanh": lambda d: [torch.tanh(extremes(d)[1]), turned(d).tanh_()],
    "_fused_adam_": lambda d: adam_step(d, 0.0) + adam_step(d, 1.0),
    "native_layer_norm": lambda d: [
        *torch.native_layer_norm(turned(d) * 1e-4, [3], turned(d)[0], turned(d)[1], 1e-12),
        *torch.native_layer_norm(turned(d, torch.float16), [4, 3], turned(d), None, 1e-5),
        *torch.native_layer_norm(turned(d, torch.bfloat16), [3], None, None, 1e-5),
    ],
}


def outcome(program, device):
    try:
        results = program(device)
    except RuntimeError as error:
        return type(error)
    return [(each.cpu(), each.stride()) for each in ([results] if isinstance(results, torch.Tensor) else results)]


@pytest.fixture
def forcing(protect, rule_file):
    def forced(action=None, op=None, **options):
        return protect(rules=[rule_file(f'ops = ["{op}"]', f'action = "{action}"')] if op else [], **options)

    return forced


@pytest.mark.parametrize("name", CASES)
def test_program(forcing, device, name):
    rule, program = CASES[name]
    with forcing(*rule.split(), verify=False):
        actual = outcome(program, device)
    expected = outcome(program, "cpu")
    if isinstance(expected, type):
        assert actual is expected
    else:
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("op", ON_DEVICE)
def test_recipe_stays_on_the_device(forcing, device, op):
    with forcing("decompose", op, strict=True) as guard:
        actual = outcome(ON_DEVICE[op], device)
    assert op in counts(guard, "decompose")
    torch.testing.assert_close(actual, outcome(ON_DEVICE[op], "cpu"), equal_nan=True, rtol=1e-3, atol=0)


def test_the_index_fill_of_torch_2_10_refuses_a_complex_number(monkeypatch):
    name = "aten::index_fill_.int_Scalar"
    monkeypatch.setitem(wrapped_numbers.TENSOR_OVERLOADS, name, ("aten::index_fill_.int_Tensor", 3, 0))
    flags, first = torch.zeros(2, dtype=torch.bool), torch.tensor([0])
    assert wrapped_numbers.call_tensor_overload(name, flags, 0, first, 1).tolist() == [True, False]
    with pytest.raises(RuntimeError, match="complex"):
        wrapped_numbers.call_tensor_overload(name, flags, 0, first, 1j)


@pytest.mark.parametrize("triangle", [torch.tril, torch.triu])
def test_a_triangle_fits_a_permuted_out(protect, device, triangle):
    """The CPU's own kernel would write out of bounds."""
    expected = triangle(matrices := sample(3, 2, 3, 4, 2))
    with protect():
        assert torch.equal(triangle(matrices.double().to(device), out=permuted(device, torch.float64)).cpu(), expected)
    operands, out = (matrices.to(device),), {"out": permuted(device, torch.float32)}
    assert (
        Comparison(Call(find_operator(f"aten.{triangle.__name__}.out"), operands, out)).difference([expected]) is None
    )


def test_the_gradient_of_a_bias_counts_with_no_input_features(protect, device):
    def gradient(device):
        bias = sample(200, device=device).requires_grad_()
        weight = torch.empty(200, 0, device=device, requires_grad=True)
        F.linear(torch.empty(200, 0, device=device), weight, bias).backward(sample(200, 200, device=device))
        return bias.grad.cpu()

    with protect():
        torch.testing.assert_close(gradient(device), gradient("cpu"))
