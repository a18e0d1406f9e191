"""What is too large for the device is refused before anything is allocated."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support import run_on_device

from dispatchguard import GuardError, OversizeError, RuleError

HUGE = 2**31 + 5


def one(device):
    return torch.ones(1, dtype=torch.int8, device=device)


TOO_LARGE = {
    "ones": lambda d: torch.ones([HUGE], dtype=torch.int8, device=d),
    "new_zeros": lambda d: one(d).new_zeros(HUGE),
    "arange": lambda d: torch.arange(HUGE, device=d),
    "randperm": lambda d: torch.randperm(HUGE, device=d),
    "repeat": lambda d: one(d).expand(2**16).repeat(2**16),
    "cat": lambda d: torch.cat([one(d).expand(2**30)] * 3),
    "pad": lambda d: F.pad(one(d), (0, HUGE)),
    "interpolate": lambda d: F.interpolate(one(d).float().view(1, 1, 1), size=HUGE),
    "expand then sum": lambda d: one(d).expand(HUGE).sum(),
    "expand then convert": lambda d: torch.empty(1, device=d).expand(HUGE).copy_(one(d).expand(HUGE)),
    "rank of a result": lambda d: torch.ones([1] * 17, device=d),
    "rank of an operand": lambda d: one(d).view([1] * 17).sum(),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_is_refused_before_allocating(protect, device, ledger, name):
    with protect() as guard:
        before = ledger.allocated_bytes()
        with pytest.raises(OversizeError):
            TOO_LARGE[name](device)
        assert ledger.allocated_bytes() - before < 1000
        assert one(device).sum().item() == 1
    assert [event.action for event in guard.report.events] == ["reject"]


@pytest.mark.usefixtures("ledger")
def test_the_device_fails_without_the_guard():
    child = run_on_device(f"torch.ones(1, device='mps').expand({HUGE}).sum()")
    assert child.returncode != 0
    assert "INT_MAX" in child.stderr


def test_the_error_names_the_op_the_size_the_limit_and_a_way_out(protect, device):
    with protect(), pytest.raises(OversizeError) as raised:
        TOO_LARGE["ones"](device)
    for part in ("aten.ones", "int8", str(HUGE), str(2**31 - 1), "chunks", 'ignore=["mps-dimension-limit"]'):
        assert part in str(raised.value)


def test_a_big_byte_buffer_may_be_allocated_viewed_and_copied(protect, device):
    with protect() as guard:
        buffer = torch.empty(HUGE, dtype=torch.uint8, device=device)
        buffer[-4:].copy_(torch.arange(4, dtype=torch.uint8))
        assert buffer.cpu()[-4:].tolist() == [0, 1, 2, 3]
        assert not guard.report.events
        with pytest.raises(OversizeError):
            buffer.neg_()  # trusted, until there was such a buffer


def test_a_limit_can_be_lifted(protect, device, tmp_path):
    pack = tmp_path / "small.toml"
    pack.write_text('[[limit]]\nid = "small"\nmax_elements = 10\nreason = "Tiny device."')
    column = torch.ones(4, 1, device=device)
    with protect(rules=[pack]), pytest.raises(OversizeError, match="16 elements; the limit is 10"):
        column @ column.T
    with protect(rules=[pack], ignore=["small"]):
        assert (column @ column.T).cpu().sum() == 16


@pytest.mark.parametrize("kind", [GuardError, OversizeError, RuleError])
def test_errors_pickle(kind):
    copy = pickle.loads(pickle.dumps(kind("message")))
    assert (type(copy), str(copy)) == (kind, "message")
    assert isinstance(copy, GuardError) and isinstance(copy, RuntimeError)
