"""Any shapes, strides, aliasing and dtypes give the CPU's outcome, error or not."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import sample

from dispatchguard.remedies.cpu import transfer

STORAGE = 64
OPS = {
    "add": lambda a, b, c: torch.add(a, b),
    "add_": lambda a, b, c: a.add_(b),
    "add out": lambda a, b, c: torch.add(a, b, out=c),
    "mul_": lambda a, b, c: a.mul_(a),
    "copy_": lambda a, b, c: a.copy_(b),
    "fill_": lambda a, b, c: a.fill_(3),
    "sum": lambda a, b, c: a.sum(0),
    "flip": lambda a, b, c: a.flip(-1),
    "cat": lambda a, b, c: torch.cat([a, b, c]),
    "where": lambda a, b, c: torch.where(a == b, b, c),
    "clone": lambda a, b, c: a.clone(),
}
DTYPES = [torch.float32, torch.half, torch.int32, torch.float64, torch.complex64, torch.complex128]


@st.composite
def layouts(draw):
    """Three views of one shape, each of one of two storages, some conjugated."""
    shape = draw(st.lists(st.integers(0, 3), min_size=1, max_size=3))
    strides = st.lists(st.sampled_from([0, 1, 2, 3, 9]), min_size=len(shape), max_size=len(shape))
    view = st.tuples(st.integers(0, 1), strides, st.sampled_from([0, 1, 9]), st.booleans())
    return shape, [draw(view) for _ in range(3)]


def outcome(op, layout, dtypes, device):
    shape, views = layout
    values = [(sample(STORAGE, seed=n) * 4).round() * (1 + 2j if d.is_complex else 1) for n, d in enumerate(dtypes)]
    storages = [value.to(dtype).to(device) for value, dtype in zip(values, dtypes, strict=True)]
    tensors = [storages[which].as_strided(shape, strides, offset) for which, strides, offset, _ in views]
    tensors = [tensor.conj() if view[3] else tensor for tensor, view in zip(tensors, views, strict=True)]
    try:
        result = OPS[op](*tensors)
    except RuntimeError as error:
        return str(error)[:40]
    return result.cpu(), [storage.cpu() for storage in storages]


def is_a_race(op, layout):
    """Torch does not define what a write gives when strided views overlap themselves or each other."""
    shape, views = layout
    if (written := {"add_": 0, "mul_": 0, "copy_": 0, "add out": 2}.get(op)) is None:
        return False
    places = [(torch.arange(STORAGE) + which * STORAGE).as_strided(shape, s, o).flatten() for which, s, o, _ in views]
    target = places[written]
    overlaps = (torch.isin(other, target).any() and not torch.equal(other, target) for other in places[:2])
    return len(target.unique()) < len(target) or any(overlaps)


@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:An output with", "ignore:ComplexHalf")
@pytest.mark.parametrize("may_alias", [True, False], ids=["aliased if possible", "copied"])
def test_routed_ops(protect, device, rule_file, monkeypatch, may_alias):
    if not may_alias:
        monkeypatch.setattr(transfer, "is_unified", lambda device_type: False)
    routed = ["add", "add_", "mul_", "fill_", "sum", "flip", "cat", "where", "eq"]

    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(list(OPS)), layouts(), st.tuples(*[st.sampled_from(DTYPES)] * 2))
    def check(op, layout, dtypes):
        if not is_a_race(op, layout):
            expected, actual = (outcome(op, layout, dtypes, place) for place in ("cpu", device))
            if isinstance(expected, str) or isinstance(actual, str):
                assert actual == expected
            else:
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    with protect(rules=[rule_file(f"ops = {routed}", 'action = "cpu"')]):
        check()
