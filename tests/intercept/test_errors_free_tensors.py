"""A program that catches an error, as to halve its batch, gets its memory back without waiting for the collector."""

import gc

import pytest
import torch
from support import sample
from torch.multiprocessing.reductions import StorageWeakRef


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def is_freed_after(work, device):
    x = sample(4, 4, device=device)
    storage = StorageWeakRef(x.untyped_storage())
    try:
        work(x)
    except RuntimeError:
        del x
    else:
        pytest.fail("it did not raise")
    return storage.expired()


def test_after_a_mistake(protect, device):
    with protect():
        assert all(is_freed_after(lambda x: x @ x[:3], device) for _ in range(2))


@pytest.mark.filterwarnings("ignore:.*overrid")
@pytest.mark.parametrize("verify", [None, False])
def test_after_running_out_of_memory(protect, device, stand_in, verify):
    is_full = True

    def kernel(x, *args, **kwargs):
        if is_full:
            raise RuntimeError("MPS backend out of memory")
        return x.cpu().cumprod(0).to(device)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cumprod", kernel, "MPS")
        with protect(verify=verify):
            assert is_freed_after(lambda x: x.cumprod(0), device)
            is_full = False
            for _ in range(4):  # onto the fast path
                sample(4, 4, device=device).cumprod(0)
            is_full = True
            assert is_freed_after(lambda x: x.cumprod(0), device)
