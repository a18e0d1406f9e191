"""Ctrl-C at each moment in turn leaves a write done or undone, and the guard whole."""

import signal
import sys
from itertools import count, islice

import pytest
import torch
from support import counts, sample
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import dispatchguard
from dispatchguard.intercept.state import NO_WORK, thread


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def interrupted_at(moment, work):
    """Whether the work lasted until that moment. Python runs a handler as a function starts, or after a C call."""
    moments, fired = count(), []

    def watch(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            fired.append(sys.setprofile(None))
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return bool(fired)  # Python drops what a finalizer raises


def state():
    flags = torch._C._only_lift_cpu_tensors(), torch._C._is_multithreading_enabled()
    keys = str(torch._C._dispatch_tls_local_include_set()), str(torch._C._dispatch_tls_local_exclude_set())
    return _get_current_dispatch_mode_stack(), flags, keys, dispatchguard.current(), thread.own_work() is NO_WORK


class Idle(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("outer", [Idle, dispatchguard.guard])
def test_while_a_guard_is_entered_and_left(device, outer):
    active = dispatchguard.guard(float64="float32")

    def work():
        with active:
            pass

    with outer():
        work()
        before, moment = state(), 0
        while interrupted_at(moment, work):
            assert state() == before, moment
            moment += 1
        with active:
            assert torch.ones(0, device=device).sum().item() == 0
    assert moment > 20
    assert counts(active, "empty")["sum"] == 1


REMEDIES = {
    "cpu": ['action = "cpu"'],
    "contiguous": ['action = "contiguous"'],
    "upcast": ['action = "upcast"'],
    "chunk": ['action = "chunk"', "parameters = { max_elements = 4 }"],
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("remedy", REMEDIES)
def test_inside_a_remedy(protect, device, rule_file, remedy):
    start = sample(4, 3, dtype=torch.float16).T
    outcomes, allowed = set(), {"undone": start.tolist(), "done": start.cumsum(1).tolist()}
    with protect(rules=[rule_file('ops = ["cumsum_"]', *REMEDIES[remedy])], verify=False) as active:
        start.to(device).cumsum_(1)
        before = state()

        def is_interrupted(moment):
            x = start.to(device)
            if not interrupted_at(moment, lambda: x.cumsum_(1)):
                assert x.tolist() == allowed["done"]
                return False
            assert state() == before, moment
            outcomes.add(next((name for name, value in allowed.items() if value == x.tolist()), moment))
            return True

        end = next(moment for moment in count(0, 23) if not is_interrupted(moment))
        assert len([*islice(filter(is_interrupted, range(end, 0, -1)), 8)]) == 8  # only the last few follow the write
    assert outcomes == {"done", "undone"}
    assert counts(active, remedy)["cumsum_"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_list_op_that_runs_member_by_member(protect, device, dtype):
    outcomes = set()
    with protect(verify=False):
        for moment in count(-13, 13):  # the first round is not interrupted
            members = [torch.zeros(2, dtype=dtype).to(device) for _ in range(3)]
            was_interrupted = interrupted_at(moment, lambda: torch._foreach_add_(members, 1))  # noqa: B023
            outcomes.add(tuple(member[0].item() for member in members))
            if moment >= 0 and not was_interrupted:
                break
    assert outcomes == {(0, 0, 0), (1, 1, 1)}
