"""float8 conversions and the products of float8 and int8 matrices stay on the device, with the CPU's answers."""

import pytest
import torch
from support import sample

from dispatchguard._torch.operators import operator_of
from dispatchguard.policy.ops.call import Call, map_tensors
from dispatchguard.policy.rules.schema import Entry
from dispatchguard.remedies.device import conversion, low_precision
from dispatchguard.remedies.device.actions import ON_DEVICE
from dispatchguard.remedies.raw_bytes import INTEGERS

aten = torch.ops.aten
needs_cpu_products = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="the CPU lacks some scalings to compare with"
)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOAT8 = sorted(conversion.FLOAT8, key=str)
BYTES = torch.arange(256, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def small_workspace(monkeypatch):
    monkeypatch.setattr(conversion, "WORKSPACE", 1 << 14)
    monkeypatch.setattr(low_precision, "WORKSPACE", 1 << 12)


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def remedied(action, device, op, /, *args, **kwargs):
    """Runs with no guard, so that the device raises if float8 reaches one of its kernels."""

    def move(tensor):
        return bits(tensor).to(device).view(tensor.dtype)

    call = Call(operator_of(op), map_tensors(move, args), {key: map_tensors(move, v) for key, v in kwargs.items()})
    result = ON_DEVICE[action](call, Entry(id="test", reason="A test."))
    return map_tensors(lambda tensor: bits(tensor).cpu().view(tensor.dtype), result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.bool], ids=str)
@pytest.mark.parametrize("source", FLOAT8, ids=str)
def test_every_float8_value(device, source, dtype):
    values = BYTES.repeat(100, 1).view(source).T
    actual, expected = remedied("upcast", device, aten._to_copy.default, values, dtype=dtype), values.to(dtype)
    assert (actual.dtype, actual.stride()) == (dtype, expected.stride())
    assert torch.equal(bits(actual), bits(expected))


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_rounding_to_float8(device, source, dtype):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if source == torch.float32:
        patterns = patterns[:, None] << 16 | torch.tensor([0, 1, 0x8000, 0xFFFF], dtype=torch.int32)
    values = patterns.to(INTEGERS[source.itemsize]).view(source)
    actual = remedied("upcast", device, aten._to_copy.default, values, dtype=dtype)
    assert torch.equal(bits(actual), bits(values.to(dtype)))


@pytest.mark.parametrize("rows", [0, 3])
def test_a_copy_broadcasts(device, rows):
    target, source = torch.zeros(256, rows).T, BYTES.view(E4M3)
    actual = remedied("upcast", device, aten.copy_.default, target, source)
    assert torch.equal(bits(actual), bits(target.copy_(source)))


def test_a_download_is_declined(device):
    options = {"dtype": torch.float32, "device": torch.device("cpu")}
    assert remedied("upcast", device, aten._to_copy.default, BYTES.view(E4M3), **options) is NotImplemented


def int8(*shape, low=-128):
    return torch.randint(low, 128, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (int8(9, 5000, low=100), int8(7, 5000, low=100).T),
        (int8(90, 33), int8(33, 170)),
        (torch.full((2, 2049), -128, dtype=torch.int8), torch.full((2049, 2), -128, dtype=torch.int8)),
        (torch.full((2, 2049), 255, dtype=torch.uint8), torch.full((2049, 2), -127, dtype=torch.int8)),
    ],
)
def test_int_mm_is_exact(device, left, right):
    actual = remedied("decompose", device, aten._int_mm.default, left, right)
    torch.testing.assert_close(actual, left.int() @ right.int(), rtol=0, atol=0)


LEFT, RIGHT = sample(70, 96).to(E4M3), sample(50, 96, seed=1).to(E5M2).T
# Powers of two keep the sums all but exact, so that the order of adding them does not show.
TENSOR_WISE = torch.tensor(0.5), torch.tensor([0.25])
ROW_WISE = 2 ** sample(70, 1).round(), 2 ** sample(1, 50).round()


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16, E5M2], ids=str)
@pytest.mark.parametrize("bias", [None, sample(50).half()], ids=["", "bias"])
@pytest.mark.parametrize("recipe", [0, 1])
@needs_cpu_products
def test_scaled_mm(device, recipe, bias, dtype):
    a, b = (TENSOR_WISE, ROW_WISE)[recipe]
    for op, args in (
        (aten._scaled_mm.default, (LEFT, RIGHT, a, b, bias, torch.tensor(2.0), dtype)),
        (aten._scaled_mm_v2.default, (LEFT, RIGHT, [a], [recipe], [], [b], [recipe], [], bias, dtype)),
    ):
        torch.testing.assert_close(remedied("decompose", device, op, *args), op(*args))


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten._int_mm.default, (int8(3, 4), int8(5, 3))),
        (aten._int_mm.default, (int8(3, 4), int8(4, 3).int())),
        (aten._scaled_mm.default, (LEFT.float(), RIGHT, *TENSOR_WISE)),
        (aten._scaled_mm.default, (LEFT, RIGHT, TENSOR_WISE[0], ROW_WISE[1])),
        (aten._scaled_mm.default, (LEFT, RIGHT, *TENSOR_WISE, sample(1))),
        (aten._scaled_mm_v2.default, (LEFT, RIGHT, ROW_WISE[:1], [0], [], ROW_WISE[1:], [0], [], None, None)),
        (aten._scaled_mm_v2.default, (LEFT, RIGHT, ROW_WISE[:1], [1], [1], ROW_WISE[1:], [1], [1], None, None)),
    ],
)
def test_what_the_cpu_refuses_is_left_to_it(device, op, args):
    with pytest.raises((RuntimeError, ValueError)):
        op(*args)
    assert remedied("decompose", device, op, *args) is NotImplemented


@needs_cpu_products
def test_under_a_guard_nothing_leaves_the_device(protect, rule_file, device, ledger):
    def compute(left, right, a, b, numbers):
        out = torch._scaled_mm(left, right, a, b, out_dtype=torch.float32, out=a.new_empty(0))
        with torch.autocast(a.device.type, torch.bfloat16, enabled=not a.is_cpu):
            return out, torch._scaled_mm(left, right, a, b), torch._int_mm(numbers, numbers.T), left.half()

    products = rule_file('ops = ["aten._scaled_mm", "aten._int_mm"]', 'action = "decompose"')
    casts = rule_file('ops = ["aten._to_copy.default"]', 'dtypes = ["float8_e4m3fn"]', 'action = "upcast"', id="casts")
    operands = LEFT, RIGHT, *ROW_WISE, int8(20, 1500, low=100)
    moved = [bits(tensor).to(device) for tensor in operands]
    with protect(rules=[products, casts], strict=True):
        there = [tensor.view(like.dtype) for tensor, like in zip(moved, operands, strict=True)]
        compute(*there)
        before = ledger.copied_bytes()
        results = compute(*there)
        assert ledger.copied_bytes() == before
        actual = [bits(result).cpu().view(result.dtype) for result in results]
    torch.testing.assert_close(actual, list(compute(*operands)))
