"""Faults that strike only when a condition holds, planted in whichever device the suite has."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

from dispatchguard._torch.dispatch import key_set
from dispatchguard._torch.registration import Registration, kernel_for, overriding_quietly
from dispatchguard.backend import BACKENDS


@pytest.fixture
def plant(ledger, no_live_tensors):
    """`plant(op, kernel)` puts `kernel(healthy, *args)` in place of the device's kernel."""
    key, registrations = BACKENDS["mps"].dispatch_key, []

    def plant(op, kernel):
        real = kernel_for(f"aten::{op}", key)

        def planted(*args, **kwargs):
            return kernel(partial(real, key_set(key)), *args, **kwargs)

        with overriding_quietly():
            registrations.append(Registration(f"aten::{op}", key, planted).install())

    yield plant
    for registration in registrations:
        registration.remove()


def zeros_if(condition):
    """A kernel that loses its result where `condition(*args)` holds."""

    def kernel(healthy, *args, **kwargs):
        result = healthy(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.zeros_like, result) if condition(*args) else result

    return kernel
