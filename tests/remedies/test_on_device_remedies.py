"""`upcast`, `reinterpret` and `contiguous` give the CPU's answer, and no bytes leave the device."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_like_cpu, counts, run_on_device, sample

from dispatchguard import RuleError

BF16 = torch.bfloat16
NO_BFLOAT16 = {"rules": ["mps-no-bfloat16"]}


@pytest.fixture
def remedy(protect, rule_file):
    def protected(action, ops, *lines):
        return protect(rules=[rule_file(f"ops = {ops.split()}", f'action = "{action}"', *lines)], strict=True)

    return protected


UPCAST = {
    "cumsum": lambda x: x.cumsum(1),
    "argmax": lambda x: x.argmax(1),
    "max": lambda x: tuple(x.max(1)),
    "sum": lambda x: (x.sum(1), x.sum(1, dtype=torch.float32), x.float().sum(0, dtype=torch.half)),
    "mul": lambda x: (x * 0.1, x * x.float(), x * x.float()[0, 0], torch.mul(x, x, out=x.new_empty(0))),
    "add_": lambda x: (x[:, 1].add_(x[:, 2]), x),
    "eq": lambda x: (x.fill_(0.1) == 0.1, x == torch.tensor(0.1, device=x.device)),
    "native_layer_norm": lambda x: F.layer_norm(x, (6,), x[0].float(), x[1].float()),
    "native_batch_norm": lambda x: (F.batch_norm(x, mean := x.new_zeros(6), x.new_ones(6), training=True), mean),
}


@pytest.mark.parametrize("op", UPCAST)
def test_upcast(remedy, device, op):
    with remedy("upcast", op, 'dtypes = ["float16"]') as guard:
        actual = UPCAST[op](sample(4, 6, dtype=torch.half, device=device))
    torch.testing.assert_close(
        actual, UPCAST[op](sample(4, 6, dtype=torch.half)), check_device=False, atol=2e-3, rtol=2e-3
    )
    assert counts(guard, "upcast").keys() == {op}


def test_upcast_avoids_a_wrong_kernel(remedy, device, ledger):
    def compute(device):
        return torch.tensor([100, 100, -7], dtype=torch.int8, device=device).sort()[0].cumsum(0, dtype=torch.int8)

    ledger.break_op("sort", torch.int8, "wrong")
    try:
        assert not torch.equal(compute(device).cpu(), compute("cpu"))
        with remedy("upcast", "sort cumsum", 'dtypes = ["int8"]'):
            assert_like_cpu(compute, device)
    finally:
        ledger.break_op("sort", torch.int8, "")


def test_where_a_remedy_cannot_serve_the_cpu_does(protect, device, rule_file):
    def compute(device):
        x = sample(4, dtype=torch.half, device=device)
        return x.nextafter(x + 1), x.float().nextafter(x.float() + 1)

    with protect(rules=[rule_file('ops = ["aten.nextafter"]', 'action = "upcast"')]) as guard:
        assert_like_cpu(compute, device, exact=True)
    assert counts(guard, "cpu") == {"nextafter": 2}


def test_reinterpret_keeps_every_bit(remedy, device):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    table = every_half.view(torch.half).view(-1, 4).to(device)
    with remedy("reinterpret", "index_select") as guard:
        rows = table.index_select(0, torch.arange(len(table), device=device).flip(0))
    assert torch.equal(rows.cpu().view(torch.int16), every_half.view(-1, 4).flip(0))
    assert counts(guard) == {"index_select": 1}


def test_reinterpret_is_refused_for_arithmetic(remedy):
    with pytest.raises(RuleError, match="computes on values"), remedy("reinterpret", "add"):
        pass


def test_contiguous_reads_an_out_tensor_only_if_it_is_an_operand_too(remedy, device):
    def compute(device):
        x, base = sample(4, 4, device=device), sample(4, 8, seed=1, device=device)
        torch.add(x, x, out=base[:, :4])
        torch.add(right := base[:, 4:], x, out=right)
        return base

    with remedy("contiguous", "aten.add.out") as guard:
        assert_like_cpu(compute, device)
    assert counts(guard, "contiguous") == {"add": 2}


@pytest.mark.parametrize(("action", "dtype"), [("reinterpret", torch.bool), ("upcast", torch.uint8)])
@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_tensor_that_indexes_itself(protect, device, rule_file, action, dtype):
    def compute(device):
        mask = torch.tensor([1, 0, 1], dtype=dtype).to(device)
        return mask[mask]

    with protect(rules=[rule_file('ops = ["aten.index"]', f'action = "{action}"')]):
        assert_like_cpu(compute, device)


def test_upcast_does_not_hide_an_out_tensor_of_the_wrong_dtype(protect, device, rule_file):
    x, out = sample(2, 3, device=device), sample(2, device=device)
    rules = [rule_file('ops = ["aten.sum"]', 'action = "upcast"')]
    with protect(rules=rules), pytest.raises(RuntimeError, match="Expected out tensor to have dtype"):
        torch.sum(x, 1, dtype=BF16, out=out)


def test_contiguous_writes_back(remedy, device):
    def compute(device):
        boxes = sample(6, 4, device=device)
        column = boxes[:, 2]
        assert column.clamp_(0, 0.5) is column
        return boxes.clamp_(-1, 1)

    with remedy("contiguous", "clamp_", "when = { self = { contiguous = false } }") as guard:
        assert_like_cpu(compute, device, exact=True)
    assert counts(guard) == {"clamp_": 1}


WITHOUT_BFLOAT16 = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "argmax": lambda x, i: x.argmax(1),
    "arithmetic": lambda x, i: (x * 3 + x).relu(),
    "masked_fill": lambda x, i: x.masked_fill(x > 0, -1.5),
    "where": lambda x, i: torch.where(x > 0, x, 0.3),
    "assignment": lambda x, i: x.clone().index_put_((i,), x[:3]),
    "accumulation": lambda x, i: x.clone().index_put_((i,), x[:3], accumulate=True),
    "mixed cat": lambda x, i: torch.cat([x, x.float()]),
    "factory": lambda x, i: torch.ones(3, dtype=BF16, device=x.device),
    "conversions": lambda x, i: (x.half(), x.long(), i.to(BF16), x.T.contiguous()),
    "item": lambda x, i: x[0, 0].item(),
}


@pytest.mark.parametrize("name", WITHOUT_BFLOAT16)
def test_no_bfloat16_pack(protect, device, name):
    with protect(**NO_BFLOAT16, strict=True) as guard:
        table, rows = sample(8, 4, dtype=BF16, device=device), torch.tensor([5, 0, 2], device=device)
        guard.report.clear()
        actual = WITHOUT_BFLOAT16[name](table, rows)
        assert sum(event.bytes_moved for event in guard.report.events) == 0
    assert guard.report.events
    expected = WITHOUT_BFLOAT16[name](sample(8, 4, dtype=BF16), rows.cpu())
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0)


def test_conversion_by_bits_rounds_like_the_cpu(protect, device):
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = (upper[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(
        torch.float32
    )
    with protect(**NO_BFLOAT16, strict=True):
        assert_like_cpu(lambda d: values.to(d).to(BF16).float(), device, exact=True)


def test_a_quantised_model_on_a_device_that_refuses_bfloat16(ledger):
    if ledger.__name__ != "standin_mps":
        pytest.skip("only the stand-in can lack bfloat16")
    child = run_on_device(
        """
        import standin_mps
        def decode(table, scales, ids):
            hidden = table[ids].to(torch.bfloat16) * torch.nn.functional.embedding(ids, scales)
            return (hidden @ hidden.T).argmax(-1)
        host = torch.randint(-8, 8, (50, 16), dtype=torch.int8), torch.rand(50, 1).bfloat16(), torch.tensor([3, 9, 4])
        model = [tensor.to("mps") for tensor in host]
        try:
            decode(*model)
        except TypeError:
            print("refused")
        with dispatchguard.guard(rules=["mps-no-bfloat16"], strict=True):
            decode(*model), decode(*model)  # the checks copy too
            before = standin_mps.copied_bytes()
            result = decode(*model)
            print(standin_mps.copied_bytes() - before, result.tolist() == decode(*host).tolist())
        """,
        STANDIN_MACOS="13.6",
    )
    assert child.stdout == "refused\n0 True\n", child.stderr


# The action, the op, a fault of its kernel that the action avoids, and a call.
FAULTS = [
    ("contiguous", "tanh", "wrong if strided", lambda x: x.T.tanh()),
    ("contiguous", "tanh", "wrong if offset", lambda x: x[1:].tanh_()),
    ("chunk", "tanh", "wrong if offset", lambda x: x[1:].tanh()),
    ("decompose", "cumsum", "wrong if strided", lambda x: x.T.cumsum(0)),
    ("reinterpret", "flip", "wrong", lambda x: x.flip(0)),
]


@pytest.mark.parametrize(("action", "op", "how", "compute"), FAULTS)
def test_a_remedy_avoids_a_wrong_kernel(remedy, device, ledger, action, op, how, compute):
    if ledger.__name__ != "standin_mps":
        pytest.skip("only the stand-in breaks a kernel for some operands")
    ledger.break_op(op, torch.float32, how)
    try:
        assert not torch.allclose(compute(sample(4, 6, device=device)).cpu(), compute(sample(4, 6)))
        with remedy(action, f"{op} {op}_" if op == "tanh" else op):
            actual = assert_like_cpu(lambda device: compute(sample(4, 6, device=device)), device)
    finally:
        ledger.break_op(op, torch.float32, "")
    assert actual.stride() == compute(sample(4, 6)).stride()


@pytest.mark.parametrize("action", ["contiguous", "chunk", "upcast"])
def test_autograd_sees_the_op_alone(remedy, device, action):
    def compute(device):
        leaf = sample(4, 6, dtype=torch.half, device=device).requires_grad_()
        result = leaf.T * 2
        result.mul_(4).sum().backward()
        return result.detach(), leaf.grad, result._version, result._is_view()

    with remedy(action, "mul mul_", *["parameters = { max_elements = 5 }"] * (action == "chunk")):
        assert_like_cpu(compute, device, exact=True)
